"""The order of a kernel's tasks. Those of one phase run at the same time."""

from .tasks import Loop, Task
from .terms import Buffer, loads_in


def in_phases(tasks: list[Task], inputs: set[Buffer]) -> list[list[Task]]:
    """Each task in the first phase after those that it must wait for. Alike loops of a phase become one."""
    phases: list[list[Task]] = []
    written: dict[Buffer | None, int] = {}  # the last phase that writes each buffer
    read: dict[Buffer | None, int] = {}
    for task in tasks:
        loads = loads_in(task.values)
        waits = [written.get(term.buffer, -1) for term in loads]
        if isinstance(task, Loop):
            is_too_late = any(term.buffer in inputs and term.buffer in written for term in loads)
            reads_elsewhere = any(term.buffer in task.writes and term not in task.targets for term in loads)
            if is_too_late or reads_elsewhere:
                raise NotImplementedError("an input is changed while its old value is still needed")
            waits += [read.get(buffer, -1) for buffer in task.writes]
            waits += [written.get(buffer, -1) for buffer in task.writes if task.overwrites]
        phase = max(waits, default=-1) + 1
        for table, buffers in ((written, task.writes), (read, [term.buffer for term in loads])):
            table.update({buffer: max(phase, table.get(buffer, -1)) for buffer in buffers})
        if phase == len(phases):
            phases.append([])
        if not any(_absorbs(other, task) for other in phases[phase]):
            phases[phase].append(task)
    return phases


def _absorbs(loop: Task, other: Task) -> bool:
    """Add `other` to `loop` if they run alike, and do not have their shape by chance: they read one family."""
    if not (isinstance(loop, Loop) and isinstance(other, Loop)):
        return False
    if any(getattr(loop, name) != getattr(other, name) for name in ("how", "shape", "reduced", "tile", "chunk")):
        return False
    ours, theirs = ({term.buffer.family for term in loads_in(task.values) if term.buffer} for task in (loop, other))
    if ours.isdisjoint(theirs):
        return False
    loop.targets += other.targets
    loop.values += other.values
    return True

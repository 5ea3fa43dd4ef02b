"""From what the recorder noted to the tasks of one kernel.

Pointwise operations write nothing. They become formulas, which are computed inside whatever reads them. What is left
to store are reductions, matrix products, the results of passes, and whatever the tape must leave behind.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from ...tapes.lowering import held_as
from ...tapes.slots import Places
from .lowering import Operation, PassCall
from .tasks import Loop, Product, Sweep, Task, Tile
from .terms import Buffer, Formula, Shape, Term, apply, load, loads_in, reindex, row_major, simplify, unit_steps

_UNROLLED = 3  # a reduction of so few elements is a formula
_LONG = 256  # reduced elements, above which a block's threads may share one result
_LOOP_CHUNK = 2048  # reduced elements for a block, where blocks share one result
_PRODUCT_CHUNK = 128
_POINTWISE = Tile(512, 1, False)
_WIDE = Tile(256, 4, False)  # many results of few elements, such as the parts from a pass's tiles
_ACROSS = Tile(32, 32, False)  # such as a mean over the samples
_ALONG = Tile(1, 512, True)  # such as a mean over the channels
_WINDOWS = Tile(8, 128, True)  # the gradient of a convolution's weights


def _outermost_first(axes: Sequence[int], strides: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -strides[axis])


def _strides(tensor: Tensor) -> Shape:
    return tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _at(buffer: Buffer, tensor: Tensor) -> Term:
    offset, strides = int(tensor.storage_offset()), _strides(tensor)
    if offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True)) >= 2**31:
        raise NotImplementedError("only a pass has 64-bit offsets")
    return load(buffer, offset, strides)


def _buffer_for(tensor: Tensor) -> Buffer:
    return Buffer(held_as(tensor.dtype), tensor.untyped_storage().nbytes() // tensor.itemsize)


def _fills_storage(tensor: Tensor) -> bool:
    order = [axis for axis in _outermost_first(range(tensor.ndim), tensor.stride()) if tensor.size(axis) > 1]
    is_dense = row_major([tensor.size(axis) for axis in order]) == tuple(map(tensor.stride, order))
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _unrolled(how: str, value: Term, shape: Shape, axes: Sequence[int]) -> Term:
    """A reduction as a formula, over the same axes."""
    steps = unit_steps([-1 if axis in axes else axis for axis in range(len(shape))], len(shape))
    starts = itertools.product(*(range(size if axis in axes else 1) for axis, size in enumerate(shape)))
    join = functools.partial(apply, "add" if how == "sum" else "max", value.dtype)
    return functools.reduce(join, (reindex(value, start, steps) for start in starts))


def _tile_for(value: Term, shape: Shape, reduced: Shape) -> Tile:
    """Neighbouring threads take what lies side by side in memory, unless that would leave most of them idle."""
    is_across = bool(shape) and any(term.strides[len(shape) - 1] == 1 for term in loads_in([value]))
    if is_across and math.prod(reduced) <= max(_LONG, math.prod(shape)):
        return _WIDE if len(shape) > 1 else _ACROSS
    return _WINDOWS if shape and len(reduced) > 1 else _ALONG


class Fusion:
    def __init__(self, places: Places) -> None:
        self.places = places
        self.tasks: list[Task] = []
        self.given: dict[UntypedStorage, Buffer] = {}  # what was there before the tape
        self.contents: dict[UntypedStorage, Buffer | Formula] = {}

    def add(self, item: Operation | PassCall) -> None:
        if isinstance(item, PassCall):
            self._sweep(item)
        elif item.op in ("sum", "amax"):
            self._reduction(item)
        elif item.op == "product":
            self._product(item)
        elif item.op == "join":
            buffer = _buffer_for(item.out)
            for place, part in zip(item.inputs[::2], item.inputs[1::2], strict=True):
                self._store(_at(buffer, place), self._read(part), tuple(place.shape))
            self.contents[item.out.untyped_storage()] = buffer
        elif item.op == "flip":
            shape, steps = item.out.shape, unit_steps(range(item.out.ndim), item.out.ndim)
            start = [(size - 1) * (axis in item.axes) for axis, size in enumerate(shape)]
            steps = [[-unit for unit in step] if axis in item.axes else step for axis, step in enumerate(steps)]
            self._write(item.out, reindex(self._read(item.inputs[0]), start, steps))
        else:
            self._write(item.out, apply(item.op, held_as(item.out.dtype), *map(self._read, item.inputs)))

    def _content(self, tensor: Tensor) -> Buffer | Formula:
        storage = tensor.untyped_storage()
        if storage not in self.contents:
            buffer = self.contents[storage] = self.given[storage] = _buffer_for(tensor)
            buffer.place, buffer.value = self.places.get(storage), getattr(storage, "constant", None)
        return self.contents[storage]

    def _stored(self, tensor: Tensor) -> Buffer:
        """The tensor's storage in memory."""
        if isinstance(content := self._content(tensor), Formula):
            content = self.contents[tensor.untyped_storage()] = self._copy(content, _buffer_for(tensor))
        return content

    def _read(self, tensor: Tensor) -> Term:
        if isinstance(content := self._content(tensor), Formula):
            term = content.viewed(int(tensor.storage_offset()), tensor.shape, _strides(tensor))
            if term is not None:
                return term
        return _at(self._stored(tensor), tensor)

    def _write(self, out: Tensor, term: Term) -> None:
        """No buffer changes once it is complete, as a formula may still read it."""
        storage = out.untyped_storage()
        if _fills_storage(out):
            (term,), (shape,) = simplify([term], tuple(out.shape), _outermost_first(range(out.ndim), out.stride()))
            self.contents[storage] = Formula(term, shape)
        else:
            buffer = self._copy(self._content(out), _buffer_for(out))
            self._store(_at(buffer, out), term, tuple(out.shape)).overwrites = True
            self.contents[storage] = buffer

    def _copy(self, content: Buffer | Formula, buffer: Buffer) -> Buffer:
        term, shape = content if isinstance(content, Formula) else (load(content, 0, (1,)), (content.length,))
        self._store(load(buffer, 0, row_major(shape)), term, shape)
        return buffer

    def _store(self, target: Term, value: Term, shape: Shape) -> Loop:
        order = _outermost_first(range(len(shape)), target.strides)
        (target, value), (shape,) = simplify([target, value], shape, order)
        self.tasks.append(task := Loop("store", shape, (), [target], [value], _POINTWISE))
        return task

    def _reduction(self, item: Operation) -> None:
        (x,), buffer = item.inputs, _buffer_for(item.out)
        value = apply("copy", buffer.dtype, self._read(x))
        sources = [term.buffer for term in loads_in([value]) if term.buffer]
        count = math.prod(x.size(axis) for axis in item.axes)
        if count == 1 or (count <= _UNROLLED and not any(source.is_from_pass for source in sources)):
            self._write(item.out, _unrolled(item.op, value, tuple(x.shape), item.axes))
            return
        kept = [axis for axis in range(x.ndim) if axis not in item.axes]
        (target, value), (shape, reduced) = simplify([_at(buffer, item.out), value], tuple(x.shape), kept, item.axes)
        task = Loop(item.op, shape, reduced, [target], [value], _tile_for(value, shape, reduced))
        buffer.family = sources[0].family if sources else buffer.family
        self.tasks.append(task)
        if task.tile.is_along and count > (2 * _LOOP_CHUNK if shape and len(reduced) == 1 else _LONG):
            task.chunk = min(_LOOP_CHUNK, -(-count // 2))
            parts = self._join_parts(item.op, buffer, -(-count // task.chunk), _ACROSS if shape else _ALONG)
            task.targets = [load(parts, 0, target.strides)]
        self.contents[item.out.untyped_storage()] = buffer

    def _product(self, item: Operation) -> None:
        (a, b), buffer = item.inputs, _buffer_for(item.out)
        left = reindex(self._read(a), (), [(1, 0), (0, 0), (0, 1)])
        right = reindex(self._read(b), (), [(0, 0), (0, 1), (1, 0)])
        self.tasks.append(task := Product((*item.out.shape, inner := a.size(1)), [left, right], [buffer]))
        # A layer's outputs are too few to fill the device. Its weights' gradients, for which a is transposed, are not.
        if inner > _PRODUCT_CHUNK * (1 if a.stride(1) == 1 else 8):
            task.chunk = _PRODUCT_CHUNK
            task.writes = [self._join_parts("sum", buffer, -(-inner // task.chunk), _WIDE)]
        self.contents[item.out.untyped_storage()] = buffer

    def _join_parts(self, how: str, buffer: Buffer, count: int, tile: Tile) -> Buffer:
        """Room for `count` partial results, which a new task reduces into the buffer."""
        parts = Buffer(buffer.dtype, count * buffer.length, family=buffer.family)
        terms = [load(buffer, 0, (1, 0)), load(parts, 0, (1, buffer.length))]
        (target, value), (shape, reduced) = simplify(terms, (buffer.length, count), [0], [1])
        self.tasks.append(Loop(how, shape, reduced, [target], [value], tile))
        return parts

    def _sweep(self, call: PassCall) -> None:
        operands, values = call.job.program.operands, []
        for operand, tensor in zip(operands, call.tensors, strict=False):
            if operand.role == "map":
                if tensor.storage_offset():  # kernels count on the alignment of maps
                    raise NotImplementedError
                values.append(load(self._stored(tensor), 0, ()))
                continue
            if operand.role == "row":  # inside the loop, a formula would be computed again and again
                self._stored(tensor)
            values.append(self._read(tensor.expand(call.job.samples, -1)))
        results = {tensor.untyped_storage(): _buffer_for(tensor) for tensor in call.tensors[len(operands) :]}
        family = object()
        for buffer in results.values():
            buffer.is_from_pass, buffer.family = True, family
        self.contents |= results
        self.tasks.append(Sweep(call.job, call.tiling, values, list(results.values())))

    def finish(self) -> list[Task]:
        """Store what has a place, such as a gradient or a running mean. Returns the tasks that this takes."""
        changed = [s for s, content in self.contents.items() if s in self.places and content is not self.given.get(s)]
        for storage in sorted(changed, key=self.given.__contains__):  # inputs last, as others may read them
            content = self.contents[storage]
            if storage in self.given:
                self._copy(content, self.given[storage])
            elif isinstance(content, Buffer):
                content.place = self.places[storage]
            else:
                self._copy(content, Buffer(content.term.dtype, math.prod(content.shape), self.places[storage]))
        needed: set[Buffer | None] = set()
        live = []
        for task in reversed(self.tasks):
            if any(buffer.place or buffer in needed for buffer in task.writes):
                needed.update(term.buffer for term in loads_in(task.values))
                live.append(task)
        return live[::-1]

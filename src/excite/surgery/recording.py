"""`record`: the values of a model's gates."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .fusion.gates import is_gate
from .plans import is_within


@dataclass
class Gates:
    """The factors that one gate applied in its latest call, detached. Those that it lacks are None."""

    channel: Tensor | None = None  # [N, C]
    spatial: Tensor | None = None  # [N, *space]
    branch: Tensor | None = None  # [N, M, C]


def _outermost_gates(model: nn.Module) -> dict[str, Any]:
    gates: dict[str, Any] = {}
    for name, module in model.named_modules():
        is_nested = bool(gates) and is_within(name, next(reversed(gates)))
        if is_gate(module) and not is_nested:
            gates[name] = module
    return gates


@contextlib.contextmanager
def _recording(gates: dict[str, Any]) -> Iterator[dict[str, Gates]]:
    records: dict[str, Gates] = {}

    def note(name: str, field: str, value: Tensor) -> None:
        value = value.detach()
        setattr(records.setdefault(name, Gates()), field, value.squeeze(1) if field == "spatial" else value)

    parts = [(name, part) for name, gate in gates.items() for part in gate.modules() if is_gate(part)]
    outer = [part.__dict__.get("recorder") for _, part in parts]
    try:
        for name, part in parts:
            part.recorder = functools.partial(note, name)
        yield records
    finally:
        for (_, part), recorder in zip(parts, outer, strict=True):
            del part.recorder
            if recorder is not None:
                part.recorder = recorder


def record_by_module(model: nn.Module) -> contextlib.AbstractContextManager[dict[str, Gates]]:
    return _recording(_outermost_gates(model))


def gates_by_site(model: nn.Module) -> dict[str, Any]:
    gates: dict[str, Any] = {}
    for name, gate in _outermost_gates(model).items():
        site = getattr(gate, "site", None)
        gates[site.name if site and site.name not in gates else name] = gate
    return gates


def record(model: nn.Module) -> contextlib.AbstractContextManager[dict[str, Gates]]:
    """`with record(model) as gates: model(x)` fills `gates`, in the order in which they run.

    An attached gate goes by the name of its site in the plan, and any other by that of its own module.

    Args:
        model: A network with attached or fused gates.

    Example:
        >>> model = excite.create_model("resnet8", "se")
        >>> with excite.record(model) as gates:
        ...     y = model(torch.randn(2, 3, 32, 32))
        >>> factors = gates["layer1.0.bn2"].channel
    """
    if not (gates := gates_by_site(model)):
        raise ValueError("the model has no gates to record: call attach or fuse first")
    return _recording(gates)

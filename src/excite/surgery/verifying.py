"""`verify`: whether every gate still runs, and would still be trained."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._trees import tensors_in
from . import examples
from .hosting import installing
from .plans import is_within, joined, relative
from .recording import record_by_module


def verify(model: nn.Module, example: Any = None) -> None:
    """Raise `RuntimeError` if an attached gate is gone, no longer runs, or would get no gradient.

    Call it after folding, wrapping or rebuilding a model. The model and its gradients are left as they were.

    Args:
        model: A network with gates.
        example: An input, as for `attach`.

    Example:
        >>> excite.verify(excite.create_model("resnet8", "se"))
    """
    expected = [
        joined(prefix, name)
        for prefix, module in model.named_modules()
        for name in module.__dict__.get(installing.EXPECTED, ())
    ]
    # By their places, as a wrapper may hold several copies of a gate, of which it runs one.
    expected += [name for name in installing.attached(model) if not any(is_within(name, place) for place in expected)]
    places = list(dict.fromkeys(expected))
    with examples.undisturbed(model), record_by_module(model) as ran:
        _, example = examples.on_some_example(model, example, examples.run)
    if not places and not ran:
        raise RuntimeError("no gate of Excite's runs in this model: was it rebuilt after attach?")
    if idle := [place for place in places if not any(is_within(name, place) for name in ran)]:
        raise RuntimeError(f"{len(idle)} of {len(places)} gates no longer run: {', '.join(idle[:5])}")
    if untrained := _without_gradient(model, example, [name for name in installing.attached(model) if name in ran]):
        raise RuntimeError(
            f"{len(untrained)} of {len(places)} gates get no gradient, although the layers beside them do: "
            f"{', '.join(untrained[:5])}. Does the model checkpoint with a list of parameters from before attach?"
        )


def _without_gradient(model: nn.Module, example: Any, gates: list[str]) -> list[str]:
    """Only where its convolution gets one: part of a model may be frozen, or lead to outputs that are detached."""
    if not any(p.requires_grad for name in gates for p in model.get_submodule(name).parameters()):
        return []
    reached = _reached(model, example, True) or _reached(model, example, False)
    examples.run(model, example)  # a weight that a hook computes now holds a graph, and could not be copied
    untrained = []
    for name in gates:
        gate = model.get_submodule(name)
        own = [parameter for parameter in gate.parameters() if parameter.requires_grad]
        if own and reached.isdisjoint(own) and not reached.isdisjoint(_beside(model, name, gate.site)):
            untrained.append(name)
    return untrained


def _beside(model: nn.Module, name: str, site: Any) -> list[nn.Parameter]:
    """The parameters of a gate's convolution or, if that is elsewhere or gone, of its host."""
    host = name.rpartition(".")[0]
    with contextlib.suppress(AttributeError):
        if is_within(site.conv, site.host):
            return list(model.get_submodule(joined(host, relative(site.conv, site.host))).parameters())
    return list(model.get_submodule(host).parameters())


def _reached(model: nn.Module, example: Any, is_training: bool) -> set[nn.Parameter]:
    """The parameters that a backward pass reaches. None do in a mode that fails, as a detector's does without targets.

    Many models checkpoint only in training. Their norms stay in eval mode, as the example may be a single image.
    """
    args, kwargs = examples.arguments(example)
    with torch.inference_mode(False), examples.undisturbed(model), _gradients_aside(model), torch.enable_grad():
        for module in model.modules():
            module.training = is_training and not isinstance(module, nn.modules.batchnorm._NormBase)
        try:
            with getattr(model, "no_sync", contextlib.nullcontext)():  # other processes may not be verifying
                outputs = [y for y in tensors_in(model(*args, **kwargs)) if y.requires_grad]
                # Not `torch.autograd.grad`, which reentrant checkpoints refuse.
                torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
        except Exception:
            return set()
        return {parameter for parameter in model.parameters() if parameter.grad is not None}


@contextlib.contextmanager
def _gradients_aside(model: nn.Module) -> Iterator[None]:
    """And the parameters' hooks, which may step an optimiser."""
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    tables = [table for p in grads for table in _compat.tensor_hooks(p)]
    hooks = [dict(table) for table in tables]
    try:
        for parameter in grads:
            parameter.grad = None
        for table in tables:
            table.clear()
        yield
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)

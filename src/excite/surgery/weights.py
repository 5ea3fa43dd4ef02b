"""The parameters of a model with gates: loading older checkpoints, and grouping them for an optimiser."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ..layers import GCT, Attention
from ..layers.base import RECORD
from .hosting.order import as_run
from .plans import joined


def gate_keys(model: nn.Module) -> set[str]:
    """The keys of the state dict that belong to Excite's layers."""
    gates = {
        name: module for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Attention)
    }
    return {joined(name, key) for name, gate in gates.items() for key in gate.state_dict()}


def without_records(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the keys in which the model's gates note their sites."""
    gates = (name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Attention))
    records = {joined(name, RECORD) for name in gates}
    return {key: value for key, value in state.items() if key not in records}


def load_checked(model: nn.Module, state: Mapping[str, Tensor], optional: Collection[str] = (), **how: Any) -> None:
    """`load_state_dict`, but a checkpoint that does not fit is refused before anything is overwritten."""
    own, state = without_records(model, model.state_dict()), without_records(model, state)
    required = [key for key in own if key not in optional and not key.endswith("num_batches_tracked")]
    shapes = {
        key: (getattr(state[key], "shape", None), getattr(own[key], "shape", None)) for key in state if key in own
    }
    faults = {
        "missing": [key for key in required if key not in state],
        "unexpected": [key for key in state if key not in own],
        "of the wrong shape": [
            f"{key} {list(a or ())} for {list(b or ())}" for key, (a, b) in shapes.items() if a != b
        ],
    }
    if any(faults.values()):
        found = [f"{len(keys)} keys {fault}, such as {keys[0]}" for fault, keys in faults.items() if keys]
        raise ValueError(f"the weights do not fit the model: {'; '.join(found)}")
    model.load_state_dict(state, strict=False, **how)


def load_backbone(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load a checkpoint from before `attach`. Only the gates' keys may be missing, and the gates stay as they are.

    Args:
        model: A network with gates.
        state_dict: Of the same network without them.

    Example:
        >>> excite.load_backbone(excite.create_model("resnet8", "se"), excite.create_model("resnet8").state_dict())
    """
    load_checked(model, state_dict, gate_keys(model))


def param_groups(model: nn.Module, weight_decay: float = 5e-4, *, decay_all: bool = False) -> list[dict[str, Any]]:
    """The trainable parameters in two groups, with and without weight decay, for any torch optimiser.

    Biases and the scales of norms get none, nor does what the model's `no_weight_decay()` names. GCT's α and γ are
    decayed, as in its paper. With `decay_all`, as in the classic CIFAR recipe, only GCT's β is spared.

    Args:
        model: Any network.
        weight_decay: Of the group that gets any.
        decay_all: Decay biases and norms too.

    Example:
        >>> optimiser = torch.optim.SGD(excite.param_groups(excite.create_model("resnet8", "gct")), lr=0.1)
    """
    spared = set(model.no_weight_decay()) if hasattr(model, "no_weight_decay") else set()  # type: ignore[operator]
    in_gct = {p: p is not gct.beta for gct in model.modules() if isinstance(gct, GCT) for p in gct.parameters()}
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    names = {parameter: name for name, parameter in model.named_parameters()}
    # In running order, as an optimiser's stored state goes by position.
    for parameter in (p for module in as_run(model) for p in module.parameters(recurse=False)):
        if (name := names.pop(parameter, None)) is not None and parameter.requires_grad:
            groups[in_gct.get(parameter, decay_all or (parameter.ndim > 1 and name not in spared))].append(parameter)
    return [{"params": params, "weight_decay": weight_decay * decays} for decays, params in groups.items() if params]

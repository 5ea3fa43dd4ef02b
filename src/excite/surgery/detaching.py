"""`detach`."""

from torch import nn

from .. import ops
from .hosting import installing


def detach(model: nn.Module) -> nn.Module:
    """Undo `attach` and `fuse`, in place: the model has its own classes and keys again. It returns the model.

    What the gates have learnt is lost, and a backbone that was trained with them scores worse without.

    Args:
        model: Any network.

    Example:
        >>> model = excite.detach(excite.create_model("resnet8", "se"))
    """
    installing.check_changeable(model)
    installing.remove_gates(model)
    for module in model.modules():
        if "excite_base" in vars(type(module)):
            module.__class__ = type(module).excite_base  # type: ignore[attr-defined]
    ops.forget(model)
    return model

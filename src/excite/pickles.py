"""The one name that pickles hold for all of Excite's classes, so that those are free to move.

A pickle says `restore(label)` for one of Excite's own classes, and `restore(label, base)` for another library's class
that Excite has changed. Labels are stored data: point one at other code, but never rename or remove it. The attributes
of these objects are stored data too.

Earlier pickles name code where it then was: the classes in `_CLASSES`, `surgery.subclass._new`, and the functions in
`_CHANGES` but for the chain's. Those names must stay importable. A module that goes away can leave a stand-in in
`sys.modules`, put there by its package, whose `methods` is whatever its label now points at.
"""

import importlib
from typing import Any

_CLASSES = {
    "SE": "layers.se.SE",
    "CBAM": "layers.cbam.CBAM",
    "ChannelAttention": "layers.cbam.ChannelAttention",
    "SpatialAttention": "layers.cbam.SpatialAttention",
    "SKConv": "layers.sk.SKConv",
    "SKBranches": "layers.sk.SKBranches",
    "GCT": "layers.gct.GCT",
    "ECA": "layers.eca.ECA",
    "Site": "surgery.plans.Site",
    "Plan": "surgery.plans.Plan",
    "Skip": "surgery.plans.Skip",
    "Architecture": "models.backbones.Architecture",
}
# The functions that give a changed class its methods. Several labels may share one.
_CHANGES = {
    "chain": "surgery.order.methods",
    "host": "surgery.views.host_methods",
    "residual block": "surgery.residual.methods",
    "inverted block": "surgery.inverted.methods",
    "resnet": "surgery.resnet.methods",
    "fused gate": "surgery.foreign.methods",
}
_LABELS = {f"{__package__}.{path}": label for label, path in (_CLASSES | _CHANGES).items()}


def restore(label: str, *arguments: Any) -> Any:
    """An object whose attributes pickle is about to fill in. A tuple has none, and takes its items as arguments."""
    if label in _CHANGES:
        return object.__new__(_find("surgery.subclass.subclass_of")(*arguments, _find(_CHANGES[label])))
    if label not in _CLASSES:
        raise ValueError(f"this pickle holds a {label!r}, which a later Excite wrote: upgrade Excite")
    kind = _find(_CLASSES[label])
    return kind.__new__(kind, *arguments)


def _find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def label_of(code: Any) -> str | None:
    """Of a class, or of a function that changes one."""
    return _LABELS.get(f"{code.__module__}.{code.__qualname__}")


class Restorable:
    """Pickled through `restore`. A user's subclass is pickled under its own name, as usual."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        label = label_of(type(self))
        return super().__reduce_ex__(protocol) if label is None else (restore, (label,), self.__getstate__())

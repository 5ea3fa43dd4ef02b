"""The one name that pickles hold for all of Excite's classes, so that those are free to move.

A pickle says `restore(label)` for one of Excite's own classes, and `restore(label, base)` for another library's class
that Excite has changed. Labels are stored data: point one at other code, but never rename or remove it. The attributes
of these objects are stored data too.

Earlier pickles name code where it then was: the classes in `_CLASSES`, `surgery.subclass._new`, and the functions in
`_OLD_NAMES`. Those names must stay importable.
"""

import importlib
import sys
from types import ModuleType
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
    "Custom": "layers.custom.Custom",
    "CustomChannels": "layers.custom.CustomChannels",
    "Site": "surgery.plans.Site",
    "Plan": "surgery.plans.Plan",
    "Skip": "surgery.plans.Skip",
    "Architecture": "models.backbones.Architecture",
}
# The functions that give a changed class its methods. Of several labels for one, new pickles get the last.
_CHANGES = {
    "chain": "surgery.hosting.views.methods",
    "residual block": "surgery.hosting.views.methods",
    "host": "surgery.hosting.views.methods",
    "inverted block": "surgery.fusion.containers.methods",
    "resnet": "surgery.fusion.containers.methods",
    "joined": "surgery.fusion.containers.methods",
    "fused gate": "surgery.fusion.gates.methods",
    "fused factor": "surgery.fusion.gates.factor_methods",
}
_LABELS = {f"{__package__}.{path}": label for label, path in (_CLASSES | _CHANGES).items()}
_OLD_NAMES = {
    "surgery.views.host_methods": "host",
    "surgery.residual.methods": "residual block",
    "surgery.inverted.methods": "inverted block",
    "surgery.resnet.methods": "resnet",
    "surgery.foreign.methods": "fused gate",
}


def keep_old_names() -> None:
    """Put a stand-in for each module that is gone where `import` finds it."""
    for path, label in _OLD_NAMES.items():
        name, _, function = f"{__package__}.{path}".rpartition(".")
        sys.modules[name] = stand_in = ModuleType(name)
        setattr(stand_in, function, _find(_CHANGES[label]))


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

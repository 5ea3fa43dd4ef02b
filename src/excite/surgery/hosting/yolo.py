"""Ultralytics' `train` builds its model anew from the configuration, and would drop the gates without a word.

So once one of its models has gates, `train` is wrapped. Without gates, or with `trainer=`, it runs as it did.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

_WRAPPER = "ultralytics.engine.model"


def is_wrapper(model: nn.Module) -> bool:
    """`YOLO` itself, which runs whole predictions on a copy of its network."""
    return isinstance(model, getattr(sys.modules.get(_WRAPPER), "Model", ()))


def keep_gates_in_training(has_gates: Callable[[Any], Any], copy_gates: Callable[[Any, Any, bool], None]) -> None:
    """`copy_gates(source, target, with_weights)` gives a rebuilt network the gates of the first."""
    wrapper = getattr(sys.modules.get(_WRAPPER), "Model", None)
    if wrapper is None or hasattr(wrapper.train, "keeps_gates"):
        return
    original = wrapper.train

    @functools.wraps(original)
    def train(self: Any, trainer: Any = None, **options: Any) -> Any:
        if trainer is None and isinstance(self.model, nn.Module) and has_gates(self.model):
            device = options.get("device", self.overrides.get("device"))
            if len(device if isinstance(device, list | tuple) else str(device).split(",")) > 1:
                raise ValueError(
                    "on several GPUs, Ultralytics would drop Excite's gates: pass trainer=, as in docs/yolo.md"
                )
            trainer = _keeping(self._smart_load("trainer"), functools.partial(copy_gates, self.model))
        return original(self, trainer, **options)

    train.keeps_gates = True  # type: ignore[attr-defined]
    wrapper.train = train


def _keeping(base: Any, give_gates: Callable[[Any, bool], None]) -> type:
    def get_model(self: Any, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        model = base.get_model(self, cfg=cfg, weights=weights, verbose=verbose)
        give_gates(model, self.args.pretrained is not False)
        if weights is not None:
            model.load(weights)  # when resuming, these are later ones
        return model

    return type(base.__name__, (base,), {"get_model": get_model})

"""A model with its attention, as the command line writes it: `cbam:kernel_size=3,order=parallel`."""

import ast
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from .._sizes import Size
from ..layers.kinds import check_options, name_of, version_of
from ..models import create_model
from .recipes import GateStyle

_MIN_HIDDEN = 32  # with the papers' reduction, a block of 16 channels has one hidden unit


@dataclass(frozen=True)
class Variant:
    model: str
    kind: str
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def parse(cls, model: str, text: str) -> "Variant":
        kind, _, rest = text.partition(":")
        if "," in kind:
            raise ValueError(f"put spaces between variants, as in --attention {text.replace(',', ' ')}")
        kind = "none" if kind.strip().lower() == "none" else name_of(kind.strip())
        options = {}
        for item in filter(None, re.split(r"[,:]\s*(?=\w+=)", rest)):
            key, equals, value = item.partition("=")
            if not equals:
                raise ValueError(
                    f"{item!r} is not an option of {kind}: write them as in cbam:kernel_size=3,order=parallel"
                )
            options[key.strip()] = _value(value.strip())
        check_options(None if kind == "none" else kind, options)
        return cls(model, kind, tuple(sorted(options.items())))

    @property
    def attention(self) -> str:
        written = (f"{key}={'+'.join(map(str, v)) if isinstance(v, tuple) else v}" for key, v in self.options)
        return f"{self.kind}:{','.join(written)}".rstrip(":")

    @property
    def folder(self) -> str:
        suffix = f"-{hashlib.sha256(self.attention.encode()).hexdigest()[:8]}" if self.options else ""
        return "-".join(filter(None, [self.model, self.kind, version_of(self.kind)])) + suffix

    def styled(self, gates: GateStyle, pretrained: bool) -> "Variant":
        """With the options that a recipe gives its gates, where the user gave none."""
        given = dict(self.options)
        if self.kind == "none":
            return self
        given.setdefault("start", "paper" if gates == "paper" and not pretrained else "identity")
        is_tuned = gates == "tuned" and given["start"] == "identity"
        if is_tuned and self.kind in ("se", "cbam") and "reduction" not in given:
            given.setdefault("min_hidden", _MIN_HIDDEN)
        return replace(self, options=tuple(sorted(given.items())))

    def build(self, classes: int, pretrained: bool, image_size: Size) -> nn.Module:
        return create_model(self.model, self.kind, classes, pretrained, image_size, **dict(self.options))


def baseline_first(variants: Sequence[Variant], is_only_model: bool = True) -> list[Variant]:
    """Of one model. The baseline is the first without attention, or else the first. A lone variant gets a plain one."""
    listed = list(variants)
    if len(listed) == 1 and is_only_model:
        listed.append(Variant(listed[0].model, "none"))
    baseline = listed.pop(next((i for i, variant in enumerate(listed) if variant.kind == "none"), 0))
    return [baseline, *listed]


def _value(text: str) -> Any:
    """A number, `true`, `false`, a word, or several joined by `+`."""
    if "+" in text:
        return tuple(map(_value, text.split("+")))
    try:
        value = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text
    return tuple(value) if isinstance(value, list) else value

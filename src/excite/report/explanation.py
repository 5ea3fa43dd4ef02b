"""What a model's gates do on some images."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import GCT
from ..surgery import Gates, record
from ..surgery.examples import undisturbed
from ..surgery.recording import gates_by_site
from .gradcam import NotAClassifier, grad_cam, last_map
from .pictures import traces

ZOOMS = (1.0, 1.5, 2.0)
_BATCH = 16


@dataclass(repr=False)
class Explanation:
    """Tensors are on the CPU, and dictionaries go by site, from shallow to deep."""

    photos: Tensor  # [N, 3, H, W], from 0 to 1
    names: list[str]
    groups: list[str]  # each image's label, or else its predicted class
    predictions: list[str] = field(default_factory=list)  # empty, like grad_cam, for a model that is no classifier
    grad_cam: Tensor | None = None  # [N, h, w]
    spatial: dict[str, Tensor] = field(default_factory=dict)  # [N, h, w], at the last site of each stage
    channel: dict[str, Tensor] = field(default_factory=dict)  # [N, C], likewise
    wide_share: dict[str, Tensor] = field(default_factory=dict)  # [zoom]: SK's mean weight on its widest kernel
    gamma: dict[str, Tensor] = field(default_factory=dict)  # [C]: GCT's γ

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write one page that opens offline, and return its path."""
        from .gates_page import write_page

        return write_page(Path(folder), self)

    def __repr__(self) -> str:
        parts = ("grad_cam", "spatial", "channel", "wide_share", "gamma")
        held = [name for name in parts if (value := getattr(self, name)) is not None and len(value)]
        return f"Explanation of {len(self.photos)} inputs, with {', '.join(held) or 'nothing'}: see save(folder)"

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's style from the notebook."""
        from .gates_page import page_of

        return f'<iframe srcdoc="{html.escape(page_of(self))}" style="width: 100%; height: 45rem; border: 0"></iframe>'


def gate_values(model: nn.Module, x: Tensor) -> dict[str, Gates]:
    if not gates_by_site(model):
        return {}
    with undisturbed(model), record(model) as gates:
        model(x)
    return gates


def last_of_each_stage(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """A stage is a run of sites whose gates have the same shape."""
    names = list(values)
    ends = [
        a for a, b in zip(names, [*names[1:], None], strict=False) if b is None or values[a].shape != values[b].shape
    ]
    return {name: values[name].float().cpu() for name in ends}


def _zoomed(x: Tensor, zoom: float) -> Tensor:
    margins = [round(size * (1 - 1 / zoom) / 2) for size in x.shape[2:]]
    middle = (slice(margin, size - margin) for margin, size in zip(margins, x.shape[2:], strict=True))
    return F.interpolate(
        x[(slice(None), slice(None), *middle)], x.shape[2:], mode="bilinear" if x.ndim == 4 else "linear"
    )


def explain(
    model: nn.Module,
    x: Tensor,
    *,
    classes: Sequence[str] | None = None,
    labels: Sequence[str | None] | None = None,
    names: Sequence[str] | None = None,
    photos: Tensor | None = None,
    target: int | None = None,
) -> Explanation:
    """Look at a model's gates and Grad-CAM. The result shows in a notebook, or `save` writes it as a page.

    Args:
        model: Any network. It is left as it was.
        x: Its inputs: images `[N, C, H, W]` or signals `[N, C, L]`.
        classes: The names of the logits.
        labels: Each input's true class.
        names: Each input's caption.
        photos: What the maps are drawn over, from 0 to 1. By default x with its range stretched.
        target: The class that Grad-CAM explains. A segmenter needs one; a classifier's default is its prediction.

    Example:
        >>> page = excite.explain(excite.create_model("resnet8", "cbam"), torch.randn(2, 3, 32, 32)).save("explained")
    """
    if x.ndim not in (3, 4) or not len(x):
        raise ValueError(f"explain takes a batch of images [N, C, H, W] or signals [N, C, L], not {tuple(x.shape)}")
    if photos is None:
        axes = tuple(range(1, x.ndim))
        low, high = x.amin(axes, keepdim=True), x.amax(axes, keepdim=True)
        photos = (x - low) / (high - low).clamp_min(1e-12)
    if photos.ndim == 3:
        photos = torch.from_numpy(traces(photos.detach().float().cpu().numpy()))
    photos = photos if photos.size(1) == 3 else photos.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    captions = list(names or [f"image {i + 1}" for i in range(len(x))])
    result = Explanation(photos.detach().float().cpu(), captions, [])

    batches = x.split(_BATCH)
    try:
        layer = last_map(model, x)
        maps, logits = map(torch.cat, zip(*(grad_cam(model, batch, target, layer) for batch in batches), strict=True))
        result.grad_cam = maps.cpu()
        shown = logits.flatten(1).argmax(1).tolist() if target is None else [target] * len(x)
        result.predictions = [classes[i] if classes else f"class {i}" for i in shown]
    except NotAClassifier:
        pass
    given, predicted = labels or [None] * len(x), result.predictions or ["all images"] * len(x)
    result.groups = [label or prediction for label, prediction in zip(given, predicted, strict=True)]

    def collect(part: str, recorded: list[dict[str, Gates]]) -> dict[str, Tensor]:
        sites = [site for site, gates in recorded[0].items() if getattr(gates, part) is not None]
        return {site: torch.cat([getattr(gates[site], part) for gates in recorded]) for site in sites}

    plain = [gate_values(model, batch) for batch in batches]
    result.gamma = {s: g.gamma.detach().float().cpu() for s, g in gates_by_site(model).items() if isinstance(g, GCT)}
    result.spatial = last_of_each_stage(collect("spatial", plain))
    channel = {
        site: v for site, v in collect("channel", plain).items() if site not in result.gamma and len(v) == len(x)
    }
    result.channel = last_of_each_stage(channel)
    if branches := collect("branch", plain):
        zoomed = [
            branches,
            *(collect("branch", [gate_values(model, _zoomed(b, z)) for b in batches]) for z in ZOOMS[1:]),
        ]
        for site in branches:
            result.wide_share[site] = torch.stack([(w[site][:, -1] / w[site].sum(1)).mean() for w in zoomed]).cpu()
    return result

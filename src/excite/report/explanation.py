"""What a model's gates do on some images."""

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

ZOOMS = (1.0, 1.5, 2.0)
_BATCH = 16


@dataclass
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
    top, left = (round(size * (1 - 1 / zoom) / 2) for size in x.shape[2:])
    return F.interpolate(x[:, :, top : x.size(2) - top, left : x.size(3) - left], x.shape[2:], mode="bilinear")


def explain(
    model: nn.Module,
    x: Tensor,
    *,
    classes: Sequence[str] | None = None,
    labels: Sequence[str | None] | None = None,
    names: Sequence[str] | None = None,
    photos: Tensor | None = None,
) -> Explanation:
    """Look at a model's gates on its inputs x, `[N, C, H, W]`. `explain(model, x).save(folder)` writes the page.

    `classes` names the logits, `labels` gives each image's true class and `names` its caption. `photos`, from 0 to 1,
    is what the maps are drawn over; by default x with its range stretched. The model is left as it was.
    """
    if x.ndim != 4 or not len(x):
        raise ValueError(f"explain takes a batch of images [N, C, H, W], not {tuple(x.shape)}")
    if photos is None:
        low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
        photos = (x - low) / (high - low).clamp_min(1e-12)
    photos = photos if photos.size(1) == 3 else photos.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    captions = list(names or [f"image {i + 1}" for i in range(len(x))])
    result = Explanation(photos.detach().float().cpu(), captions, [])

    batches = x.split(_BATCH)
    try:
        layer = last_map(model, x)
        maps, logits = map(torch.cat, zip(*(grad_cam(model, batch, layer=layer) for batch in batches), strict=True))
        result.grad_cam = maps.cpu()
        result.predictions = [classes[i] if classes else f"class {i}" for i in logits.argmax(1).tolist()]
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

"""Grad-CAM (Selvaraju and others, https://arxiv.org/abs/1610.02391): where the evidence for a class lies."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._trees import tensors_in
from ..surgery.examples import undisturbed
from ..surgery.finding.graph import Graph


class NotAClassifier(ValueError):
    pass


def logits_in(output: Any) -> Tensor:
    """What transformers calls `logits` and torchvision `out`, or else the first tensor."""
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    named = [fields.get(key) if fields else getattr(output, key, None) for key in ("logits", "out")]
    found = tensors_in([*named, output, dict(fields)])
    if not found or found[0].ndim < 2:
        raise NotAClassifier("Grad-CAM needs a model that returns logits [N, classes], or [N, classes, *space]")
    return found[0]


def last_map(model: nn.Module, x: Tensor) -> str:
    """The last module to return a feature map of more than one pixel on the way to the logits' own layer."""
    graph = Graph(model, x[:1])
    logits = graph.node_of(logits_in(graph.output))
    sources, is_past_head = {logits}, logits is None or len(logits.shape) == 2
    for node in reversed(graph.nodes):
        if node in sources or logits is None:
            if is_past_head and node.is_map and math.prod(node.shape[2:]) > 1 and (calls := graph.ending_at(node)):
                return calls[-1].name
            is_past_head = is_past_head or node.is_convolution or node.kind == "linear"
            sources.update(node.inputs)
    raise ValueError("no module of the model returns a feature map of more than one pixel: name one with layer=")


def grad_cam(
    model: nn.Module, x: Tensor, classes: Tensor | int | None = None, layer: str | None = None
) -> tuple[Tensor, Tensor]:
    """Maps `[N, *space]` from 0 to 1, and the model's logits. The model is left as it was.

    Args:
        model: A classifier or a segmenter. It may return a dict or an output object.
        x: A batch of inputs, with one to three spatial axes.
        classes: One class, or one for each input. By default a classifier's prediction. For a segmenter, the map
            explains the pixels that it gives to the class or, if there are none, all.
        layer: The module at whose output and resolution the map is taken. By default the last feature map.

    Example:
        >>> maps, logits = excite.grad_cam(excite.create_model("resnet8"), torch.randn(2, 3, 32, 32))
    """
    kept = []

    def keep(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        kept.append(output.detach().requires_grad_())
        torch.set_grad_enabled(True)  # nothing before this needs a graph, or a parameter that is not frozen
        return kept[-1].clone()  # a later in-place ReLU may have the copy

    watched = model.get_submodule(layer or last_map(model, x))
    with torch.inference_mode(False), undisturbed(model), watched.register_forward_hook(keep):
        logits = logits_in(model(x))
        (grad,) = torch.autograd.grad(_evidence(logits, classes), kept[-1])
    maps = torch.einsum("nc,nc...->n...", grad.float().flatten(2).mean(2), kept[-1].detach().float()).relu()
    peaks = maps.amax(tuple(range(1, maps.ndim)), keepdim=True)
    return maps / peaks.clamp_min(torch.finfo(maps.dtype).tiny), logits.detach()


def _evidence(logits: Tensor, classes: Tensor | int | None) -> Tensor:
    pixels = logits.reshape(*logits.shape[:2], -1)
    if classes is None and pixels.size(2) > 1:
        raise NotAClassifier("the model returns a class for each pixel: choose one to explain")
    chosen = pixels[..., 0].argmax(1) if classes is None else torch.as_tensor(classes, device=logits.device)
    chosen = chosen.expand(len(pixels))
    if not 0 <= chosen.min() <= chosen.max() < pixels.size(1):
        raise ValueError(f"the model has the classes 0 to {pixels.size(1) - 1}, not {classes}")
    own = pixels[torch.arange(len(pixels)), chosen]
    is_given = own > 0 if pixels.size(1) == 1 else pixels.argmax(1) == chosen[:, None]
    return (own * (is_given | ~is_given.any(1, keepdim=True))).sum()

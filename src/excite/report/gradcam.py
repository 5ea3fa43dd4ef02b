"""Grad-CAM (Selvaraju and others): where in an image the evidence for a class lies."""

import math

import torch
from torch import Tensor, nn

from ..surgery.examples import undisturbed
from ..surgery.finding.graph import Graph


def last_map(model: nn.Module, x: Tensor) -> str:
    """The name of the last module to return a feature map of more than one pixel."""
    graph = Graph(model, x[:1])
    for node in reversed(graph.nodes):
        if node.is_map and math.prod(node.shape[2:]) > 1 and (calls := graph.ending_at(node)):
            return calls[-1].name
    raise ValueError("no module of the model returns a feature map of more than one pixel: name one with layer=")


def grad_cam(
    model: nn.Module, x: Tensor, classes: Tensor | None = None, layer: str | None = None
) -> tuple[Tensor, Tensor]:
    """Maps `[N, *space]` from 0 to 1 at the resolution of `layer`, and the model's logits.

    By default for the predicted classes, at the last feature map. The model is left as it was.
    """
    kept = []

    def keep(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        kept.append(output.detach().requires_grad_())
        torch.set_grad_enabled(True)  # nothing before this needs a graph, or a parameter that is not frozen
        return kept[-1].clone()  # a later in-place ReLU may have the copy

    watched = model.get_submodule(layer or last_map(model, x))
    with torch.inference_mode(False), undisturbed(model), watched.register_forward_hook(keep):
        logits = model(x)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            raise NotAClassifier("Grad-CAM needs a model that returns logits [N, classes]")
        chosen = logits.argmax(1) if classes is None else classes.to(logits.device)
        (grad,) = torch.autograd.grad(logits.gather(1, chosen[:, None]).sum(), kept[-1])
    maps = torch.einsum("nc,nc...->n...", grad.float().flatten(2).mean(2), kept[-1].detach().float()).relu()
    peaks = maps.amax(tuple(range(1, maps.ndim)), keepdim=True)
    return maps / peaks.clamp_min(torch.finfo(maps.dtype).tiny), logits.detach()


class NotAClassifier(ValueError):
    pass

"""The Triton code of the tasks on small tensors. Each function finds its block's number in `block`."""

import math

import torch
from triton import cdiv

from .tasks import Loop, Product
from .terms import Shape
from .text import OPS, START, Axis, Text, peak, total, type_of

_PRODUCT = (32, 32, 32)  # rows, columns and inner elements at a time


def blocks_of(task: Loop | Product) -> int:
    if isinstance(task, Product):
        count, blocks = task.shape[2], cdiv(task.shape[0], _PRODUCT[0]) * cdiv(task.shape[1], _PRODUCT[1])
    else:
        count, blocks = math.prod(task.reduced), cdiv(math.prod(task.shape), task.tile.results)
    return blocks * cdiv(count, task.chunk or count)


def _unravel(text: Text, name: str, shape: Shape) -> list[Axis]:
    """The axes of a flat index."""
    rest, axes = name, []
    for axis in range(len(shape) - 1, 0, -1):
        size = text.number(shape[axis])
        text.add(f"{name}_over{axis} = {rest} // {size}", f"{name}{axis} = {rest} - {name}_over{axis} * {size}")
        rest = f"{name}_over{axis}"
        axes.append(Axis(f"{name}{axis}", f"in_{name}"))
    return [Axis(rest, f"in_{name}"), *reversed(axes)] if shape else []


def _share(text: Text, count: int, chunk: int, results: int) -> str:
    """Define `begin` and `end`, the block's stretch of the reduced elements. Returns where that puts its results."""
    if not chunk:
        text.add("begin = 0", f"end = {text.number(count)}")
        return ""
    parts, length = text.number(cdiv(count, chunk)), text.number(chunk)
    text.add(f"part = block % {parts}", f"block = block // {parts}")
    text.add(f"begin = part * {length}", f"end = tl.minimum(begin + {length}, {text.number(count)})")
    return f" + part * {text.number(results)}"


def write_loop(text: Text, task: Loop) -> None:
    (width, depth, is_along), results = task.tile, math.prod(task.shape)
    part = _share(text, math.prod(task.reduced), task.chunk, results) if task.reduced else ""
    # Triton gives neighbouring threads the last axis of a tile.
    kept, summed, tile = (
        ("[:, None]", "[None, :]", (width, depth)) if is_along else ("[None, :]", "[:, None]", (depth, width))
    )
    text.add(
        f"i = block * {width} + tl.arange(0, {width}){kept if task.reduced else ''}",
        f"in_i = i < {text.number(results)}",
    )
    axes = _unravel(text, "i", task.shape)
    if task.reduced:
        names = [f"sum{k}" for k in range(len(task.values))]
        for name, value in zip(names, task.values, strict=True):
            text.add(f"{name} = tl.full({tile}, {START[task.how]}, {type_of(value.dtype)})")
        with text.block("while begin < end:"):
            text.add(f"j = begin + tl.arange(0, {depth}){summed}", "in_j = j < end")
            axes += _unravel(text, "j", task.reduced)
            for name, new in zip(names, text.compute(task.values, axes), strict=True):
                new = f"tl.where(in_j, {new}, {START[task.how]})"
                text.add(f"{name} = " + OPS["add" if task.how == "sum" else "max"].format(name, new))
            text.add(f"begin += {depth}")
        names = [(total if task.how == "sum" else peak)(name, int(is_along)) for name in names]
    else:
        names = text.compute(task.values, axes)
        text.add("tl.debug_barrier()")  # a target may be read as well, and by other threads than write it
    for target, name in zip(task.targets, names, strict=True):
        text.add(f"tl.store({text.address(target, axes)}{part}{'' if task.shape else ' + i'}, {name}, in_i)")


def write_product(text: Text, task: Product) -> None:
    (rows, columns, inner), (height, width, depth), (out,) = task.shape, _PRODUCT, task.writes
    part, across = _share(text, inner, task.chunk, rows * columns), text.number(columns)
    text.add(
        f"i = block // tl.cdiv({across}, {width}) * {height} + tl.arange(0, {height})[:, None]",
        f"j = block % tl.cdiv({across}, {width}) * {width} + tl.arange(0, {width})[None, :]",
        f"in_i = i < {text.number(rows)}",
        f"in_j = j < {across}",
        f"product = tl.full(({height}, {width}), 0.0, {type_of(out.dtype)})",
    )
    with text.block("while begin < end:"):
        for side, value, form in zip("ab", task.values, ("[None, :]", "[:, None]"), strict=True):
            text.add(f"k{side} = begin + tl.arange(0, {depth}){form}", f"in_{side} = k{side} < end")
            (name,) = text.compute([value], [Axis("i", "in_i"), Axis("j", "in_j"), Axis(f"k{side}", f"in_{side}")])
            text.add(f"{side} = tl.where(in_{side} & in_{'i' if side == 'a' else 'j'}, {name}, 0.0)")
        if out.dtype == torch.float64:  # which `tl.dot` does not take on every GPU
            text.add("product += tl.sum(a[:, :, None] * b[None, :, :], 1)")
        else:
            text.add('product = tl.dot(a, b, product, input_precision="ieee")')
        text.add(f"begin += {depth}")
    text.add(f"tl.store({text.pointer(out)} + (i * {across} + j){part}, product, in_i & in_j)")

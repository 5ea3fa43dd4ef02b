import functools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .options import OnDevice
from .terminal import tell

_MAX_ELEMENTS = 1 << 32
_Suite = Literal["layers", "passes", "corners", "networks", "families", "fuse", "trainer", "launches", "accuracy"]


@dataclass(frozen=True, kw_only=True)
class Bench(OnDevice):
    """Time Excite beside timm, eager and under torch.compile."""

    suite: tuple[_Suite, ...] = ("layers",)
    """What to time. launches counts what a step asks of a GPU, and needs none. accuracy times whole commands."""
    data: str = "cifar100"
    """For accuracy: what to train on."""
    model: str = "resnet8"
    """For accuracy: what to train."""
    families: tuple[str, ...] = ()
    """For families: some of yolo, unet, unet3d, mobilenet, densenet, regnet, convnext and resnet, or timm's names."""
    shapes: tuple[str, ...] = ()
    """For the layers, such as 32x256x56x56."""
    fresh: int | None = None
    """For the layers: a seed for four random shapes."""
    allocator: tuple[Literal["default", "kept"], ...] = ("default", "kept")
    """On a CPU with glibc: as it comes, or keeping freed pages."""
    no_compile: bool = False
    """Leave out torch.compile, which takes most of the time."""
    out: Path | None = None
    """A JSON file for the raw results."""
    show: Path | None = None
    """Time nothing, and print the tables of such a file."""
    summary: bool = False
    """Print each layer's geometric means without its rows."""

    def run(self) -> None:
        import torch

        from .._atomic import check_replaceable, write_atomically
        from ..bench import accuracy, families, launches, layers, networks, trainer
        from ..bench.suites import run_suites
        from ..bench.tables import in_a_line, markdown
        from ..bench.timing import Conditions
        from ..data.folders import check_exists
        from ..training.team import choose_device

        if self.show:
            print(markdown(json.loads(self.show.read_bytes()), self.summary))
            return
        if self.out:
            check_exists(self.out.parent)
            check_replaceable(self.out, lambda path: b'"copy_gb_per_s"' in path.read_bytes())
        shapes = [*map(_shape, self.shapes), *(() if self.fresh is None else layers.fresh_shapes(self.fresh))]
        suites: dict[str, Any] = {
            "layers": functools.partial(layers.layers, shapes=shapes or layers.SHAPES),
            "passes": layers.passes,
            "corners": layers.corners,
            "networks": networks.networks,
            "families": functools.partial(families.families, names=self.families),
            "fuse": networks.fused,
            "trainer": trainer.trainer,
            "launches": launches.launches,
            "accuracy": functools.partial(accuracy.time_to_accuracy, data=self.data, model=self.model),
        }
        device = choose_device(self.device)
        is_gpu = device.type == "cuda"
        dtype, batch = (torch.bfloat16, 128 if not shapes else None) if is_gpu else (torch.float32, None)

        def on_row(results: dict[str, Any]) -> None:
            tell([in_a_line(results["rows"][-1])])
            if self.out:
                write_atomically(self.out, json.dumps(results, ensure_ascii=False).encode() + b"\n")

        conditions = Conditions(device, dtype, not self.no_compile, batch=batch)
        chosen: dict[str, Any] = {name: suites[name] for name in self.suite}
        results = run_suites(chosen, conditions, ["default"] if is_gpu else self.allocator, on_row)
        print(f"{results['machine']['device']}; copying moves {results['copy_gb_per_s']} GB/s\n")
        print(markdown(results, self.summary))


def _shape(text: str) -> tuple[int, ...]:
    shape = tuple(map(int, re.findall(r"\d+", text))) if re.fullmatch(r"\d+([x×,]\d+){2,4}", text) else (0,)
    if not 0 < math.prod(shape) <= _MAX_ELEMENTS:
        raise ValueError(
            f"--shapes takes three to five sizes, as in 32x256x56x56, of up to 2**32 elements, not {text!r}"
        )
    return shape

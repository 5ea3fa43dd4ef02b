"""The Triton kernels without a GPU: run by the interpreter, and compiled ahead of time. See also `gpu_check.py`."""

import random
import re
import warnings

import parity
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d

import excite
from excite.kernels import choice, launch
from excite.tapes import replay

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from excite.backends import cuda
from excite.backends.cuda import devices, sweep, terms
from excite.bench import launches

META = torch.device("meta")


@pytest.mark.parametrize(
    "call",
    [
        "with_tapes()",
        "step_by_step()",
        "formulas()",
        "in_any_order()",
        "networks()",
        "checked_on_small_maps(); unaligned_maps()",
        "no_false_alarms()",
        "without_a_tape()",
        "while_capturing()",
        "sabotaged('forward', True)",
        "sabotaged('backward', True)",
        "sabotaged('pass', True)",
        "sabotaged('pass', False)",
        "sabotaged('no compiling', True)",
        "sabotaged('no compiling', False)",
    ],
)
def test_through_the_interpreter(call, python):
    assert (
        python(f"from interpreted import *\nwith interpreting(): {call}\nprint('done')", TRITON_INTERPRET="1")
        == "done\n"
    )


@pytest.fixture
def kernels(monkeypatch):
    """Meta tensors take a GPU's route. The texts of the kernels that they launch."""
    texts, launcher = {}, devices.DryRun.launcher
    monkeypatch.setattr(
        devices.DryRun, "launcher", lambda *arguments: texts.setdefault(arguments[1].text, launcher(*arguments))
    )
    monkeypatch.setattr(replay, "_recordings", {})
    launch._launcher.cache_clear()
    with choice.as_gpu("meta"):
        yield texts


def run_layers(dtype, layouts=("contiguous", "last"), shape=(8, 256, 8, 8)):
    """The default layers and their tails."""
    for kind in parity.KINDS:
        layer, norm = parity.make_layer(kind, shape[1]).to(META), torch.nn.BatchNorm2d(shape[1], device=META)
        for layout in layouts:
            x = parity.lay_out(torch.empty(shape, dtype=dtype, device=META), layout).requires_grad_()
            if kind == "sk":
                pairs = [(x, layer.bn), (x * 2, layer.branches.norms[0])]
                excite.ops.select(pairs, layer.branches.selector(), rectify=True).sum().backward()
                continue
            parity.joined(x, norm, layer, x, torch.relu).sum().backward()
            if kind == "gct":
                layer(x).sum().backward()
                parity.joined(x, norm, torch.relu, layer).sum().backward()
            for activation in (torch.nn.SiLU, torch.nn.Hardswish) * (kind == "se"):
                parity.joined(x, BatchNormAct2d(shape[1], act_layer=activation).to(META), layer).sum().backward()


def ptx_of(text, capability):
    ptx = devices.compile_for(text, GPUTarget("cuda", capability, 32)).asm["ptx"]
    assert f".target sm_{capability}" in ptx
    return ptx


def has_wide_loads(ptx):
    return "ld.global.v4.b32" in ptx or re.search(r"cp\.async\.c..shared\.global .*, (16|0x10),", ptx)


TARGETS = [(75, torch.float16), (80, torch.float32), (90, torch.bfloat16), (120, torch.bfloat16)]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_pass_compiles_with_wide_loads_and_no_atomics(dtype, capability, kernels):
    with parity.step_by_step():
        run_layers(dtype)
    assert len(kernels) > 40
    for text in kernels:
        ptx = ptx_of(text, capability)
        assert has_wide_loads(ptx)
        assert "st.global.v4.b32" in ptx or "+ at, v" not in text
        assert "atom." not in ptx
        assert not re.search(r"\bred\.global", ptx)
        assert "fma.rn.f32" not in ptx


@pytest.mark.parametrize(("capability", "dtype"), TARGETS)
def test_every_tape_compiles_with_wide_loads_and_only_counts_atomically(capability, dtype, kernels):
    run_layers(dtype, ["last"])
    assert len(kernels) == 2 * len(replay._recordings) == 18
    for text in kernels:
        ptx = ptx_of(text, capability)
        assert has_wide_loads(ptx)
        assert "st.global.v4.b32" in ptx
        assert re.findall(r"\b(?:atom|red)\.global\S*", ptx) == [
            "atom.global.gpu.relaxed.add.u32",
            "atom.global.gpu.release.add.u32",
        ]
        assert "ld.global.gpu.acquire" in ptx
        assert "ld.global.nc" not in ptx  # which could return what another block has since replaced
        assert "fma.rn.f32" not in ptx or "tl.dot" in text


@pytest.mark.parametrize("pixels", [3, 49, 5000])
def test_the_largest_kernels_compile_at_awkward_widths(pixels, kernels):
    with parity.step_by_step():
        run_layers(torch.bfloat16, ["contiguous"], (2, 24, 1, pixels))
    for text in sorted(kernels, key=len)[-4:]:
        assert "st.global" in ptx_of(text, 90)


def step_of(model, batch, side=224):
    x = parity.lay_out(torch.empty(batch, 3, side, side, device=META), "last")
    return launches._step(model.to(META, memory_format=torch.channels_last), x, torch.enable_grad)


def test_a_network_takes_few_kernels_whatever_its_input(kernels):
    model, host = excite.create_model("resnet50", "cbam"), launches.Host()
    host.count(step_of(model, 128))
    first = set(kernels)
    assert 0 < len(first) <= 10
    for batch, side in ((32, 224), (100, 160)):
        host.count(step_of(model, batch, side))
    assert set(kernels) == first


def test_no_network_launches_more_than_its_eager_peer(python):
    """In a process of its own: Ultralytics patches torch and Pillow when it is imported."""
    python("""
import warnings
warnings.filterwarnings("error", "Excite runs in plain PyTorch")
import torch
from excite.bench import launches
from excite.bench.timing import Conditions

limits, rows = {"resnet50 se": 0.85, "resnet50 cbam": 0.6}, 0
for contest in launches.launches(Conditions(torch.device("cpu"), torch.float32)):
    assert 50 < contest.launches["excite"] <= limits.get(contest.name, 1) * contest.launches["eager"], contest
    rows += 1
assert rows == 8 * 3
""")


@settings(max_examples=40)
@given(
    st.sampled_from([1, 32, 128]), st.sampled_from([3, 64, 2048]), st.sampled_from([7, 56]), st.sampled_from([20, 132])
)
def test_grids_fill_the_device_and_cover_the_map(samples, channels, side, multiprocessors):
    x = parity.lay_out(torch.empty(samples, channels, side, side, dtype=torch.bfloat16, device=META), "last")
    tiling = sweep.tile(launch.job_for("channel_pool", {"x": x}, ("mean",), META), multiprocessors, 1)
    assert (tiling.row_tiles - 1) * tiling.tile_rows < side * side <= tiling.row_tiles * tiling.tile_rows
    blocks = samples * tiling.row_tiles * tiling.column_tiles
    assert blocks >= multiprocessors or tiling.tile_rows <= 2 * max(32, tiling.rows)
    assert blocks >= 132 or (samples, channels) != (32, 2048)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_a_formula_is_viewed_as_its_memory_would_be(shape, draw):
    """Or not at all. The formula here loads from a transposed buffer."""
    source = torch.arange(torch.Size(shape).numel()).view(shape[::-1]).permute(*reversed(range(len(shape))))
    formula = terms.Formula(terms.load(terms.Buffer(torch.float32, source.numel()), 0, source.stride()), tuple(shape))
    view = source.contiguous()
    view = draw.choice([view, view.flatten(), view.transpose(0, -1), view[..., None].expand(*shape, 2)])
    view = view[draw.randrange(len(view)) :: draw.randint(1, 2)]
    term = formula.viewed(view.storage_offset(), view.shape, view.stride())
    assert term is not None or view.ndim < len(shape)
    if term is not None:
        assert torch.equal(source.as_strided(view.shape, term.strides, term.offset), view)


def test_a_broken_triton_gives_one_warning(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(cuda, "probe", fail)
    monkeypatch.setattr(choice, "_reported", set())
    with choice.as_gpu("cpu"), warnings.catch_warnings(record=True, action="always") as caught:
        assert [choice.use_kernels(torch.ones(1, 1, 1)) for _ in range(2)] == [False, False]
    assert ["C compiler" in str(warning.message) for warning in caught] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_parity_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for _, check in parity.all_checks(random.Random(1), "cuda", 6):
        check()
    assert choice.has_kernels(torch.device("cuda", 0))


def test_gpu_check_needs_no_more_than_torch_triton_and_timm(python):
    code = """
import sys
for name in "numba tyro rich sklearn scipy matplotlib pytest hypothesis".split():
    sys.modules[name] = None
import gpu_check

rows = [{"suite": "networks", "name": "se", "times": {"plain": {"ms": 4}, "excite": {"ms": 5}}}]
print(*gpu_check.targets(rows).values())
"""
    assert float(python(code)) == pytest.approx(1.25)

"""The Triton kernels without a GPU: run by the interpreter, and compiled ahead of time. See also `gpu_check.py`."""

import random
import warnings

import parity
import pytest
import torch
from timm.layers import BatchNormAct2d

from excite.ops import backends, launch

triton = pytest.importorskip("triton")


def test_parity_through_the_interpreter(python):
    code = """
import random, warnings, parity
from excite.ops import cuda, launch
warnings.simplefilter("ignore", RuntimeWarning)
launch.kernels_for = lambda device: cuda
(without_tapes := parity.step_by_step()).__enter__()
for name, check in parity.all_checks(random.Random(1), "cpu", 6):
    check()
print(cuda.jit.cache_info().currsize)
"""
    assert int(python(code, TRITON_INTERPRET="1")) > 100


@parity.step_by_step()
def jobs_of(dtype, monkeypatch):
    """Every pass that the default layers and their tails launch, in training and inference, in both layouts."""
    from excite.ops import cuda

    jobs = {}

    def prepare(job):
        jobs[job.program, tuple(stride == 0 for stride in job.sample_strides)] = job
        return launch.Kernel(lambda tensors: None, 1, 1)

    monkeypatch.setattr(launch, "kernels_for", lambda device: cuda)
    monkeypatch.setattr(cuda, "prepare", prepare)
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    for kind in parity.KINDS:
        layer, norm = parity.make_layer(kind, 256).to(dtype), torch.nn.BatchNorm2d(256)
        for layout in ("contiguous", "last"):
            x = parity.lay_out(torch.randn(2, 256, 8, 8, dtype=dtype), layout).requires_grad_()
            for tail in {False, kind != "sk"}:
                (layer.attend(x, norm=norm, residual=x, relu=True) if tail else layer(x)).sum().backward()
            if kind == "gct":
                layer.after_relu(x, norm).sum().backward()
            for activation in (torch.nn.SiLU, torch.nn.Hardswish) * (kind == "se"):
                layer.attend(x, norm=BatchNormAct2d(256, act_layer=activation)).sum().backward()
    return jobs


def ptx_of(program, shared, columns, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from excite.ops import cuda
    from excite.ops.cuda.source import SIZES, pointer_names

    short = {"float64": "*fp64", "float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}
    types = [short[operand.dtype] for operand in program.operands]
    types += [types[0] if result.role == "map" else "*fp32" for result in program.results]
    block = cuda.block_shape(columns)
    signature = dict(zip(pointer_names(program), types, strict=True)) | dict.fromkeys(SIZES, "i32")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types))}
    source = ASTSource(cuda.jit(program, shared), signature | dict.fromkeys(block, "constexpr"), block, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), cuda.OPTIONS).asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_variant_compiles_with_wide_loads_and_no_atomics(dtype, capability, monkeypatch):
    jobs = jobs_of(dtype, monkeypatch)
    assert len(jobs) > 40
    for (program, shared), job in jobs.items():
        ptx = ptx_of(program, shared, job.columns, capability)
        assert f".target sm_{capability}" in ptx
        assert "ld.global.v4.b32" in ptx
        assert "st.global.v4.b32" in ptx or all(result.role != "map" for result in program.results)
        assert "atom." not in ptx
        assert "red.global" not in ptx
        assert "fma.rn.f32" not in ptx


@pytest.mark.parametrize("columns", [3, 49, 5000])
def test_the_largest_kernels_compile_at_awkward_widths(columns, monkeypatch):
    largest = sorted(
        jobs_of(torch.bfloat16, monkeypatch), key=lambda job: -len(job[0].results) - len(job[0].steps) / 100
    )
    for program, shared in largest[:4]:
        assert "st.global" in ptx_of(program, shared, columns, 90)


def test_a_broken_triton_gives_one_warning(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launch, "run", fail)
    backends.has_triton.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [backends.has_triton(torch.device("cpu")) for _ in range(2)] == [False, False]
    assert ["C compiler" in str(warning.message) for warning in caught] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_parity_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for _, check in parity.all_checks(random.Random(1), "cuda", 6):
        check()
    assert backends.has_triton(torch.device("cuda", 0))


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

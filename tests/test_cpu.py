"""The CPU back end among threads, forks and caches."""

import ast
import functools
import os
import platform
from concurrent.futures import ThreadPoolExecutor

import parity
import pytest
import torch
from parity import shake

import excite
from excite.kernels import launch

START = """
import sys, torch, excite
layer, x = excite.SE(32), torch.randn(8, 32, 64, 64)
with excite.backend("reference"): expected = layer(x).detach()
"""


def test_thread_count_is_kept_and_changes_no_bit(python):
    python(f"""{START}
import os
torch.set_num_threads(1)
import numba
before = len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
one = layer(x)
assert torch.get_num_threads() == 1
assert sys.platform != "linux" or len(os.listdir("/proc/self/task")) <= before + 1  # BLAS may start one on import
torch.set_num_threads(3)
assert torch.equal(layer(x), one)
assert not numba.np.ufunc.parallel._is_initialized  # so no system OpenMP is needed
""")


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_forward_in_a_forked_worker(python):
    python(f"""{START}
torch.set_num_threads(2)
layer(x)
forked = dict(num_workers=1, timeout=100, multiprocessing_context="fork")
loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: layer(x).detach(), **forked)
torch.testing.assert_close(next(iter(loader)), expected)
""")


def test_four_python_threads():
    layer, inputs = shake(excite.CBAM(16)).eval(), torch.randn(16, 4, 16, 48, 48)

    def gradient(x):
        return torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x)[0]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(gradient, inputs)), list(map(gradient, inputs)))


def test_a_second_process_loads_kernels_from_the_cache(python, tmp_path):
    code = f"{START}\ntorch.testing.assert_close(layer(x), expected)"
    first, second = (python(code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2))
    assert first.count("data saved") == second.count("data loaded") == 7
    assert "data saved" not in second


def test_no_writable_cache_folder(python):
    python(f"""{START}
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
torch.testing.assert_close(layer(x), expected)
assert "excite.backends.cpu" in sys.modules
""")


def test_import_is_light_and_the_environment_chooses_the_back_end(python):
    code = "import sys, torch, excite; excite.SE(4)(torch.ones(1, 4, 2)); excite.attach, excite.create_model\n"
    code += (
        "print([m for m in ('numba', 'triton', 'timm', 'scipy', 'rich', 'tyro', 'torch._dynamo') if m in sys.modules])"
    )
    assert python(code, EXCITE_BACKEND="reference").strip() == "[]"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_rounds_as_in_pytorch(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, -1)
    y = launch.run("write", {"x": x, "scale": torch.tensor([1.37])}, ())["out"]
    torch.testing.assert_close(y, (x.float() * 1.37).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_long_sums_stay_accurate():
    x = torch.full((1, 2, 2000, 2000), 0.1)
    for form in (torch.contiguous_format, torch.channels_last):
        mean = launch.run("channel_pool", {"x": x.contiguous(memory_format=form)}, ("mean",))["mean"]
        torch.testing.assert_close(mean, torch.full((1, 2), 0.1), rtol=2e-5, atol=0)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_map_too_large_for_the_cache(form):
    x, scale = torch.randn(3, 48, 200, 200).contiguous(memory_format=form), torch.randn(3, 48)
    assert torch.equal(launch.run("write", {"x": x, "scale": scale}, ())["out"], x * scale[..., None, None])


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_first_forward_after_a_bare_fork(python):
    python(f"""{START}
import os, signal
torch.set_num_threads(2)
(x * x).sum()
if not os.fork():
    signal.alarm(100)
    os._exit(int(abs(layer(x).detach().numpy() - expected.numpy()).max() > 1e-4))
assert os.wait()[1] == 0
""")


@pytest.mark.parametrize("kind", ["se", "gct", "cbam"])
@pytest.mark.parametrize("shape", [(2, 3, 48, 40), (1, 15, 33, 35), (3, 2, 37, 37), (2, 3, 1, 1031)])
def test_large_maps_with_few_channels(kind, shape, each_backend):
    parity.check(parity.Case(kind, {}, shape))
    parity.check(parity.Case(kind, {}, shape, tail=True, tied=True))


def test_many_channels_of_few_pixels(each_backend):
    parity.check(parity.Case("cbam", {"only": "spatial"}, (9, 256, 3, 3), "contiguous", tied=True))


WARNED = """
import warnings, parity
with warnings.catch_warnings(record=True, action="always") as caught:
    for tail in (False, True):
        parity.check(parity.Case("{kind}", {{}}, (2, 8, 5, 5), dtype=parity.torch.{dtype}, tail=tail))
print([str(warning.message) for warning in caught])
"""


def warnings_of(python, before="", kind="cbam", dtype="float32", **environment):
    return ast.literal_eval(python(before + WARNED.format(kind=kind, dtype=dtype), **environment))


def test_without_numba(python):
    (warning,) = warnings_of(python, "import sys; sys.modules['numba'] = None")
    assert "plain PyTorch" in warning
    assert "numba" in warning


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are x86's")
def test_a_processor_without_half_precision(python):
    (warning,) = warnings_of(python, dtype="float16", NUMBA_CPU_NAME="generic")
    assert "no instructions for float16" in warning


def test_a_damaged_cache_gives_one_warning_and_is_mended(python, tmp_path):
    run = functools.partial(warnings_of, python, kind="se", NUMBA_CACHE_DIR=str(tmp_path))
    assert run() == []
    entries = sorted(tmp_path.rglob("*.nbc"))
    assert len(entries) > 6
    for path in entries[::3]:  # in the machine code, which leaves a valid pickle
        content = path.read_bytes()
        path.write_bytes(content[:400] + bytes(400) + content[800:])
    for path in entries[1::3]:
        path.write_bytes(b"")
    for path in entries[2::3]:
        path.with_suffix("").with_suffix(".nbi").write_bytes(b"no pickle")
    (warning,) = run()
    assert "damaged" in warning
    assert run() == []

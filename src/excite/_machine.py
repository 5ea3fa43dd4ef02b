import contextlib
import ctypes
import platform
from importlib import metadata
from pathlib import Path

import torch

from ._version import __version__


def describe_machine(device: torch.device) -> dict[str, str]:
    """The hardware and the versions behind a result."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.processor() or platform.machine()
    if device.type == "cpu":
        with contextlib.suppress(OSError, StopIteration):
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
        name += f", {torch.get_num_threads()} threads"
    found = {"device": name, "python": platform.python_version(), "excite": __version__, "torch": torch.__version__}
    for package in ("timm", "triton" if device.type == "cuda" else "numba"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return {key: str(value) for key, value in found.items()}


def keep_freed_pages() -> bool:
    """Stop glibc from returning memory to the system, for the rest of the process. False if this is not glibc.

    By default every large tensor gets fresh pages, and faulting them in can take longer than filling them.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(-4, 0) and mallopt(-1, -1))  # M_MMAP_MAX, M_TRIM_THRESHOLD

"""Which calls our Triton kernels can run."""

import functools
import os
import shutil
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.gpu import describe

OLDEST_TRITON, NEWEST_GLUON = (3, 6), (3, 9)
MAX_HEAD_SIZE = 256
# Positions and program numbers are 32-bit; memory offsets are not.
MAX_TOKENS = 2**28
MAX_QUERY_ROWS = 2**31 - 1
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@functools.cache
def triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


@functools.cache
def has_known_gluon() -> bool:
    """Gluon's names change between releases of Triton, and it has no interpreter."""
    import triton

    return triton_version() <= NEWEST_GLUON and not triton.knobs.runtime.interpret


def suits_role_sizes(itemsize: int, head_sizes: Sequence[int]) -> bool:
    """For the kernels that are built on `roles`."""
    return itemsize == 2 and 32 < max(head_sizes) <= 128 and all(x % 8 == 0 for x in head_sizes)


def _driver_objection(version: tuple[int, ...]) -> str | None:
    """Triton builds its link to the GPU's driver from C, on the machine where it runs."""
    import triton

    install = "install a C compiler and Python's headers (apt install gcc python3-dev)"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if sys.platform == "win32":  # where Triton brings a compiler of its own
        install = "see triton-windows' instructions"
    # Before 3.9 it also builds a launcher for each kernel, so a cached driver proves nothing.
    elif version < (3, 9) and not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return f"Triton finds no C compiler: {install}"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # from the compiler, the linker or the driver
        return f"Triton cannot build its GPU driver ({error}): {install}"
    return None


@functools.cache
def _device_objection(device: torch.device, bfloat16: bool) -> str | None:
    package = "triton-windows" if sys.platform == "win32" else "triton"
    install = "pip install '{}>={}.{}'".format(package, *OLDEST_TRITON)
    try:
        import triton
    except Exception as error:  # A broken install can raise anything.
        return f"Triton cannot be imported ({error}): {install}"
    if (version := triton_version()) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old: {install}"
    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda" and not (device.type == "cpu" and interpreted):
        return f"needs a GPU (or the CPU under TRITON_INTERPRET=1), got tensors on {device}"
    if interpreted and bfloat16:
        return "Triton's interpreter cannot multiply bfloat16"
    if 0 < (capability := describe(device).capability) < 80:
        return f"needs compute capability 8.0 or later, got {capability / 10}"
    return None if interpreted else _driver_objection(version)


@private.constant
def device_objection(device: torch.device, bfloat16: bool) -> str | None:
    return _device_objection(device, bfloat16)


def tensor_objections(q: Tensor, v: Tensor, widest: int = MAX_HEAD_SIZE) -> Iterator[str]:
    dim, v_dim = q.shape[-1], v.shape[-1]
    if reason := device_objection(q.device, q.dtype == torch.bfloat16):
        yield reason
    if q.dtype not in DTYPES:
        yield f"needs float16, bfloat16 or float32, got {q.dtype}"
    if dim > widest or v_dim > widest:
        yield f"needs head sizes up to {widest}, got {int(dim)} and {int(v_dim)}"

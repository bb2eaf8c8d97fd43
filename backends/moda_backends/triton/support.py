"""Which calls our Triton kernels can run."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from moda_backends import compiling
from moda_backends.gpu import describe
from moda_backends.protocol import MoDACall

OLDEST_TRITON = (3, 6)
MAX_HEAD_SIZE = 256
# Positions and program numbers are 32-bit; memory offsets are not.
MAX_TOKENS = 2**28
MAX_QUERY_ROWS = 2**31 - 1
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@functools.cache
def _device_objection(device: torch.device, bfloat16: bool) -> str | None:
    install = "pip install 'triton>={}.{}'".format(*OLDEST_TRITON)
    try:
        import triton
    except Exception as error:  # A broken install can raise anything.
        return f"Triton cannot be imported ({error}): {install}"
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old: {install}"
    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda" and not (device.type == "cpu" and interpreted):
        return f"needs a GPU (or the CPU under TRITON_INTERPRET=1), got tensors on {device}"
    if interpreted and bfloat16:
        return "Triton's interpreter cannot multiply bfloat16"
    if 0 < (capability := describe(device).capability) < 80:
        return f"needs compute capability 8.0 or later, got {capability / 10}"
    return None


@compiling.constant
def device_objection(device: torch.device, bfloat16: bool) -> str | None:
    return _device_objection(device, bfloat16)


def objections(call: MoDACall) -> Iterator[str]:
    q = call.q
    batch, tokens, heads, dim = q.shape
    _, keys, _, v_dim = call.v.shape
    if reason := device_objection(q.device, q.dtype == torch.bfloat16):
        yield reason
    if q.dtype not in DTYPES:
        yield f"needs float16, bfloat16 or float32, got {q.dtype}"
    if dim > MAX_HEAD_SIZE or v_dim > MAX_HEAD_SIZE:
        yield f"needs head sizes up to {MAX_HEAD_SIZE}, got {int(dim)} and {int(v_dim)}"
    if tokens > MAX_TOKENS or keys > MAX_TOKENS or batch * tokens * heads > MAX_QUERY_ROWS:
        yield "needs at most 2^28 tokens in a row of the batch, and under 2^31 query rows in all"


def can_transform_heads(x: Tensor) -> bool:
    """Whether `heads.NormAndRotate` takes x, of [..., T, H, D]."""
    dim = x.shape[-1]
    fits = dim % 2 == 0 and dim <= MAX_HEAD_SIZE and x.shape[:-1].numel() <= MAX_QUERY_ROWS
    return fits and x.dtype in DTYPES and not device_objection(x.device, x.dtype == torch.bfloat16)

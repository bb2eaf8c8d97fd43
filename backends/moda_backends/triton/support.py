"""Which calls our Triton kernels can run."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from moda_backends import compiling
from moda_backends.gpu import describe
from moda_backends.protocol import GLACall, HSTUCall, MoDACall

OLDEST_TRITON = (3, 6)
MAX_HEAD_SIZE = 256
MAX_GLA_HEAD_SIZE = 512
# Positions and program numbers are 32-bit; memory offsets are not.
MAX_TOKENS = 2**28
MAX_QUERY_ROWS = 2**31 - 1
MAX_GLA_STATES = 2**22  # each takes up to 256 programs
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


def _tensor_objections(q: Tensor, v: Tensor, widest: int = MAX_HEAD_SIZE) -> Iterator[str]:
    dim, v_dim = q.shape[-1], v.shape[-1]
    if reason := device_objection(q.device, q.dtype == torch.bfloat16):
        yield reason
    if q.dtype not in DTYPES:
        yield f"needs float16, bfloat16 or float32, got {q.dtype}"
    if dim > widest or v_dim > widest:
        yield f"needs head sizes up to {widest}, got {int(dim)} and {int(v_dim)}"


def objections(call: MoDACall) -> Iterator[str]:
    batch, tokens, heads, _ = call.q.shape
    yield from _tensor_objections(call.q, call.v)
    too_long = tokens > MAX_TOKENS or call.k.shape[1] > MAX_TOKENS
    if too_long or batch * tokens * heads > MAX_QUERY_ROWS:
        yield "needs at most 2^28 tokens in a row of the batch, and under 2^31 query rows in all"


def hstu_objections(call: HSTUCall) -> Iterator[str]:
    tokens, heads = max(call.q.shape[0], call.k.shape[0]), call.q.shape[1]
    yield from _tensor_objections(call.q, call.v)
    if tokens > MAX_TOKENS or (tokens + call.sequences + 1) * heads > MAX_QUERY_ROWS:
        yield "needs at most 2^28 tokens, and (tokens + sequences) x heads under 2^31"


def gla_objections(call: GLACall) -> Iterator[str]:
    batch, tokens, heads, _ = call.q.shape
    yield from _tensor_objections(call.q, call.v, MAX_GLA_HEAD_SIZE)
    if call.g is not None and call.g.dtype not in DTYPES:
        yield f"needs g in float16, bfloat16 or float32, got {call.g.dtype}"
    too_many = call.sequences * heads >= MAX_GLA_STATES
    if too_many or tokens > MAX_TOKENS or batch * tokens * heads > MAX_QUERY_ROWS:
        yield "needs at most 2^28 tokens a row, under 2^31 rows of q and under 2^22 states"


def can_transform_heads(x: Tensor) -> bool:
    """Whether `heads.NormAndRotate` takes x, of [..., T, H, D]."""
    dim = x.shape[-1]
    fits = dim % 2 == 0 and dim <= MAX_HEAD_SIZE and x.shape[:-1].numel() <= MAX_QUERY_ROWS
    return fits and x.dtype in DTYPES and not device_objection(x.device, x.dtype == torch.bfloat16)

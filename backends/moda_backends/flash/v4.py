"""flash-attn 4. Its positional order moves between releases, so options go by keyword."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from moda_backends import split, vendor
from moda_backends.ops import Upstream
from moda_backends.protocol import MoDACall

MAX_HEAD_SIZE = 128


def _options(call: MoDACall) -> dict[str, Any]:
    options: dict[str, Any] = {"softmax_scale": call.scale, "causal": call.causal}
    if call.window is not None:
        options["window_size_left"], options["window_size_right"] = call.reach
    return options


def _forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    inputs = map(vendor.aligned, (call.q, call.k, call.v))
    out, lse, *_ = _flash_attn_fwd(*inputs, return_lse=True, **_options(call))
    return out, lse


def _backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    out, lse, dout, dlse = upstream
    inputs = map(vendor.aligned, (call.q, call.k, call.v, out, dout))
    dlse = None if dlse is None else dlse.contiguous()
    dq, dk, dv = _flash_attn_bwd(*inputs, lse, dlse=dlse, **_options(call))
    return dq, dk, dv


def _objections(call: MoDACall) -> Iterator[str]:
    dim, v_dim = call.q.shape[3], call.v.shape[3]
    if dim % 8 or v_dim % 8 or dim > MAX_HEAD_SIZE or v_dim > MAX_HEAD_SIZE:
        yield f"needs head sizes that are multiples of 8, up to {MAX_HEAD_SIZE}"
    if call.cu_seqlens_q is not None:
        yield "cannot run packed sequences"


ENGINE = split.Engine(_forward, _backward, _objections)

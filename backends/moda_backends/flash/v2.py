"""flash-attn 2."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from moda_backends import split, vendor
from moda_backends.ops import Upstream, empty_grads
from moda_backends.protocol import MoDACall

MAX_HEAD_SIZE = 256


def _options(call: MoDACall) -> dict[str, Any]:
    left, right = (-1, -1) if call.window is None else call.reach
    return {
        "dropout_p": 0.0,
        "softmax_scale": call.scale,
        "causal": call.causal,
        "window_size_left": left,
        "window_size_right": right,
        "softcap": 0.0,
        "alibi_slopes": None,
    }


def _forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from flash_attn.flash_attn_interface import _flash_attn_forward

    inputs = map(vendor.aligned, (call.q, call.k, call.v))
    out, lse, *_ = _flash_attn_forward(*inputs, return_softmax=False, **_options(call))
    return out, lse


def _backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    from flash_attn.flash_attn_interface import _flash_attn_backward

    grads = empty_grads(call)
    inputs = map(vendor.aligned, (upstream.dout, call.q, call.k, call.v, upstream.out))
    _flash_attn_backward(*inputs, upstream.lse, *grads, deterministic=False, **_options(call))
    return grads


def _objections(call: MoDACall) -> Iterator[str]:
    _, tokens, _, dim = call.q.shape
    _, keys, _, v_dim = call.v.shape
    if dim % 8 or dim != v_dim or dim > MAX_HEAD_SIZE:
        yield f"flash-attn 2 needs D = Dv, a multiple of 8, up to {MAX_HEAD_SIZE}"
    if call.cu_seqlens_q is not None:
        yield "flash-attn 2 leaves packed rows unwritten if max_seqlen is too small"
    if tokens > keys and (call.causal or call.window is not None):
        yield "flash-attn 2 gives an lse of +inf to queries that see no key"
    if call.return_lse and call.needs_grad:
        yield "flash-attn 2 cannot take a gradient for lse"


ENGINE = split.Engine(_forward, _backward, _objections)

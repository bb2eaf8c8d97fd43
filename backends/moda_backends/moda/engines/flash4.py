"""flash-attn 4. Its positional order moves between releases, so options go by keyword."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.moda import split
from moda_backends.moda.call import MoDACall, Upstream
from moda_backends.moda.engines import vendor

# Its backward fails to compile for most others.
HEAD_SIZES = (32, 64, 96, 128)
_LARGEST_TILE = 512  # tokens, on any GPU


def _options(call: MoDACall) -> dict[str, Any]:
    options: dict[str, Any] = {"softmax_scale": call.scale, "causal": call.causal}
    if call.window is not None:
        options["window_size_left"], options["window_size_right"] = call.reach
    if call.softcap is not None:
        options["softcap"] = call.softcap
    return options


def _divide(call: MoDACall) -> tuple[dict[str, Tensor], MoDACall]:
    """Shares packed sequences between flash-attn (its offsets) and our kernels (their call).

    flash-attn reads whole tiles past a sequence's end, and leaves the rows after the last offset
    unwritten. Those rows may hold NaN, so if there are any, we run the sequences close to them.
    """
    from moda_backends.moda import offsets

    assert call.cu_seqlens_q is not None
    theirs, ours = offsets.divide(call.cu_seqlens_q, call.q.shape[1], _LARGEST_TILE)
    keywords = {"cu_seqlens_q": theirs, "cu_seqlens_k": theirs}
    return keywords, call._replace(cu_seqlens_q=ours, cu_seqlens_k=ours)


def _run_forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    inputs = [vendor.aligned(x) for x in (call.q, call.k, call.v)]
    if call.cu_seqlens_q is None:
        out, lse, *_ = _flash_attn_fwd(*inputs, return_lse=True, **_options(call))
        return out, lse
    from moda_backends.moda import sequence

    offsets, rest = _divide(call)
    out, lse = sequence.forward(rest)
    _flash_attn_fwd(*(x[0] for x in inputs), out=out[0], lse=lse[0], **offsets, **_options(call))
    return out, lse


def _run_backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    out, lse, dout, dlse, *_ = upstream
    inputs = [*(vendor.aligned(x) for x in (call.q, call.k, call.v, out, dout)), lse]
    dlse = None if dlse is None else dlse.clone(memory_format=torch.contiguous_format)
    if call.cu_seqlens_q is None:
        dq, dk, dv = _flash_attn_bwd(*inputs, dlse=dlse, **_options(call))
        return dq, dk, dv
    from moda_backends.moda import sequence

    offsets, rest = _divide(call)
    dq, dk, dv = sequence.backward(rest, upstream)
    buffers = {"dq": dq[0], "dk": dk[0], "dv": dv[0], "dlse": None if dlse is None else dlse[0]}
    _flash_attn_bwd(*(x[0] for x in inputs), **buffers, **offsets, **_options(call))
    return dq, dk, dv


def _padded_size(dim: int) -> int:
    """Zeros after a head's last channel change no product."""
    return next((size for size in HEAD_SIZES if size >= dim), dim)


def _padded(call: MoDACall, *more: Tensor) -> tuple[Any, ...]:
    spare = _padded_size(call.q.shape[3]) - call.q.shape[3]
    q, k, v, *rest = (F.pad(x, (0, spare)) for x in (call.q, call.k, call.v, *more))
    return call._replace(q=q, k=k, v=v), *rest


def _forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    if (dim := call.q.shape[3]) == _padded_size(dim):
        return _run_forward(call)
    out, lse = _run_forward(*_padded(call))
    return out[..., :dim], lse


def _backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    if (dim := call.q.shape[3]) == _padded_size(dim):
        return _run_backward(call, upstream)
    call, out, dout = _padded(call, upstream.out, upstream.dout)
    dq, dk, dv = _run_backward(call, upstream._replace(out=out, dout=dout))
    return dq[..., :dim], dk[..., :dim], dv[..., :dim]


def _objections(call: MoDACall) -> Iterator[str]:
    dim, v_dim = call.q.shape[3], call.v.shape[3]
    wide_on_hopper = dim == 256 and vendor.capability(call.q.device) == 90
    if dim != v_dim or not (dim <= HEAD_SIZES[-1] or wide_on_hopper):
        yield "flash-attn 4 needs D = Dv, up to 128, or 256 on Hopper"
    if call.cu_seqlens_q is not None:
        if call.cu_seqlens_k is not call.cu_seqlens_q or call.cu_seqlens_q.shape[0] == 1:
            yield "needs at least one packed sequence, and the same offsets for q and k"
        yield from split.triton_objections(call)


ENGINE = split.Engine(_forward, _backward, _objections)

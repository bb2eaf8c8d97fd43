"""The Mixture-of-Depths Attention functions."""

from typing import Any

from torch import Tensor

from moda_backends import vendor
from moda_backends.cudnn import BACKEND as CUDNN
from moda_backends.flash.backend import BACKEND as FLASH
from moda_backends.protocol import MoDACall
from moda_backends.pytorch.backend import BACKEND as TORCH
from moda_backends.triton.backend import BACKEND as TRITON
from moda_dispatch import checks
from moda_dispatch.dispatch import Registry

# The length from which each vendor's faster inner loops repay its extra passes. Below it, and for
# a few queries over many keys, our kernels win. docs/performance.md has the measurements.
_OVERTAKES = {"flash": 1500, "cudnn": 1500}
_OVERTAKES_NARROW_HEADS_ON_HOPPER = {"flash": 3000, "cudnn": 12000}
_OVERTAKES_FUSED_DEPTH = {"flash": 6000, "cudnn": 12000}  # those heads, with slots


def _ranking(call: MoDACall) -> tuple[str, ...]:
    """Fastest first."""
    q = call.q
    if not q.is_cuda:
        return ()
    sequences = 1 if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1
    overtakes = _OVERTAKES
    if q.shape[3] <= 64 and vendor.is_hopper(q.device):
        has_slots = call.depth_k is not None
        overtakes = _OVERTAKES_FUSED_DEPTH if has_slots else _OVERTAKES_NARROW_HEADS_ON_HOPPER
    ahead: list[str] = []
    behind: list[str] = []
    for name, length in overtakes.items():
        long = q.shape[1] >= length * sequences and call.k.shape[1] >= length * sequences
        # A window is as much work per query as a causal sequence of twice its length.
        wide = call.window is None or 2 * call.window >= length
        (ahead if long and wide else behind).append(name)
    return (*ahead, "triton", *behind)


REGISTRY = Registry({backend.name: backend for backend in (FLASH, CUDNN, TRITON, TORCH)}, _ranking)


def _run(call: MoDACall, backend: str) -> Any:
    out, lse = REGISTRY.select(call, backend).run(call)
    return (out, lse) if call.return_lse else out


def moda_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None = None,
    depth_v: Tensor | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    current_depth: int | None = None,
    window: int | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    depth_chunk: int = 1,
    depth_bias: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attends, under one softmax, to the sequence's keys and to each token's own depth slots.

    Args:
        q: [B, Tq, Hq, D]. Query head h reads KV head h // (Hq / Hkv).
        k: [B, Tk, Hkv, D].
        v: [B, Tk, Hkv, Dv].
        depth_k: [B, Tq, L, Hkv, D], each token's keys from earlier layers.
        depth_v: [B, Tq, L, Hkv, Dv].
        causal: hide later keys. The last query lines up with the last key.
        scale: multiplies the logits; 1 / sqrt(D) by default.
        current_depth: how many slots are live; all by default. The rest are never read.
        window: see only keys fewer than this many positions away. Depth is not affected.
        kv_start: [B] integers, each sample's first visible key.
        kv_end: [B] integers, the end of each sample's keys, where its last query stands.
        depth_chunk: also see the slots of earlier tokens in the same block of this many.
        depth_bias: [Hq], added to every depth logit of a head.
        return_lse: also return each softmax's log-sum-exp, which is differentiable.
        backend: "auto", a backend's name, or a list of preferences such as "flash,triton".

    Returns:
        out [B, Tq, Hq, Dv], or (out, lse) with lse [B, Hq, Tq]. A query that sees nothing gets
        zeros and an lse of -inf.
    """
    options = (causal, scale, current_depth, window, kv_start, kv_end, depth_chunk, depth_bias)
    return _run(checks.dense_call(q, k, v, depth_k, depth_v, *options, return_lse), backend)


def moda_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None = None,
    depth_v: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    current_depth: int | None = None,
    window: int | None = None,
    depth_bias: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """`moda_attention` over packed sequences: tensors have one token axis and no batch axis.

    Args:
        cu_seqlens_q: [N + 1] int32 or int64 offsets from 0, on q's device or the CPU. Rows after
            the last offset get zero output and zero gradients.
        cu_seqlens_k: the keys' offsets; `cu_seqlens_q` by default.
        max_seqlen_q: never needed. It is checked against offsets on the CPU.
        max_seqlen_k: likewise.

    Returns:
        out [total_q, Hq, Dv], or (out, lse) with lse [Hq, total_q].
    """
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (*lengths, causal, scale, current_depth, window, depth_bias, return_lse)
    result = _run(checks.packed_call(q, k, v, depth_k, depth_v, *options), backend)
    return tuple(x.squeeze(0) for x in result) if return_lse else result.squeeze(0)


def depth_attention(
    q: Tensor,
    depth_k: Tensor,
    depth_v: Tensor,
    *,
    scale: float | None = None,
    current_depth: int | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """`moda_attention` over each token's depth slots alone, with no sequence keys."""
    return _run(checks.depth_call(q, depth_k, depth_v, scale, current_depth, return_lse), backend)

"""The Mixture-of-Depths Attention functions."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.moda import estimates
from moda_backends.moda.call import MoDACall
from moda_backends.moda.engines import vendor
from moda_backends.moda.engines.cudnn import BACKEND as CUDNN
from moda_backends.moda.engines.flash import BACKEND as FLASH
from moda_backends.moda.engines.ours import BACKEND as TRITON
from moda_backends.moda.engines.torch_flash import BACKEND as TORCH_FLASH
from moda_backends.moda.pytorch.backend import BACKEND as TORCH
from moda_dispatch import checks
from moda_dispatch.dispatch import Registry


@private.constant
def _kernels(capability: int) -> tuple[str, ...]:
    """The engines inside PyTorch follow its own attention's switches and, in a tie, its order."""
    flash = ("torch_flash",) if torch.backends.cuda.flash_sdp_enabled() else ()
    cudnn = ("cudnn",) if torch.backends.cuda.cudnn_sdp_enabled() else ()
    return ("triton", "flash", *(cudnn + flash if 90 <= capability < 110 else flash + cudnn))


def _estimates(call: MoDACall) -> dict[str, float]:
    if not call.q.is_cuda:
        return {}
    return estimates.microseconds(call, _kernels(vendor.capability(call.q.device)))


REGISTRY = Registry({x.name: x for x in (FLASH, CUDNN, TORCH_FLASH, TRITON, TORCH)}, _estimates)


def settings(request: str) -> tuple[object, ...]:
    """What the choice among our backends depends on besides the call, and programs switch."""
    sdpa = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.cudnn_sdp_enabled()
    return *REGISTRY.requested(request), *sdpa, torch.are_deterministic_algorithms_enabled()


def _run(call: MoDACall, backend: str) -> Any:
    out, lse = REGISTRY.select(call, backend).run(checks.seeded(call))
    return (out, lse) if call.return_lse else out


def _run_packed(call: MoDACall, backend: str) -> Any:
    result = _run(call, backend)
    return tuple(x.squeeze(0) for x in result) if call.return_lse else result.squeeze(0)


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
    key_mask: Tensor | None = None,
    first_key: Tensor | None = None,
    depth_chunk: int = 1,
    depth_bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    depth_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    block_table: Tensor | None = None,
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
        key_mask: [B, Tk] booleans, False for a hidden key.
        first_key: [B, Tq] integers, each query's first visible key.
        depth_chunk: also see the slots of earlier tokens in the same block of this many.
        depth_bias: [Hq], added to every depth logit of a head.
        softcap: turns each scaled logit z into softcap * tanh(z / softcap), before `depth_bias`.
        sinks: [Hq], one more logit in each head's softmax, whose value is zero.
        depth_gate: [Hq]. out is then sequence + gate * (MoDA - sequence), where `sequence` is the
            same call with no slots. It rules out `return_lse`.
        dropout_p: the chance of dropping each weight, of keys and of slots. The lse ignores it.
        block_table: [B, pages] integers. k and v are then [all_pages, page_size, Hkv, D], and
            key j < kv_end[b] is k[block_table[b, j // page_size], j % page_size]. No backward.
        return_lse: also return each softmax's log-sum-exp, which is differentiable.
        backend: "auto", a backend's name, or a list of preferences such as "flash,triton".

    Returns:
        out [B, Tq, Hq, Dv], or (out, lse) with lse [B, Hq, Tq]. A query that sees nothing gets
        zeros and an lse of -inf.
    """
    call = checks.dense_call(
        q, k, v, depth_k, depth_v, kv_start=kv_start, kv_end=kv_end, depth_chunk=depth_chunk,
        key_mask=key_mask, first_key=first_key, causal=causal, scale=scale,
        current_depth=current_depth, window=window, depth_bias=depth_bias, softcap=softcap,
        sinks=sinks, depth_gate=depth_gate, dropout_p=dropout_p, block_table=block_table,
        return_lse=return_lse,
    )  # fmt: skip
    return _run(call, backend)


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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    depth_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    block_table: Tensor | None = None,
    kv_end: Tensor | None = None,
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
        block_table: [N, pages] integers, as in `moda_attention`. It replaces `cu_seqlens_k`.
        kv_end: with a `block_table`, [N] integers: each sequence's number of keys.

    Returns:
        out [total_q, Hq, Dv], or (out, lse) with lse [Hq, total_q].
    """
    call = checks.packed_call(
        q, k, v, depth_k, depth_v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, causal=causal, scale=scale,
        current_depth=current_depth, window=window, depth_bias=depth_bias, softcap=softcap,
        sinks=sinks, depth_gate=depth_gate, dropout_p=dropout_p, block_table=block_table,
        kv_end=kv_end, return_lse=return_lse,
    )  # fmt: skip
    return _run_packed(call, backend)


def depth_attention(
    q: Tensor,
    depth_k: Tensor,
    depth_v: Tensor,
    *,
    scale: float | None = None,
    current_depth: int | None = None,
    depth_bias: Tensor | None = None,
    softcap: float | None = None,
    depth_gate: Tensor | None = None,
    partial: tuple[Tensor, Tensor] | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """`moda_attention` over each token's depth slots alone, dense or packed.

    Args:
        partial: the (out, lse) of any kernel's attention over the sequence, which the softmax goes
            on from. It is differentiable. Where its lse is infinite, its out is ignored.
    """
    call = checks.depth_call(
        q, depth_k, depth_v, scale=scale, current_depth=current_depth, depth_bias=depth_bias,
        softcap=softcap, depth_gate=depth_gate, partial=partial, return_lse=return_lse,
    )  # fmt: skip
    return _run_packed(call, backend) if q.ndim == 3 else _run(call, backend)

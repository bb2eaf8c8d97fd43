"""The entry points of flash-linear-attention's simple GLA kernels, with a gate for each head."""

import torch
from torch import Tensor

from moda_backends.core import autocast
from moda_backends.gla.call import GLACall
from moda_dispatch import arguments
from moda_dispatch.compat.gla import Result, chunk_gla
from moda_dispatch.compat.options import require_false, require_none
from moda_dispatch.gla import checked_call, gla_attention


def _gates(v: Tensor, g: Tensor | None, g_gamma: Tensor | None) -> Tensor | None:
    """[B, T, H], from either each step's log decay or each head's constant one."""
    if g_gamma is None:
        if g is not None:
            arguments.tensor("g", g, ("B", "T", "H"))
        return g
    if g is not None:
        raise ValueError("give g or g_gamma, not both")
    arguments.tensor("v", v, ("B", "T", "H", "V"))
    arguments.per_head("g_gamma", g_gamma, "H", v)
    return g_gamma.expand(v.shape[:3])


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> Result:
    """Returns (out, the final state or None). `chunk_size` does not affect the maths."""
    states = (initial_state, output_final_state, state_v_first)
    return chunk_gla(q, k, v, _gates(v, g, g_gamma), scale, *states, cu_seqlens)


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """`chunk_simple_gla`."""
    states = (initial_state, output_final_state)
    return chunk_simple_gla(q, k, v, g, g_gamma, scale, *states, cu_seqlens=cu_seqlens)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """`chunk_simple_gla`. `transpose_state_layout` is fla's older name for `state_v_first`."""
    require_none(out=out)
    require_false(reverse=reverse)
    states = (initial_state, output_final_state, state_v_first or transpose_state_layout)
    return chunk_simple_gla(q, k, v, g, g_gamma, scale, *states, cu_seqlens)


def _attentions(call: GLACall) -> Tensor:
    """[B, H, T, T], from sums of the gates between each pair, which are exact at any size."""
    token = torch.arange(call.q.shape[1], device=call.q.device)
    seen, used = token[:, None] >= token, token >= 0
    if call.cu_seqlens is not None:
        sequence = torch.searchsorted(call.cu_seqlens.long(), token, right=True)
        seen, used = seen & (sequence[:, None] == sequence), token < call.cu_seqlens[-1]

    def by_head(x: Tensor) -> Tensor:
        return x.to(call.state_dtype).transpose(1, 2).where(used[:, None], 0)

    weights = by_head(call.q) @ by_head(call.k).mT * call.scale
    weights = weights.repeat_interleave(call.group or 1, 1)
    if call.g is not None:
        steps = by_head(call.g[..., None]).where(seen & (token[:, None] > token), 0)
        weights = weights * steps.cumsum(-2).exp()
    return weights.where(seen, 0).to(call.q.dtype)


def parallel_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    head_first: bool | Tensor | None = False,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """Returns (out, attention weights or None)."""
    if not isinstance(head_first, Tensor):  # fla now passes cu_seqlens_cpu in this place.
        require_false(head_first=head_first)
    out = gla_attention(q, k, v, _gates(v, g, None), scale=scale, cu_seqlens=cu_seqlens)
    if not output_attentions:
        return out, None
    call = checked_call(q, k, v, g, scale, None, False, cu_seqlens)
    with autocast.off(q.device):
        return out, _attentions(call)

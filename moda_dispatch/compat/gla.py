"""The entry points of flash-linear-attention's GLA kernels."""

import torch
from torch import Tensor

from moda_backends import autocast
from moda_backends.protocol import GLACall
from moda_dispatch import arguments
from moda_dispatch.gla import checked_call, gla_attention


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`gla_attention`. Returns (out, the final state or None). `cu_seqlens_cpu` is never needed."""
    if return_intermediate_states:
        raise ValueError("return_intermediate_states must be False: chunks' states are not kept")
    if state_v_first and initial_state is not None:
        layout = ("N", "H", "V", "K")
        expected = checked_call(q, k, v, g, scale, None, False, cu_seqlens).state_shape
        arguments.tensor("initial_state", initial_state, layout)
        arguments.shape("initial_state", initial_state, layout, (*expected[:2], *expected[:1:-1]))
        initial_state = initial_state.mT
    result = gla_attention(
        *(q, k, v, g),
        scale=scale,
        initial_state=initial_state,
        return_state=bool(output_final_state),
        cu_seqlens=cu_seqlens,
    )
    if not output_final_state:
        return result, None
    out, state = result
    return out, state.mT.contiguous() if state_v_first else state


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
    head_first: bool = False,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`gla_attention` with a gate for each head. Returns (out, attention weights or None)."""
    arguments.flag("head_first", head_first)
    axes = ("B", "H", "T") if head_first else ("B", "T", "H")
    if g is not None:
        arguments.tensor("g", g, axes)
    if head_first:
        for name, x, size in (("q", q, "K"), ("k", k, "K"), ("v", v, "V")):
            arguments.tensor(name, x, (*axes, size))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        g = None if g is None else g.transpose(1, 2)
    out = gla_attention(q, k, v, g, scale=scale, cu_seqlens=cu_seqlens)
    out = out.transpose(1, 2) if head_first else out
    if not output_attentions:
        return out, None
    call = checked_call(q, k, v, g, scale, None, False, cu_seqlens)
    with autocast.off(q.device):
        return out, _attentions(call)

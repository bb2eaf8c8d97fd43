"""The entry points of flash-linear-attention's GLA kernels, with a gate for each key channel.

Each returns (out, the final state or None). `cu_seqlens_cpu` only saves a wait that we never have.
"""

from torch import Tensor

from moda_dispatch import arguments
from moda_dispatch.compat.options import require_false, require_none
from moda_dispatch.gla import checked_call, gla_attention

Result = tuple[Tensor, Tensor | None]


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Result:
    """`gla_attention`."""
    require_false(return_intermediate_states=return_intermediate_states)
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


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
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
    """`chunk_gla`. `transpose_state_layout` is fla's older name for `state_v_first`."""
    require_none(gv=gv, out=out)
    require_false(reverse=reverse)
    v_first = state_v_first or transpose_state_layout
    return chunk_gla(q, k, v, gk, scale, initial_state, output_final_state, v_first, cu_seqlens)

"""Launches the sequence kernels with the depth part inside them."""

from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.moda import eight_bit, hiding, sequence
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream
from moda_backends.moda.tiles import FUSED_BACKWARD, FUSED_FORWARD, FUSED_HEAD_SIZE


def _fits(call: MoDACall) -> bool:
    """A tile must hold whole groups of heads. A few queries do better to split their keys."""
    (batch, tokens, heads, dim), (_, keys, kv_heads, v_dim) = call.q.shape, call.v.shape
    group, rows = heads // kv_heads, FUSED_FORWARD.rows
    # A tile mixes its tokens' slots, so those of padding would have to be finite.
    plain = call.kv_start is None and call.kv_end is None and call.key_mask is None
    plain = plain and call.depth_bias is None and call.softcap is None
    plain = plain and call.depth_gate is None and call.dropout_p is None
    return (
        (plain and call.depth_chunk == 1 and call.current_depth > 0 and batch > 0)
        and (rows % group == 0 and tokens * group >= rows and 0 < keys <= 2 * tokens)
        and (dim <= FUSED_HEAD_SIZE and v_dim <= FUSED_HEAD_SIZE and call.q.itemsize == 2)
        and (describe(call.q.device).capability == 90 and not eight_bit.holds(call))
    )


def suits_forward(call: MoDACall) -> bool:
    return _fits(call) and hiding.costs(call).fuses


def suits_backward(call: MoDACall, grads: DepthGrads) -> bool:
    writes = grads.keys is not None
    return grads.entry is None and _fits(call) and hiding.costs(call, True, writes).fuses


def forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    return sequence.forward(call, FUSED_FORWARD, True)


def backward(
    call: MoDACall, upstream: Upstream, grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    # Without `more_dq`, since a list cannot be in the launch cache's key.
    slots = DepthGrads(grads.keys, grads.values, None)
    return sequence.backward(call, upstream, FUSED_BACKWARD, slots)

"""Launches the sequence kernels with the depth part inside them."""

from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.moda import eight_bit, hiding, sequence
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream
from moda_backends.moda.tiles import FUSED_BACKWARD, FUSED_FORWARD, FUSED_HEAD_SIZE
from moda_backends.triton_common.launch import suits_roles


def _is_plain(call: MoDACall) -> bool:
    # A tile mixes its tokens' slots, so those of padding would have to be finite.
    plain = call.kv_start is None and call.kv_end is None and call.key_mask is None
    plain = plain and call.depth_bias is None and call.softcap is None
    plain = plain and call.depth_gate is None and call.dropout_p is None
    plain = plain and call.depth_chunk == 1 and call.current_depth > 0 and not eight_bit.holds(call)
    # A few queries do better to split their keys.
    return plain and call.q.shape[0] > 0 and 0 < call.k.shape[1] <= 2 * call.q.shape[1]


def _fits_portable(call: MoDACall) -> bool:
    """A tile must hold whole groups of heads."""
    (_, tokens, _, dim), group, rows = call.q.shape, call.group, FUSED_FORWARD.rows
    return (
        (rows % group == 0 and tokens * group >= rows and call.q.itemsize == 2)
        and max(dim, call.v.shape[3]) <= FUSED_HEAD_SIZE
        and describe(call.q.device).capability == 90
    )


def suits_forward(call: MoDACall) -> bool:
    if not _is_plain(call):
        return False
    if sequence.suits_hopper(call):
        assert call.depth_k is not None and call.depth_v is not None
        return suits_roles(call.depth_k, call.depth_v) and hiding.costs(call).rides
    return _fits_portable(call) and hiding.costs(call).fuses


def suits_backward(call: MoDACall, grads: DepthGrads) -> bool:
    fits = grads.entry is None and _is_plain(call) and _fits_portable(call)
    fits = fits and not sequence.suits_one_pass(call)
    return fits and hiding.costs(call, True, grads.keys is not None).fuses


def forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    if sequence.suits_hopper(call):
        return sequence.forward_on_hopper(call)
    return sequence.forward(call, FUSED_FORWARD, True)


def backward(
    call: MoDACall, upstream: Upstream, grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    # Without `more_dq`, since a list cannot be in the launch cache's key.
    slots = DepthGrads(grads.keys, grads.values, None)
    return sequence.backward(call, upstream, FUSED_BACKWARD, slots)

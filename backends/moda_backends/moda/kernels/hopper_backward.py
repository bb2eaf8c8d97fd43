"""The softmax and masks of the sequence part's one-pass backward."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moda_backends.moda.kernels import masks, plan
from moda_backends.triton_common import one_pass, roles, sums
from moda_backends.triton_common.one_pass import Step, Walk


@gluon.jit
def _walk(records: gl.tensor, tile: gl.tensor) -> Walk:
    meets = plan.read(records, tile)
    clear_start, clear_stop = meets.clear_start, meets.clear_stop
    return Walk(meets.end, meets.start, meets.stop, clear_start, clear_stop, meets.block, ())


@gluon.jit
def _weigh(
    logits: gl.tensor, step: Step, scale: gl.tensor, key_mask: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    if not step.is_clear:
        # They are read again, which spares the other steps their registers.
        place, meets = sums.place_of(step.records, step.tile), plan.read(step.records, step.tile)
        key = place.first + place.shift + step.row
        is_key = key < meets.end
        if key_mask is not None:
            is_key = masks.shown(key_mask, place.batch, key, is_key, meets.k_total)
        low = key - meets.upper - step.token
        high = gl.where(is_key, key - meets.lower - step.token + 1, low)
        logits = roles.where_set(roles.bits_between(low, high), logits, float("-inf"))
        if step.terms.shape[0] > 4:  # Two stages of three.
            firsts = one_pass.term(step, 2).to(gl.int32, bitcast=True)
            logits = masks.where(key[:, None] >= firsts, logits)
    weights = gl.exp2(logits * scale - one_pass.term(step, 0))
    return weights, weights


backward = one_pass.kernel_for(_walk, _weigh)

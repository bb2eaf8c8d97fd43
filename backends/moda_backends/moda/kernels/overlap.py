"""Lets the depth kernels work through a queue on a few SMs, beside another kernel."""

import triton
import triton.language as tl

from moda_backends.moda.kernels.gate import applied
from moda_backends.triton_common import softmax
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import View, load_tile, lse_index, row_pointers, store_tile

# A queue starts as zeros: the next job, the SMs that have arrived, and each one's standing.
_ARRIVED, _STANDINGS, _MOST_SMS = tl.constexpr(32), tl.constexpr(64), tl.constexpr(256)
QUEUE_SIZE = _STANDINGS.value + _MOST_SMS.value
_NEW, _DECIDING, _TAKEN, _LEFT = (tl.constexpr(x) for x in range(4))


@triton.jit
def next_job(queue: tl.tensor) -> tl.tensor:
    return tl.atomic_add(queue, 1, sem="relaxed")


@triton.jit
def may_work(queue: tl.tensor, sms: tl.tensor, ON_A_GPU: tl.constexpr) -> tl.tensor:
    """Whether this program is on one of the first `sms` to arrive, or on any if that is 0.

    The others leave at once: a flash kernel's programs each need a whole SM.
    """
    if ON_A_GPU:
        sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    else:
        sm = tl.program_id(0)
    cell = queue + _STANDINGS + sm % _MOST_SMS
    standing = sm * 0 + _TAKEN
    if sms > 0:
        standing = tl.atomic_cas(cell, _NEW, _DECIDING, sem="relaxed")
        if standing == _NEW:
            standing = tl.where(next_job(queue + _ARRIVED) < sms, _TAKEN, _LEFT)
            tl.atomic_xchg(cell, standing, sem="relaxed")
        while standing == _DECIDING:  # by a program that is already running
            standing = tl.atomic_add(cell, 0, sem="relaxed")
    return standing == _TAKEN


@triton.jit(do_not_specialize=["count", "tokens", "heads"])
def merge(
    out: View,
    lse: tl.tensor,
    sequence_lse: tl.tensor,
    depth_out: View,
    depth_lse: tl.tensor,
    gate: tl.tensor,
    shift: View,
    count: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`out` holds the sequence part's result, and is updated in place."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    batch, token, head, live = (
        row // heads // tokens,
        row // heads % tokens,
        row % heads,
        row < count,
    )
    index = lse_index(batch, token, head, tokens, heads)
    first = tl.load(sequence_lse + index, mask=live, other=0.0) * LOG2_E
    second = tl.load(depth_lse + index, mask=live, other=0.0) * LOG2_E
    row_max = tl.maximum(tl.maximum(first, second), softmax.LOWEST_MAX)
    first, second = tl.exp2(first - row_max), tl.exp2(second - row_max)
    rows = row_pointers(out, batch, token, head)
    before = load_tile(out, rows, live, V_DIM)
    acc = before * first[:, None]
    acc += (
        load_tile(depth_out, row_pointers(depth_out, batch, token, head), live, V_DIM)
        * second[:, None]
    )
    result, row_lse = softmax.finish(row_max, first + second, acc)
    if gate is not None:
        result, shifts = applied(result, before, gate, head, live)
        if shift is not None:
            store_tile(shift, row_pointers(shift, batch, token, head), live, shifts, V_DIM)
    store_tile(out, rows, live, result, V_DIM)
    tl.store(lse + index, row_lse, mask=live)

"""Works out what each tile of the Hopper kernels meets, once for all heads.

So those kernels know nothing of packed sequences, key ranges or windows, and test pairs only in the
steps that are not *clear*: wholly visible.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moda_backends.moda.kernels import masks
from moda_backends.triton_common import softmax, sums
from moda_backends.triton_common.bounds import Limits, Span, key_range, locate, query_range
from moda_backends.triton_common.sums import Place
from moda_backends.triton_common.views import View, load_tile, lse_index, offset, row_pointers

_SIZES = ["sequences", "q_total", "k_total", "behind", "ahead"]
_SCAN = tl.constexpr(1024)


class Meets(NamedTuple):
    """A tile's tokens, up to `end`, meet the other side's [start, stop).

    Query i sees key j if lower <= j - i <= upper, and the masks agree.
    """

    end: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    clear_start: tl.tensor
    clear_stop: tl.tensor
    block: tl.tensor  # for keys, the number of the query tile at `start`
    lower: tl.tensor
    upper: tl.tensor
    has_holes: tl.tensor  # whether `key_mask` hides any of those keys
    k_total: tl.tensor


@triton.jit
def read(plan: tl.tensor, tile: tl.tensor) -> Meets:
    return Meets(*sums.read(plan, tile, 0, 10))


@triton.jit
def _shown(
    key_mask: tl.tensor, batch: tl.tensor, start: tl.tensor, stop: tl.tensor, k_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Trims hidden keys off both ends of a range, and says whether any are left inside."""
    first, end, count = tl.maximum(start, stop), start, 0 * start
    for block in range(start, stop, _SCAN):
        key = block + tl.arange(0, _SCAN)
        shown = masks.shown(key_mask, batch, key, key < stop, k_total)
        first = tl.minimum(first, tl.min(tl.where(shown, key, stop)))
        end = tl.maximum(end, tl.max(tl.where(shown, key + 1, start)))
        count += tl.sum(shown.to(tl.int32))
    return first, end, (count < end - first).to(tl.int32)


@triton.jit(do_not_specialize=_SIZES)
def of_queries(
    plan: tl.tensor, limits: Limits, sequences: tl.tensor, q_total: tl.tensor, k_total: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor, key_mask: tl.tensor, first_key: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    span, first, own_end = locate(
        tile, limits, sequences, q_total, k_total, behind, ahead, TOKENS, False
    )
    start, stop = key_range(span, first, TOKENS)
    end = tl.maximum(tl.minimum(first + TOKENS, span.q_end), first)
    stop = tl.where(first < end, stop, start)
    clear_start, clear_stop = end - 1 + span.lower, first + span.upper + 1
    if first_key is not None:
        token = first + tl.arange(0, 256)
        firsts = masks.first_keys(first_key, span.batch, token, token < end, q_total, k_total)
        start = tl.maximum(start, tl.min(firsts))
        clear_start = tl.maximum(clear_start, tl.max(tl.where(token < end, firsts, 0)))
    has_holes = 0 * tile
    if key_mask is not None:
        start, stop, has_holes = _shown(key_mask, span.batch, start, stop, k_total)
        clear_stop = tl.where(has_holes > 0, 0, clear_stop)
    start, stop = tl.where(start < stop, start, 0), tl.where(start < stop, stop, 0)
    walk = tl.minimum(end, q_total), start, stop, clear_start, tl.minimum(clear_stop, stop)
    meets = Meets(*walk, 0 * tile, span.lower, span.upper, has_holes, k_total)
    sums.write(plan, tile, Place(span.batch, first, own_end, 0 * tile), meets)


@triton.jit
def _first_that_misses(
    first_key: tl.tensor, span: Span, start: tl.tensor, stop: tl.tensor, key: tl.tensor,
    q_total: tl.tensor, k_total: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The first query in [start, stop) whose first key comes after this one."""
    found = stop
    for block in range(start, stop, _SCAN):
        token = block + tl.arange(0, _SCAN)
        firsts = masks.first_keys(first_key, span.batch, token, token < stop, q_total, k_total)
        found = tl.minimum(found, tl.min(tl.where(firsts > key, token, stop)))
    return found


@triton.jit
def _of_keys(
    plan: tl.tensor, tile: tl.tensor, limits: Limits, sequences: tl.tensor, q_total: tl.tensor,
    k_total: tl.tensor, behind: tl.tensor, ahead: tl.tensor, key_mask: tl.tensor,
    first_key: tl.tensor, KEYS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    span, first, own_end = locate(
        tile, limits, sequences, q_total, k_total, behind, ahead, KEYS, True
    )
    # The keys before `begin` may hold NaN, so the tile is loaded from there.
    begin, end = tl.maximum(first, span.k_begin), tl.minimum(first + KEYS, span.k_end)
    start, stop = query_range(span, first, KEYS)
    clear_start, clear_stop = end - 1 - span.upper, begin - span.lower + 1
    if first_key is not None:
        stop = masks.end_of_queries(first_key, span.batch, start, stop, end, q_total, k_total)
        misses = _first_that_misses(first_key, span, start, stop, begin, q_total, k_total)
        clear_stop = tl.minimum(clear_stop, misses)
    shown = end - begin
    if key_mask is not None:
        key = begin + tl.arange(0, KEYS)
        shown = tl.sum(masks.shown(key_mask, span.batch, key, key < end, k_total).to(tl.int32))
    stop = tl.where((shown > 0) & (start < stop), stop, span.q_begin)
    skipped = tl.where(start < stop, (start - span.q_begin) // STEP, 0)
    if limits.cu_seqlens_q is None:
        block = span.batch * tl.cdiv(q_total, STEP) + skipped
    else:
        block = span.q_begin // STEP + span.number + skipped
    # A step reads its whole tile of queries, whose terms are all set.
    start = span.q_begin + skipped * STEP
    stop = tl.minimum(start + tl.cdiv(stop - start, STEP) * STEP, span.q_end)
    walk = end, start, stop, clear_start, tl.where(shown == KEYS, clear_stop, 0), block
    meets = Meets(*walk, span.lower, span.upper, (shown < end - begin).to(tl.int32), k_total)
    place = Place(span.batch, first, own_end, tl.where(begin < end, begin - first, 0))
    sums.write(plan, tile, place, meets)


@triton.jit
def _write_terms(
    cells: tl.tensor, out: View, lse: tl.tensor, dout: View, dlse: tl.tensor, first_key: tl.tensor,
    span: Span, first: tl.tensor, head: tl.tensor, heads: tl.tensor, q_total: tl.tensor,
    k_total: tl.tensor, STEP: tl.constexpr, V_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """For one head's tile of queries: the base-2 lse, -delta, and the bits of any first key."""
    token = first + tl.arange(0, STEP)
    live = token < span.q_end
    results = load_tile(out, row_pointers(out, span.batch, token, head), live, V_DIM)
    dresults = load_tile(dout, row_pointers(dout, span.batch, token, head), live, V_DIM)
    index = lse_index(span.batch, token, head, q_total, heads)
    row_lse, delta = softmax.row_terms(results, dresults, lse, dlse, index, live)
    tl.store(cells, row_lse)
    tl.store(cells + STEP, -delta)
    if first_key is not None:
        firsts = masks.first_keys(first_key, span.batch, token, live, q_total, k_total)
        tl.store(cells + 2 * STEP, firsts.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=[*_SIZES, "q_tiles", "k_tiles", "heads", "key_programs"])
def for_backward(
    query_plan: tl.tensor, key_plan: tl.tensor, total: tl.tensor, terms: tl.tensor, out: View,
    lse: tl.tensor, dout: View, dlse: tl.tensor, q_tiles: tl.tensor, k_tiles: tl.tensor,
    heads: tl.tensor, key_programs: tl.tensor, limits: Limits, sequences: tl.tensor,
    q_total: tl.tensor, k_total: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    key_mask: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr, STEP: tl.constexpr,
    WIDTH: tl.constexpr, V_DIM: tl.constexpr, SUMS_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes both plans and the terms, and zeroes the sums. The keys' programs come first."""
    number = tl.program_id(0)
    if number < key_programs:
        if SUMS_KEYS:
            sums.clear(total + offset(heads * q_tiles, STEP * WIDTH), number, 2 * KEYS * WIDTH)
        if number < k_tiles:
            geometry = sequences, q_total, k_total, behind, ahead
            _of_keys(key_plan, number, limits, *geometry, key_mask, first_key, KEYS, STEP)
    else:
        tile, head = (number - key_programs) // heads, (number - key_programs) % heads
        span, first, own_end = locate(tile, limits, sequences, q_total, k_total, 0, 0, STEP, False)
        if head == 0:
            sums.write(query_plan, tile, Place(span.batch, first, own_end, 0 * tile), ())
        if first < own_end:
            sums.clear(total, head * q_tiles + tile, STEP * WIDTH)
            cells = terms + offset(head * q_tiles + tile, (2 if first_key is None else 3) * STEP)
            _write_terms(
                cells + tl.arange(0, STEP), out, lse, dout, dlse, first_key, span, first, head,
                heads, q_total, k_total, STEP, V_DIM,
            )  # fmt: skip

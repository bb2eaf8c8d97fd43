"""HSTU's plan, mask and SiLU for the one-pass backward."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moda_backends.hstu.kernels import mask, program
from moda_backends.triton_common import one_pass, roles, sums
from moda_backends.triton_common.bounds import Limits, locate
from moda_backends.triton_common.one_pass import Step, Walk
from moda_backends.triton_common.sums import Place

_SCAN = tl.constexpr(256)  # tiles of queries at a time


@triton.jit
def _clear_run(
    rule: mask.Rule, first: tl.tensor, last: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first run of query tiles that see all of these keys."""
    start, stop = 2**30, 2**30
    for block in range(0, rule.length, _SCAN * STEP):
        token = block + tl.arange(0, _SCAN) * STEP
        low, high = mask.keys_seen_by_all(rule, token, token + STEP - 1)
        is_clear = (low <= first) & (last < high) & (token < rule.length)
        start = tl.minimum(start, tl.min(tl.where(is_clear, token, 2**30)))
        stop = tl.minimum(stop, tl.min(tl.where(~is_clear & (token > start), token, 2**30)))
    return start, stop


@triton.jit(do_not_specialize=program.SIZES[1:])
def of_keys(
    records: tl.tensor, plan: tl.tensor, num_targets: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, context: tl.tensor, window: tl.tensor, full_rows: tl.tensor,
    causal: tl.tensor, KEYS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A record has a `Walk` after its `Place`, then the sequence's first row and `Rule`."""
    tile = program.tile(plan, None, num_targets, None, sequences, total, 1, KEYS, True)
    rule = mask.rule_for(tile.length, tile.targets, context, window, full_rows, causal)
    zero, last = tile.k_zero, tl.minimum(tile.first + KEYS, tile.length) - 1
    walk = mask.walk_over_query_tiles(rule, tile.first, last, STEP)
    start = zero + mask.token_at(walk, 0, STEP)
    stop = tl.minimum(mask.token_at(walk, walk.steps - 1, STEP) + STEP, tile.length)
    stop = tl.where((tile.first <= last) & (walk.steps > 0), zero + stop, start)
    clear_start, clear_stop = _clear_run(rule, tile.first, last, STEP)
    block = zero // STEP + tile.sequence + (start - zero) // STEP
    second = zero + walk.start + walk.second * STEP
    third = zero + walk.start + walk.third * STEP + walk.second_gap
    gaps = second, second + walk.second_gap, third, third + walk.third_gap
    place = Place(0 * zero, zero + tile.first, zero + tile.owned_end, 0 * zero)
    rest = zero + last + 1, start, stop, zero + clear_start, zero + clear_stop, block
    for_mask = zero, rule.length, rule.context, rule.end, window, rule.unlimited_from, causal
    sums.write(records, tl.program_id(0), place, rest + gaps + for_mask)


@triton.jit(do_not_specialize=["sequences", "total", "tiles", "heads"])
def prepare(
    places: tl.tensor, dq_sums: tl.tensor, offsets: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, tiles: tl.tensor, heads: tl.tensor, STEP: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Zeroes the sum of dq for one head's tile of queries."""
    tile, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    limits = Limits(offsets, offsets, None, None)
    _, first, own_end = locate(tile, limits, sequences, total, total, 0, 0, STEP, False)
    if head == 0:
        sums.write(places, tile, Place(0 * tile, first, own_end, 0 * tile), ())
    if first < own_end:
        sums.clear(dq_sums, head * tiles + tile, STEP * WIDTH)


@gluon.jit
def _walk(records: gl.tensor, tile: gl.tensor) -> Walk:
    end, start, stop, clear_start, clear_stop, block = sums.read(records, tile, 0, 6)
    return Walk(end, start, stop, clear_start, clear_stop, block, sums.read(records, tile, 6, 4))


@gluon.jit
def _weigh(
    logits: gl.tensor, step: Step, half_scale: gl.tensor, before: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """`before` is float16's share of the factor. bfloat16 has none, and takes the tanh."""
    half = logits * half_scale
    if not step.is_clear:
        fields = sums.read(step.records, step.tile, 10, 7)
        zero, length, context, end, window, unlimited_from, causal = fields
        rule = mask.Rule(length, context, end, window, unlimited_from, causal != 0)
        token = step.token - zero
        key = sums.place_of(step.records, step.tile).first - zero + step.row
        starts, stops = mask.queries_that_see(rule, key, key)
        bits = roles.bits_between(starts[0] - token, stops[0] - token)
        for run in gl.static_range(1, 3):
            bits |= roles.bits_between(starts[run] - token, stops[run] - token)
        half = roles.where_set(bits, half, program.HIDDEN)
    weights, slopes = program.silu(half, before is None)
    if before is not None:
        weights, slopes = weights * before, slopes * before
    return weights, slopes


backward = one_pass.kernel_for(_walk, _weigh)

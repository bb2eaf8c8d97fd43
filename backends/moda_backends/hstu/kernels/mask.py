"""HSTU's mask. Every query sees itself and one run of keys, which `seen_keys` gives.

Tokens are counted from the start of their sequence: context, then history, then targets.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Rule(NamedTuple):
    """One sequence's mask. History is [context, end)."""

    length: Any
    context: Any
    end: Any
    window: Any
    unlimited_from: Any  # the first position that ignores the window
    causal: Any


@triton.jit
def rule_for(
    length: tl.tensor,
    targets: tl.tensor,
    context: tl.tensor,
    window: tl.tensor,
    full_rows: tl.tensor,
    causal: tl.tensor,
) -> Rule:
    # Context that runs into the targets leaves only the diagonal, as if all were targets.
    fits = context <= length - targets
    end = tl.where(fits, length - targets, 0)
    unlimited_from = tl.where(full_rows > 0, end - full_rows, end + 1)
    return Rule(length, tl.where(fits, context, 0), end, window, unlimited_from, causal != 0)


@triton.jit
def _position(rule: Rule, token: tl.tensor) -> tl.tensor:
    """All of the context shares one position, and so do all targets."""
    return tl.minimum(tl.maximum(token, rule.context - 1), rule.end)


@triton.jit
def _reach(rule: Rule, token: tl.tensor) -> tl.tensor:
    return tl.where(_position(rule, token) >= rule.unlimited_from, rule.length, rule.window)


@triton.jit
def _first_token(rule: Rule, position: tl.tensor) -> tl.tensor:
    """The first token whose position is at least this one."""
    return tl.where(position >= rule.context, position, 0)


@triton.jit
def _end_token(rule: Rule, position: tl.tensor) -> tl.tensor:
    """The end of the tokens whose position is at most this one."""
    return tl.where(position < rule.end, position + 1, rule.length)


@triton.jit
def seen_keys(rule: Rule, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    position, reach = _position(rule, query), _reach(rule, query)
    high = tl.where(rule.causal, query + 1, _end_token(rule, position + reach))
    high = tl.where(query < rule.context, tl.maximum(high, rule.end), high)
    return _first_token(rule, position - reach), tl.where(query < rule.end, high, rule.end)


@triton.jit
def keys_seen_by_all(rule: Rule, first: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Keys that need no mask for these queries. Past the context, the extremes are at the ends."""
    low = _first_token(rule, _position(rule, last) - _reach(rule, first))
    high = tl.minimum(seen_keys(rule, first)[1], seen_keys(rule, last)[1])
    return low, tl.where(first < rule.context, 0, high)


@triton.jit
def visible(rule: Rule, query: tl.tensor, first_key: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Whether each query sees key `first_key + steps`, a sum that would take up registers."""
    low, high = seen_keys(rule, query)
    return ((steps >= low - first_key) & (steps < high - first_key)) | (steps == query - first_key)


class Walk(NamedTuple):
    """Steps over up to three runs of tokens, as one loop that the compiler can pipeline."""

    steps: Any
    start: Any
    second: Any  # the step that begins the second run, and the tokens skipped before it
    second_gap: Any
    third: Any
    third_gap: Any


@triton.jit
def _run(
    reached: tl.tensor, start: tl.tensor, stop: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gap and the steps that cover what is left of [start, stop) beyond `reached`."""
    gap = tl.maximum(start - reached, 0)
    steps = tl.cdiv(tl.maximum(stop - reached - gap, 0), STEP)
    return tl.where(steps > 0, gap, 0), steps


@triton.jit
def _walk(origin: tl.tensor, starts: tl.tuple, stops: tl.tuple, STEP: tl.constexpr) -> Walk:
    """The runs may be empty or overlap. Their starts must not fall."""
    gap, second = _run(origin, starts[0], stops[0], STEP)
    start = origin + gap
    second_gap, steps = _run(start + second * STEP, starts[1], stops[1], STEP)
    third = second + steps
    third_gap, steps = _run(start + third * STEP + second_gap, starts[2], stops[2], STEP)
    return Walk(third + steps, start, second, second_gap, third, third_gap)


@triton.jit
def token_at(walk: Walk, step: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    skipped = tl.where(step >= walk.second, walk.second_gap, 0)
    return walk.start + step * STEP + skipped + tl.where(step >= walk.third, walk.third_gap, 0)


@triton.jit
def walk_over_keys(rule: Rule, query: tl.tensor, live: tl.tensor, KEYS: tl.constexpr) -> Walk:
    """The keys that a tile of queries can see: their runs, which touch, and then their own."""
    low, high = seen_keys(rule, query)
    low, own_low = (
        tl.min(tl.where(live, low, rule.length)),
        tl.min(tl.where(live, query, rule.length)),
    )
    high, own_high = tl.max(tl.where(live, high, 0)), tl.max(tl.where(live, query + 1, 0))
    return _walk(0, (0, low, own_low), (0, high, own_high), KEYS)


@triton.jit
def queries_that_see(
    rule: Rule, first_key: tl.tensor, last_key: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    """`seen_keys`, inverted: the starts and stops of three runs that see any of these keys.

    They are the context, a band around the keys, and the queries that ignore the window. Of the
    targets, only its own query sees a target.
    """
    behind = tl.minimum(_position(rule, first_key) - rule.window, rule.unlimited_from)
    band_start = tl.where(rule.causal, first_key, _first_token(rule, behind))
    band_stop = _end_token(rule, _position(rule, last_key) + rule.window)
    unlimited_stop = tl.where(rule.unlimited_from <= rule.end, rule.length, 0)
    is_target = first_key >= rule.end
    last_start = tl.where(is_target, first_key, tl.maximum(rule.unlimited_from, band_start))
    return (0 * first_key, band_start, last_start), (
        tl.where(is_target, 0, rule.context),
        tl.where(is_target, rule.end, band_stop),
        tl.where(is_target, last_key + 1, unlimited_stop),
    )


@triton.jit
def walk_over_queries(
    rule: Rule, first_key: tl.tensor, last_key: tl.tensor, origin: tl.tensor, ROWS: tl.constexpr
) -> Walk:
    """The queries from `origin` on that can see a tile of keys."""
    starts, stops = queries_that_see(rule, first_key, last_key)
    return _walk(origin, starts, stops, ROWS)


@triton.jit
def walk_over_query_tiles(
    rule: Rule, first_key: tl.tensor, last_key: tl.tensor, ROWS: tl.constexpr
) -> Walk:
    """The same, in steps that start at multiples of ROWS."""
    starts, stops = queries_that_see(rule, first_key, last_key)
    return _walk(0, (0, starts[1] // ROWS * ROWS, starts[2] // ROWS * ROWS), stops, ROWS)

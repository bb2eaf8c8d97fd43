"""HSTU attention. The backward is two kernels and no atomics, so it is deterministic.

Rows past a sequence's end load as zeros, which add nothing to any result.
"""

import triton
import triton.language as tl

from moda_backends.hstu.kernels import mask, program
from moda_backends.hstu.kernels.program import HIDDEN
from moda_backends.triton_common.views import (
    View,
    load_tile,
    offset,
    padded,
    row_pointers,
    store_tile,
)


@triton.jit(do_not_specialize=program.SIZES)
def by_queries(
    result: View,
    q: View,
    k: View,
    v: View,
    dout: View,
    plan: tl.tensor,
    offsets: tl.tensor,
    num_targets: tl.tensor,
    delta: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    context: tl.tensor,
    window: tl.tensor,
    full_rows: tl.tensor,
    causal: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BY_TANH: tl.constexpr,
) -> None:
    """Writes the output or, given `dout`, dq."""
    tile = program.tile(plan, offsets, num_targets, delta, sequences, total, heads, ROWS, False)
    if tile.first >= tile.owned_end:
        return
    rule = mask.rule_for(tile.length, tile.targets, context, window, full_rows, causal)
    query = tile.first + tl.arange(0, ROWS)
    row, live = tile.q_zero + query, (query >= 0) & (query < tile.length)
    queries = load_tile(q, row_pointers(q, 0, row, tile.head), live, DIM)
    if dout is not None:
        dresults = load_tile(dout, row_pointers(dout, 0, row, tile.head), live, V_DIM)

    key_steps = tl.arange(0, KEYS)
    k_rows = row_pointers(k, 0, tile.k_zero + key_steps, tile.head)
    v_rows = row_pointers(v, 0, tile.k_zero + key_steps, tile.head)
    walk = mask.walk_over_keys(rule, query, live, KEYS)
    clear_low, clear_high = mask.keys_seen_by_all(rule, tile.first, tile.first + ROWS - 1)
    before, after = program.factors(factor, queries)
    WIDTH: tl.constexpr = V_DIM if dout is None else DIM
    acc = tl.zeros([ROWS, padded(WIDTH)], tl.float32)
    for step in range(walk.steps):
        key = mask.token_at(walk, step, KEYS)
        is_key = key_steps < tile.length - key
        keys = load_tile(k, k_rows + offset(key, k.token), is_key, DIM)
        values = load_tile(v, v_rows + offset(key, v.token), is_key, V_DIM)
        half = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * (0.5 * scale)
        if (key < clear_low) | (key + KEYS > clear_high):
            seen = mask.visible(rule, query[:, None], key, key_steps[None, :])
            half = tl.where(seen, half, HIDDEN)
        if dout is None:
            weights, summed = program.silu(half, BY_TANH)[0], values
        else:
            dweights = tl.dot(dresults, tl.trans(values), input_precision=PRECISION)
            weights, summed = dweights * program.silu(half, BY_TANH)[1], keys
        acc = tl.dot((weights * before).to(keys.dtype), summed, acc, input_precision=PRECISION)

    acc *= after if dout is None else 0.5 * scale * after
    store_tile(result, row_pointers(result, 0, row, tile.head), query < tile.owned_end, acc, WIDTH)


@triton.jit(do_not_specialize=program.SIZES)
def by_keys(
    dk: View,
    dv: View,
    q: View,
    k: View,
    v: View,
    dout: View,
    plan: tl.tensor,
    offsets: tl.tensor,
    num_targets: tl.tensor,
    delta: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    context: tl.tensor,
    window: tl.tensor,
    full_rows: tl.tensor,
    causal: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BY_TANH: tl.constexpr,
) -> None:
    tile = program.tile(plan, offsets, num_targets, delta, sequences, total, heads, KEYS, True)
    if tile.first >= tile.owned_end:
        return
    rule = mask.rule_for(tile.length, tile.targets, context, window, full_rows, causal)
    key = tile.first + tl.arange(0, KEYS)
    row, is_key = tile.k_zero + key, key < tile.length
    keys = load_tile(k, row_pointers(k, 0, row, tile.head), is_key, DIM)
    values = load_tile(v, row_pointers(v, 0, row, tile.head), is_key, V_DIM)

    steps = tl.arange(0, ROWS)
    q_rows = row_pointers(q, 0, tile.q_zero + steps, tile.head)
    dout_rows = row_pointers(dout, 0, tile.q_zero + steps, tile.head)
    last_key = tl.minimum(tile.first + KEYS, tile.length) - 1
    walk = mask.walk_over_queries(rule, tile.first, last_key, tile.first_query, ROWS)
    before, after = program.factors(factor, keys)
    dkeys = tl.zeros([KEYS, padded(DIM)], tl.float32)
    dvalues = tl.zeros([KEYS, padded(V_DIM)], tl.float32)
    for step in range(walk.steps):
        query = mask.token_at(walk, step, ROWS)
        live = steps < tile.length - query
        queries = load_tile(q, q_rows + offset(query, q.token), live, DIM)
        dresults = load_tile(dout, dout_rows + offset(query, dout.token), live, V_DIM)
        half = tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * (0.5 * scale)
        clear_low, clear_high = mask.keys_seen_by_all(rule, query, query + ROWS - 1)
        if (tile.first < clear_low) | (last_key >= clear_high):
            seen = mask.visible(rule, query + steps[None, :], 0, key[:, None])
            half = tl.where(seen, half, HIDDEN)
        dweights = tl.dot(values, tl.trans(dresults), input_precision=PRECISION)
        weights, slopes = program.silu(half, BY_TANH)
        weights, dlogits = weights * before, dweights * slopes * before
        dvalues = tl.dot(weights.to(keys.dtype), dresults, dvalues, input_precision=PRECISION)
        dkeys = tl.dot(dlogits.to(keys.dtype), queries, dkeys, input_precision=PRECISION)

    owned = key < tile.owned_end
    store_tile(dk, row_pointers(dk, 0, row, tile.head), owned, dkeys * (0.5 * scale * after), DIM)
    store_tile(dv, row_pointers(dv, 0, row, tile.head), owned, dvalues * after, V_DIM)

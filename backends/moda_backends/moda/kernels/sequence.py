"""Flash attention over the sequence's keys.

A query tile holds ROWS // HEADS tokens of HEADS heads from one group, which share each key tile.
The backward is two kernels and no atomics, so it is deterministic and needs no fp32 copy of dq.
"""

import triton
import triton.language as tl

from moda_backends.moda.kernels import fused_depth, masks, pages
from moda_backends.moda.kernels.dropout import Dropout, factors, row_keys
from moda_backends.triton_common import softmax
from moda_backends.triton_common.bounds import Limits, hide, key_range, locate, query_range, share
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import (
    SlotView,
    View,
    load_tile,
    lse_index,
    offset,
    only_if,
    padded,
    row_pointers,
    store_tile,
)

# These change from call to call, and must not cause a compile.
_SIZES = ["batches", "sequences", "q_total", "k_total", "behind", "ahead", "parts", "kv_heads"]


@triton.jit
def _query_program(
    kv_heads: tl.tensor, group: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's job, its KV head, and each row's query head and whether it exists."""
    # Last first: under a causal mask the last queries take longest.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head_tiles = tl.cdiv(group, HEADS)
    member = program % head_tiles * HEADS + tl.arange(0, ROWS) % HEADS
    kv_head = program // head_tiles % kv_heads
    return program // head_tiles // kv_heads, kv_head, kv_head * group + member, member < group


@triton.jit
def _terms_index(
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Rows' (lse, delta) pairs lie as [B, H / HEADS, T, HEADS, 2]: a tile's are one block."""
    run = lse_index(batch, token, head // HEADS, tokens, heads // HEADS)
    return (run * HEADS + head % HEADS) * 2


@triton.jit(do_not_specialize=[*_SIZES, "slots", "table_stride", "all_pages"])
def forward(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    depth_k: SlotView,
    depth_v: SlotView,
    slots: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    all_pages: tl.tensor,
    batches: tl.tensor,
    parts: tl.tensor,
    limits: Limits,
    sequences: tl.tensor,
    q_total: tl.tensor,
    k_total: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    key_mask: tl.tensor,
    first_key: tl.tensor,
    cap: tl.tensor,
    dropout: Dropout,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Each of `parts` shares of the keys writes its own result, stacked on the batch axis.

    A page that does not exist is not read, and makes the tile's results NaN.
    """
    TOKENS: tl.constexpr = ROWS // HEADS
    job, kv_head, head, is_head = _query_program(kv_heads, group, ROWS, HEADS)
    span, first, own_end = locate(
        job // parts, limits, sequences, q_total, k_total, behind, ahead, TOKENS, False
    )
    if first >= own_end:
        return
    steps = tl.arange(0, ROWS) // HEADS
    token = first + steps
    live = is_head & (token < span.q_end)
    queries = load_tile(q, row_pointers(q, span.batch, token, head), live, DIM)

    key_steps = tl.arange(0, KEYS)
    k_rows = row_pointers(k, span.batch, key_steps, kv_head)
    v_rows = row_pointers(v, span.batch, key_steps, kv_head)
    start, stop = key_range(span, first, TOKENS)
    if first_key is not None:
        firsts = masks.first_keys(first_key, span.batch, token, live, q_total, k_total)
        start = tl.maximum(start, tl.min(firsts))
    start, stop = share(start, stop, job % parts, parts, KEYS)
    row_max, total, acc = softmax.start(ROWS, padded(V_DIM))
    if dropout is not None:
        row_key = row_keys(dropout, lse_index(span.batch, token, head, q_total, kv_heads * group))
    if block_table is not None:
        table = pages.Table(block_table + offset(span.number, table_stride), stop, all_pages)
        page = pages.look_up(table, start + key_steps, PAGE)
        intact = pages.all_exist(table, start, PAGE)
    for key in range(start, stop, KEYS):
        is_key = key_steps < span.k_end - key
        if block_table is None:
            keys = load_tile(k, k_rows + offset(key, k.token), is_key, DIM)
            values = load_tile(v, v_rows + offset(key, v.token), is_key, V_DIM)
        else:
            place = key + key_steps
            is_key = place < stop
            found = is_key & pages.exists(table, page)
            keys = load_tile(k, pages.rows(k, page, place, kv_head, PAGE), found, DIM)
            values = load_tile(v, pages.rows(v, page, place, kv_head, PAGE), found, V_DIM)
            # A step ahead, so that the loads of keys never wait for the table.
            page = pages.look_up(table, place + KEYS, PAGE)
        if key_mask is not None:
            shown = masks.shown(key_mask, span.batch, key + key_steps, is_key, k_total)
        logits = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        if cap is not None:
            logits, _ = softmax.capped(logits, cap)
        logits = hide(logits, span, first, key, steps[:, None], key_steps[None, :], TOKENS, KEYS)
        if key_mask is not None:
            logits = masks.where(shown[None, :], logits)
        if first_key is not None:
            logits = masks.where(key + key_steps[None, :] >= firsts[:, None], logits)
        kept = None if dropout is None else factors(dropout, row_key[:, None], key + key_steps)
        row_max, total, acc = softmax.step(
            row_max, total, acc, logits, scale * LOG2_E, values, PRECISION, kept
        )
    if block_table is not None:
        total = tl.where(only_if(live, intact == 0), float("nan"), total)
    if depth_k is not None:
        own = fused_depth.Tile(span.batch, kv_head, first, span.q_end - first, 0, slots, steps)
        row_max, total, acc = fused_depth.forward(
            row_max, total, acc, queries, depth_k, depth_v, own, scale,
            DIM, V_DIM, PRECISION, TOKENS, KEYS,
        )  # fmt: skip

    result, row_lse = softmax.finish(row_max, total, acc)
    batch = job % parts * batches + span.batch
    owned = is_head & (token < own_end)
    store_tile(out, row_pointers(out, batch, token, head), owned, result, V_DIM)
    tl.store(lse + lse_index(batch, token, head, q_total, kv_heads * group), row_lse, mask=owned)


@triton.jit(do_not_specialize=["batches", "parts", "tokens"])
def combine(
    partial_out: View,
    partial_lse: tl.tensor,
    out: View,
    lse: tl.tensor,
    batches: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> None:
    """Merges the forward's partial results for one query row."""
    row = tl.program_id(0) + tl.arange(0, 1)
    head, token, batch = row % heads, row // heads % tokens, row // heads // tokens
    is_part = tl.arange(0, MAX_PARTS) < parts
    source = tl.arange(0, MAX_PARTS) * batches + batch
    index = lse_index(source, token, head, tokens, heads)
    logits = tl.load(partial_lse + index, mask=is_part, other=float("-inf"))[None, :] * LOG2_E
    values = load_tile(partial_out, row_pointers(partial_out, source, token, head), is_part, V_DIM)

    row_max = tl.maximum(tl.max(logits, 1), softmax.LOWEST_MAX)
    weights = tl.exp2(logits - row_max[:, None])
    acc = tl.sum(weights[:, :, None] * values[None, :, :], 1)
    result, row_lse = softmax.finish(row_max, tl.sum(weights, 1), acc)
    store_tile(out, row_pointers(out, batch, token, head), batch < batches, result, V_DIM)
    tl.store(lse + lse_index(batch, token, head, tokens, heads), row_lse)


@triton.jit(do_not_specialize=[*_SIZES, "slots"])
def backward_queries(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    dout: View,
    dlse: tl.tensor,
    dq: View,
    terms: tl.tensor,
    depth_k: SlotView,
    depth_v: SlotView,
    slots: tl.tensor,
    ddepth_k: SlotView,
    ddepth_v: SlotView,
    limits: Limits,
    sequences: tl.tensor,
    q_total: tl.tensor,
    k_total: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    key_mask: tl.tensor,
    first_key: tl.tensor,
    cap: tl.tensor,
    dropout: Dropout,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TERM_HEADS: tl.constexpr,
) -> None:
    """Writes dq, and each row's terms for a `backward_keys` with HEADS = TERM_HEADS."""
    TOKENS: tl.constexpr = ROWS // HEADS
    tile, kv_head, head, is_head = _query_program(kv_heads, group, ROWS, HEADS)
    span, first, own_end = locate(
        tile, limits, sequences, q_total, k_total, behind, ahead, TOKENS, False
    )
    if first >= own_end:
        return
    batch, heads = span.batch, kv_heads * group
    steps = tl.arange(0, ROWS) // HEADS
    token = first + steps
    live = is_head & (token < span.q_end)
    queries = load_tile(q, row_pointers(q, batch, token, head), live, DIM)
    results = load_tile(out, row_pointers(out, batch, token, head), live, V_DIM)
    dresults = load_tile(dout, row_pointers(dout, batch, token, head), live, V_DIM)
    index = lse_index(batch, token, head, q_total, heads)
    row_lse, delta = softmax.row_terms(results, dresults, lse, dlse, index, live)
    if dropout is not None:
        row_key = row_keys(dropout, index)
    index = _terms_index(batch, token, head, q_total, heads, TERM_HEADS)
    tl.store(terms + index, row_lse, mask=live)
    tl.store(terms + index + 1, delta, mask=live)

    key_steps = tl.arange(0, KEYS)
    k_rows = row_pointers(k, batch, key_steps, kv_head)
    v_rows = row_pointers(v, batch, key_steps, kv_head)
    start, stop = key_range(span, first, TOKENS)
    if first_key is not None:
        firsts = masks.first_keys(first_key, span.batch, token, live, q_total, k_total)
        start = tl.maximum(start, tl.min(firsts))
    acc = tl.zeros([ROWS, padded(DIM)], tl.float32)
    for key in range(start, stop, KEYS):
        is_key = key_steps < span.k_end - key
        keys = load_tile(k, k_rows + offset(key, k.token), is_key, DIM)
        values = load_tile(v, v_rows + offset(key, v.token), is_key, V_DIM)
        if key_mask is not None:
            shown = masks.shown(key_mask, span.batch, key + key_steps, is_key, k_total)
        logits = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        if cap is not None:
            logits, slopes = softmax.capped(logits, cap)
        logits = hide(logits, span, first, key, steps[:, None], key_steps[None, :], TOKENS, KEYS)
        if key_mask is not None:
            logits = masks.where(shown[None, :], logits)
        if first_key is not None:
            logits = masks.where(key + key_steps[None, :] >= firsts[:, None], logits)
        dweights = tl.dot(dresults, tl.trans(values), input_precision=PRECISION)
        if dropout is not None:
            dweights *= factors(dropout, row_key[:, None], key + key_steps)
        _, dlogits = softmax.gradient(
            logits * (scale * LOG2_E), row_lse[:, None], dweights, delta[:, None]
        )
        if cap is not None:
            dlogits *= slopes
        acc = tl.dot(dlogits.to(keys.dtype), keys, acc, input_precision=PRECISION)
    if depth_k is not None:
        used = span.q_end - first
        own = fused_depth.Tile(batch, kv_head, first, used, own_end - first, slots, steps)
        acc = fused_depth.backward(
            acc, ddepth_k, ddepth_v, queries, dresults, row_lse, delta, depth_k, depth_v, own,
            scale, DIM, V_DIM, PRECISION, TOKENS, KEYS,
        )  # fmt: skip

    owned = is_head & (token < own_end)
    store_tile(dq, row_pointers(dq, batch, token, head), owned, acc * scale, DIM)


@triton.jit(do_not_specialize=_SIZES)
def backward_keys(
    q: View,
    k: View,
    v: View,
    dout: View,
    terms: tl.tensor,
    dk: View,
    dv: View,
    batches: tl.tensor,
    parts: tl.tensor,
    limits: Limits,
    sequences: tl.tensor,
    q_total: tl.tensor,
    k_total: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    key_mask: tl.tensor,
    first_key: tl.tensor,
    cap: tl.tensor,
    dropout: Dropout,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_TILES: tl.constexpr,
) -> None:
    """Each of `parts` shares of the queries writes its dk and dv, stacked on the batch axis.

    The group must be exactly HEAD_TILES * HEADS heads.
    """
    TOKENS: tl.constexpr = ROWS // HEADS
    job, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    span, first, own_end = locate(
        job // parts, limits, sequences, q_total, k_total, behind, ahead, KEYS, True
    )
    if first >= own_end:
        return
    batch, heads = span.batch, kv_heads * group
    key_steps = tl.arange(0, KEYS)
    key = first + key_steps
    is_key = (key >= span.k_begin) & (key < span.k_end)
    keys = load_tile(k, row_pointers(k, batch, key, kv_head), is_key, DIM)
    values = load_tile(v, row_pointers(v, batch, key, kv_head), is_key, V_DIM)

    steps = tl.arange(0, ROWS) // HEADS
    head = kv_head * group + tl.arange(0, ROWS) % HEADS
    q_rows = row_pointers(q, batch, steps, head)
    dout_rows = row_pointers(dout, batch, steps, head)
    term_cells = tl.arange(0, ROWS)[:, None] * 2 + tl.arange(0, 2)[None, :]
    start, stop = query_range(span, first, KEYS)
    if key_mask is not None:
        shown = masks.shown(key_mask, batch, key, is_key, k_total)
    if first_key is not None:
        stop = masks.end_of_queries(first_key, batch, start, stop, first + KEYS, q_total, k_total)
    start, stop = share(start, stop, job % parts, parts, TOKENS)
    dkeys = tl.zeros([KEYS, padded(DIM)], tl.float32)
    dvalues = tl.zeros([KEYS, padded(V_DIM)], tl.float32)
    for turn in range(tl.cdiv(stop - start, TOKENS) * HEAD_TILES):
        token, member = start + turn // HEAD_TILES * TOKENS, turn % HEAD_TILES * HEADS
        # Rows past the end load as zeros, which add nothing to either gradient.
        live = steps < span.q_end - token
        q_shift = offset(token, q.token) + offset(member, q.head)
        dout_shift = offset(token, dout.token) + offset(member, dout.head)
        queries = load_tile(q, q_rows + q_shift, live, DIM)
        dresults = load_tile(dout, dout_rows + dout_shift, live, V_DIM)
        head_tile = (kv_head * HEAD_TILES + turn % HEAD_TILES) * HEADS
        block = terms + _terms_index(batch, token, head_tile, q_total, heads, HEADS)
        row_lse, delta = tl.split(tl.load(block + term_cells, mask=live[:, None], other=0.0))
        if first_key is not None:
            firsts = masks.first_keys(first_key, batch, token + steps, live, q_total, k_total)

        logits = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
        if cap is not None:
            logits, slopes = softmax.capped(logits, cap)
        logits = hide(logits, span, token, first, steps[None, :], key_steps[:, None], TOKENS, KEYS)
        if key_mask is not None:
            logits = masks.where(shown[:, None], logits)
        if first_key is not None:
            logits = masks.where(key[:, None] >= firsts[None, :], logits)
        dweights = tl.dot(values, tl.trans(dresults), input_precision=PRECISION)
        if dropout is not None:
            index = lse_index(batch, token + steps, head + member, q_total, heads)
            kept = factors(dropout, row_keys(dropout, index)[None, :], key[:, None])
            dweights *= kept
        weights, dlogits = softmax.gradient(
            logits * (scale * LOG2_E), row_lse[None, :], dweights, delta[None, :]
        )
        if cap is not None:
            dlogits *= slopes
        if dropout is not None:
            weights *= kept
        dvalues = tl.dot(weights.to(keys.dtype), dresults, dvalues, input_precision=PRECISION)
        dkeys = tl.dot(dlogits.to(keys.dtype), queries, dkeys, input_precision=PRECISION)

    batch += job % parts * batches
    store_tile(dk, row_pointers(dk, batch, key, kv_head), key < own_end, dkeys * scale, DIM)
    store_tile(dv, row_pointers(dv, batch, key, kv_head), key < own_end, dvalues, V_DIM)

"""Attention over depth slots, continuing the softmax that the sequence part began.

The work is bound by memory, so programs are small and many: one for each chunk of tokens (one
token, unless CHUNKED), KV head and tile of query rows. Each live slot is read once per pass.

A few queries with a few slots spend most of their time setting up. So a program can take PACK KV
heads: a tile's rows are all their queries, its columns take the heads in turn, and `slots` counts
those columns.

Given a `queue`, a program calls its own kernel for one `job` after another, as `overlap` describes.
The call is in a loop of one turn, which keeps the compiler from hoisting its work into registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.triton.kernels import ledger, overlap, softmax
from moda_backends.triton.kernels.memory import (
    Rows,
    Slots,
    load_tile,
    lse_index,
    offset,
    only_if,
    padded,
    row_pointers,
    store_tile,
)
from moda_backends.triton.kernels.softmax import LOG2_E

_SIZES = ["sequences", "tokens", "slots", "chunk", "kv_heads", "group", "jobs", "processors"]


class _Chunk(NamedTuple):
    """A program's tokens: `length` from `first`, of which `used` are inside a sequence."""

    batch: Any
    kv_head: Any
    first: Any
    length: Any
    used: Any


class _Queries(NamedTuple):
    token: Any
    head: Any
    member: Any  # which of the pack's KV heads
    owned: Any
    live: Any
    index: Any  # into [B, H, T]


@triton.jit
def _program(
    program: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    chunk: tl.tensor,
    kv_heads: tl.tensor,
    row_tiles: tl.tensor,
    PACK: tl.constexpr,
) -> tuple[_Chunk, tl.tensor]:
    job, packs = program // row_tiles, kv_heads // PACK
    chunks = tl.cdiv(tokens, chunk)
    first = job // packs % chunks * chunk
    length = tl.minimum(chunk, tokens - first)
    used = length
    if cu_seqlens is not None:
        used = tl.minimum(length, tl.load(cu_seqlens + sequences) - first)
    place = _Chunk(job // packs // chunks, job % packs * PACK, first, length, used)
    return place, program % row_tiles


@triton.jit
def _queries(
    place: _Chunk,
    row_tile: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    ROWS: tl.constexpr,
    CHUNKED: tl.constexpr,
    PACK: tl.constexpr,
) -> _Queries:
    row = row_tile * ROWS + tl.arange(0, ROWS)
    token = place.first + (row // group if CHUNKED else 0)
    head = place.kv_head * group + (row % group if CHUNKED else row)
    index = lse_index(place.batch, token, head, tokens, kv_heads * group)
    owned, live = row < place.length * group * PACK, row < place.used * group * PACK
    return _Queries(token, head, row // group, owned, live, index)


@triton.jit
def _slot_pointers(
    view: Slots,
    place: _Chunk,
    column: tl.tensor,
    slots: tl.tensor,
    CHUNKED: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tensor:
    """Columns count through a chunk's live slots, token by token."""
    token = place.first + (column // slots if CHUNKED else 0)
    slot = column % slots if CHUNKED else column // PACK
    kv_head = place.kv_head + (column % PACK if PACK > 1 else 0)
    return row_pointers(view, place.batch, token, kv_head) + offset(slot, view.slot)


@triton.jit
def _load_slots(
    view: Slots,
    place: _Chunk,
    column: tl.tensor,
    slots: tl.tensor,
    DIM: tl.constexpr,
    CHUNKED: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tensor:
    pointers = _slot_pointers(view, place, column, slots, CHUNKED, PACK)
    return load_tile(view, pointers, column < place.used * slots, DIM)


@triton.jit
def _load_rows(view: Rows, place: _Chunk, rows: _Queries, DIM: tl.constexpr) -> tl.tensor:
    return load_tile(view, row_pointers(view, place.batch, rows.token, rows.head), rows.live, DIM)


@triton.jit
def _logits(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    place: _Chunk,
    rows: _Queries,
    column: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tensor:
    """Base-2 logits. A query sees its own token's slots and those of the chunk's earlier tokens."""
    logits = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * (scale * LOG2_E)
    if bias is not None:
        row_bias = tl.load(bias + rows.head, mask=rows.live, other=0.0).to(tl.float32)
        logits += row_bias[:, None] * LOG2_E
    visible = tl.where(rows.live, (rows.token - place.first + 1) * slots, 0)
    seen = column[None, :] < visible[:, None]
    if PACK > 1:
        seen &= tl.arange(0, column.shape[0])[None, :] % PACK == rows.member[:, None]
    return tl.where(seen, logits, float("-inf"))


@triton.jit(do_not_specialize=_SIZES)
def forward(
    out: Rows,
    lse: tl.tensor,
    sequence_lse: tl.tensor,
    q: Rows,
    depth_k: Slots,
    depth_v: Slots,
    bias: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    chunk: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    row_tiles: tl.tensor,
    job: tl.tensor,
    queue: tl.tensor,
    jobs: tl.tensor,
    processors: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNKED: tl.constexpr,
    PACK: tl.constexpr,
    ON_A_GPU: tl.constexpr,
) -> None:
    """Given a `sequence_lse`, `out` holds the sequence part's result and is updated in place."""
    if queue is not None:
        if overlap.may_work(queue, processors, ON_A_GPU):
            current = overlap.next_job(queue)
            while current < jobs:
                upcoming, stop = overlap.next_job(queue), tl.minimum(current + 1, jobs)
                for each in tl.range(current, stop, num_stages=1, disable_licm=True):
                    forward(
                        out, lse, sequence_lse, q, depth_k, depth_v, bias, cu_seqlens, sequences,
                        tokens, slots, chunk, kv_heads, group, row_tiles, each, None, None, None,
                        scale, DIM, V_DIM, PRECISION, ROWS, KEYS, CHUNKED, PACK, ON_A_GPU,
                    )  # fmt: skip
                current = upcoming
        return
    chunk = chunk if CHUNKED else 1
    program = tl.program_id(0) if job is None else job
    place, row_tile = _program(
        program, cu_seqlens, sequences, tokens, chunk, kv_heads, row_tiles, PACK
    )
    rows = _queries(place, row_tile, tokens, kv_heads, group, ROWS, CHUNKED, PACK)
    queries = _load_rows(q, place, rows, DIM)
    if sequence_lse is None:
        peak, total, acc = softmax.start(ROWS, padded(V_DIM))
    else:
        row_lse = tl.load(sequence_lse + rows.index, mask=rows.live, other=float("-inf"))
        peak, total, acc = softmax.resume(_load_rows(out, place, rows, V_DIM), row_lse)

    for start in range(0, place.used * slots, KEYS):
        column = start + tl.arange(0, KEYS)
        keys = _load_slots(depth_k, place, column, slots, DIM, CHUNKED, PACK)
        values = _load_slots(depth_v, place, column, slots, V_DIM, CHUNKED, PACK)
        logits = _logits(queries, keys, bias, place, rows, column, slots, scale, PRECISION, PACK)
        peak, total, acc = softmax.step(peak, total, acc, logits, 1.0, values, PRECISION)

    result, row_lse = softmax.finish(peak, total, acc)
    pointers = row_pointers(out, place.batch, rows.token, rows.head)
    store_tile(out, pointers, rows.owned, result, V_DIM)
    tl.store(lse + rows.index, row_lse, mask=rows.owned)


class _Upstream(NamedTuple):
    queries: Any
    dresults: Any
    lse: Any
    delta: Any


@triton.jit
def _upstream(
    q: Rows,
    out: Rows,
    lse: tl.tensor,
    dout: Rows,
    dlse: tl.tensor,
    place: _Chunk,
    rows: _Queries,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> _Upstream:
    queries = _load_rows(q, place, rows, DIM)
    results = _load_rows(out, place, rows, V_DIM)
    dresults = _load_rows(dout, place, rows, V_DIM)
    row_lse, delta = softmax.row_terms(results, dresults, lse, dlse, rows.index, rows.live)
    return _Upstream(queries, dresults, row_lse, delta)


@triton.jit
def _gradient(
    up: _Upstream, logits: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    dweights = tl.dot(up.dresults, tl.trans(values), input_precision=PRECISION)
    return softmax.gradient(logits, up.lse[:, None], dweights, up.delta[:, None])


@triton.jit
def _over_rows(weights: tl.tensor, tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(tl.trans(weights.to(tile.dtype)), tile, input_precision=PRECISION)


@triton.jit
def _own_columns(tile: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """Drops the zeros that each row has for the pack's other heads."""
    return tl.sum(tl.reshape(tile, [tile.shape[0], tile.shape[1] // PACK, PACK]), 2)


@triton.jit(do_not_specialize=[*_SIZES, "first_row"])
def backward(
    out: Rows,
    lse: tl.tensor,
    dout: Rows,
    dlse: tl.tensor,
    dq: Rows,
    ddepth_k: Slots,
    ddepth_v: Slots,
    k_addend: Slots,
    v_addend: Slots,
    dbias_rows: tl.tensor,
    vectors: Slots,
    coefficients: Slots,
    first_row: tl.tensor,
    waiting: tl.tensor,
    q: Rows,
    depth_k: Slots,
    depth_v: Slots,
    bias: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    chunk: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    row_tiles: tl.tensor,
    job: tl.tensor,
    queue: tl.tensor,
    jobs: tl.tensor,
    processors: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNKED: tl.constexpr,
    PACK: tl.constexpr,
    ADD_TO_DQ: tl.constexpr,
    ON_A_GPU: tl.constexpr,
) -> None:
    """Writes the slots' gradients plus any addends, unless they are None, and adds to dq.

    Given a ledger's `vectors` and `coefficients`, the first `waiting` slots' gradients go there.
    """
    if queue is not None:
        if overlap.may_work(queue, processors, ON_A_GPU):
            current = overlap.next_job(queue)
            while current < jobs:
                upcoming, stop = overlap.next_job(queue), tl.minimum(current + 1, jobs)
                for each in tl.range(current, stop, num_stages=1, disable_licm=True):
                    backward(
                        out, lse, dout, dlse, dq, ddepth_k, ddepth_v, k_addend, v_addend,
                        dbias_rows, vectors, coefficients, first_row, waiting, q, depth_k, depth_v,
                        bias, cu_seqlens, sequences, tokens, slots, chunk, kv_heads, group,
                        row_tiles, each, None, None, None, scale, DIM, V_DIM, PRECISION, ROWS, KEYS,
                        CHUNKED, PACK, ADD_TO_DQ, ON_A_GPU,
                    )  # fmt: skip
                current = upcoming
        return
    chunk = chunk if CHUNKED else 1
    program = tl.program_id(0) if job is None else job
    place, row_tile = _program(
        program, cu_seqlens, sequences, tokens, chunk, kv_heads, row_tiles, PACK
    )
    rows = _queries(place, row_tile, tokens, kv_heads, group, ROWS, CHUNKED, PACK)
    up = _upstream(q, out, lse, dout, dlse, place, rows, DIM, V_DIM)
    if ADD_TO_DQ:
        dqueries = _load_rows(dq, place, rows, DIM).to(tl.float32) * (1.0 / scale)
    else:
        dqueries = tl.zeros([ROWS, padded(DIM)], tl.float32)
    dbias = tl.zeros([ROWS], tl.float32)
    first_added = 0
    if waiting is not None:
        first_added = waiting
        kv_head, row = place.kv_head + rows.member, first_row + rows.head % group
        entry = (place.batch, place.first, kv_head, kv_heads, row, rows.owned)
        ledger.record(vectors, *entry, 0, up.queries, up.dresults, DIM)
        for start in range(0, waiting, KEYS):
            column = start + tl.arange(0, KEYS)
            keys = _load_slots(depth_k, place, column, slots, DIM, CHUNKED, PACK)
            values = _load_slots(depth_v, place, column, slots, V_DIM, CHUNKED, PACK)
            logits = _logits(
                up.queries, keys, bias, place, rows, column, slots, scale, PRECISION, PACK
            )
            weights, dlogits = _gradient(up, logits, values, PRECISION)
            dqueries = tl.dot(dlogits.to(keys.dtype), keys, dqueries, input_precision=PRECISION)
            if bias is not None:
                dbias += tl.sum(dlogits, 1)
            dlogits, weights = _own_columns(dlogits, PACK), _own_columns(weights, PACK)
            ledger.record(coefficients, *entry, start // PACK, dlogits, weights, KEYS // PACK)

    for start in range(first_added, place.length * slots, KEYS):
        column = start + tl.arange(0, KEYS)
        keys = _load_slots(depth_k, place, column, slots, DIM, CHUNKED, PACK)
        values = _load_slots(depth_v, place, column, slots, V_DIM, CHUNKED, PACK)
        # A slot's gradient sums over every row tile, so the tiles take the slots in turn.
        adds = start // KEYS % row_tiles == row_tile
        if k_addend is not None:
            # Asked for early, so that they arrive during the arithmetic.
            owned = only_if(column < place.length * slots, adds)
            pointers = _slot_pointers(k_addend, place, column, slots, CHUNKED, PACK)
            other_dkeys = load_tile(k_addend, pointers, owned, DIM)
            pointers = _slot_pointers(v_addend, place, column, slots, CHUNKED, PACK)
            other_dvalues = load_tile(v_addend, pointers, owned, V_DIM)
        logits = _logits(up.queries, keys, bias, place, rows, column, slots, scale, PRECISION, PACK)
        weights, dlogits = _gradient(up, logits, values, PRECISION)
        dqueries = tl.dot(dlogits.to(keys.dtype), keys, dqueries, input_precision=PRECISION)
        if bias is not None:
            dbias += tl.sum(dlogits, 1)
        if ddepth_k is not None and adds:
            dkeys = _over_rows(dlogits, up.queries, PRECISION)
            dvalues = _over_rows(weights, up.dresults, PRECISION)
            for turn in tl.range(1, row_tiles, num_stages=1):
                tile = (row_tile + turn) % row_tiles
                others = _queries(place, tile, tokens, kv_heads, group, ROWS, CHUNKED, PACK)
                more = _upstream(q, out, lse, dout, dlse, place, others, DIM, V_DIM)
                logits = _logits(
                    more.queries, keys, bias, place, others, column, slots, scale, PRECISION, PACK
                )
                weights, dlogits = _gradient(more, logits, values, PRECISION)
                dkeys += _over_rows(dlogits, more.queries, PRECISION)
                dvalues += _over_rows(weights, more.dresults, PRECISION)
            dkeys *= scale
            if k_addend is not None:
                dkeys = dkeys.to(keys.dtype) + other_dkeys
                dvalues = dvalues.to(keys.dtype) + other_dvalues
            owned = column < place.length * slots
            pointers = _slot_pointers(ddepth_k, place, column, slots, CHUNKED, PACK)
            store_tile(ddepth_k, pointers, owned, dkeys, DIM)
            pointers = _slot_pointers(ddepth_v, place, column, slots, CHUNKED, PACK)
            store_tile(ddepth_v, pointers, owned, dvalues, V_DIM)

    dq_rows = row_pointers(dq, place.batch, rows.token, rows.head)
    store_tile(dq, dq_rows, rows.owned, dqueries * scale, DIM)
    if bias is not None:
        tl.store(dbias_rows + rows.index, dbias, mask=rows.owned)

"""Attention over depth slots, continuing the softmax that the sequence part began.

The work is bound by memory, so jobs are small and many: one for each chunk of tokens (one token,
unless CHUNKED), KV head and tile of query rows. Each live slot is read once per pass.

A few queries with a few slots spend most of their time setting up. So a job can take PACK KV heads:
a tile's rows are all their queries, its columns take the heads in turn, and `slots` counts those
columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.moda.kernels import dropout, eight_bit, gate, overlap
from moda_backends.triton_common import softmax
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import (
    SlotView,
    View,
    load_tile,
    lse_index,
    offset,
    padded,
    row_pointers,
    store_tile,
)

# They arrive one by one, because Triton compiles anew as the integers inside a tuple change.
_SIZES = ["sequences", "tokens", "slots", "chunk", "kv_heads", "group", "jobs", "sms"]


class Config(NamedTuple):
    """Each is a `tl.constexpr`."""

    DIM: Any
    V_DIM: Any
    PRECISION: Any
    ROWS: Any
    KEYS: Any
    CHUNKED: Any
    PACK: Any
    ADD_TO_DQ: Any
    ON_A_GPU: Any
    PTX: Any
    EIGHT_BIT: Any


class Inputs(NamedTuple):
    q: View
    depth_k: Any
    depth_v: Any
    bias: Any
    cu_seqlens: Any
    cap: Any  # of the base-2 logits
    dropout: Any


class Results(NamedTuple):
    """Given a `sequence_lse`, `out` holds the sequence part's result and is updated in place.

    A caller's own result comes as `partial_out` instead, and is only read.
    """

    out: View
    lse: Any
    sequence_lse: Any
    partial_out: Any
    gate: Any
    shift: Any  # for the gate's backward, if one may follow


class Grads(NamedTuple):
    """The forward's results and their gradients, then what the backward writes, unless None."""

    out: View
    lse: Any
    dout: View
    dlse: Any
    dq: View
    bias_rows: Any
    dkeys: Any
    dvalues: Any  # Not `values`, which a Triton tuple has for itself.
    vectors: Any  # These two are an `Entry`'s.
    coefficients: Any


class _Sizes(NamedTuple):
    sequences: Any
    tokens: Any
    slots: Any
    chunk: Any
    kv_heads: Any
    group: Any
    row_tiles: Any
    scale: Any


class _Chunk(NamedTuple):
    """A job's tokens: `length` from `first`, of which `used` are inside a sequence."""

    batch: Any
    kv_head: Any
    first: Any
    length: Any
    used: Any
    slots: Any


class _Rows(NamedTuple):
    token: Any
    head: Any
    member: Any  # which of the pack's KV heads
    owned: Any
    live: Any
    index: Any  # into [B, H, T]


class _Tile(NamedTuple):
    """KEYS columns from `start`. The scales, a row of one for each column, are 1 in 16 bits."""

    start: Any
    keys: Any
    vals: Any
    k_scale: Any
    v_scale: Any


class _Upstream(NamedTuple):
    queries: Any
    dresults: Any
    lse: Any
    delta: Any


@triton.jit
def _chunk(job: tl.tensor, inputs: Inputs, sizes: _Sizes, c: Config) -> _Chunk:
    chunk = sizes.chunk if c.CHUNKED else 1
    job, packs = job // sizes.row_tiles, sizes.kv_heads // c.PACK
    chunks = tl.cdiv(sizes.tokens, chunk)
    first = job // packs % chunks * chunk
    length = tl.minimum(chunk, sizes.tokens - first)
    used = length
    if inputs.cu_seqlens is not None:
        used = tl.minimum(length, tl.load(inputs.cu_seqlens + sizes.sequences) - first)
    return _Chunk(job // packs // chunks, job % packs * c.PACK, first, length, used, sizes.slots)


@triton.jit
def _rows(place: _Chunk, row_tile: tl.tensor, sizes: _Sizes, c: Config) -> _Rows:
    row, group = row_tile * c.ROWS + tl.arange(0, c.ROWS), sizes.group
    token = place.first + (row // group if c.CHUNKED else 0)
    head = place.kv_head * group + (row % group if c.CHUNKED else row)
    index = lse_index(place.batch, token, head, sizes.tokens, sizes.kv_heads * group)
    owned, live = row < place.length * group * c.PACK, row < place.used * group * c.PACK
    return _Rows(token, head, row // group, owned, live, index)


@triton.jit
def _first_slot(start: tl.tensor, c: Config) -> tl.tensor:
    return tl.cast(start, tl.uint32) // c.PACK  # Unsigned, it is one shift.


@triton.jit
def _slot_pointers(view: SlotView, place: _Chunk, start: tl.tensor, c: Config) -> tl.tensor:
    """Columns count through a chunk's live slots, token by token."""
    column = tl.arange(0, c.KEYS)
    if c.CHUNKED:
        token, slot = place.first + (start + column) // place.slots, (start + column) % place.slots
        return row_pointers(view, place.batch, token, place.kv_head) + offset(slot, view.slot)
    else:  # Only a scalar changes from step to step.
        heads = row_pointers(view, place.batch, place.first, place.kv_head + column % c.PACK)
        return (
            heads + offset(column // c.PACK, view.slot) + offset(_first_slot(start, c), view.slot)
        )


@triton.jit
def _load_slots(inputs: Inputs, place: _Chunk, start: tl.tensor, c: Config) -> _Tile:
    live = tl.arange(0, c.KEYS) < place.used * place.slots - start
    keys = load_tile(inputs.depth_k, _slot_pointers(inputs.depth_k, place, start, c), live, c.DIM)
    pointers = _slot_pointers(inputs.depth_v, place, start, c)
    if c.EIGHT_BIT:
        keys, values = eight_bit.integers(keys, inputs.q.base.dtype.element_ty, c.PTX)
        if c.V_DIM != c.DIM:
            cells = _slot_pointers(inputs.depth_k, place, start, c)
            words = load_tile(inputs.depth_k, cells, live, c.V_DIM)
            values = eight_bit.integers(words, inputs.q.base.dtype.element_ty, c.PTX)[1]
        k_scale, v_scale = eight_bit.scales(tl.load(pointers[None, :], live[None, :], 0))
    else:
        values = load_tile(inputs.depth_v, pointers, live, c.V_DIM)
        k_scale = tl.full([1, c.KEYS], 1.0, tl.float32)
        v_scale = k_scale
    return _Tile(start, keys, values, k_scale, v_scale)


@triton.jit
def _load_rows(view: View, place: _Chunk, rows: _Rows, DIM: tl.constexpr) -> tl.tensor:
    return load_tile(view, row_pointers(view, place.batch, rows.token, rows.head), rows.live, DIM)


@triton.jit
def _products(rows: tl.tensor, slots: tl.tensor, scale: tl.tensor, c: Config) -> tl.tensor:
    if c.EIGHT_BIT:
        rows = (rows.to(tl.float32) * eight_bit.gain(rows.dtype)).to(rows.dtype)
    products = tl.dot(rows, tl.trans(slots), input_precision=c.PRECISION)
    return products * (scale * eight_bit.unit(rows.dtype, c.EIGHT_BIT))


@triton.jit
def _logits(
    queries: tl.tensor,
    tile: _Tile,
    inputs: Inputs,
    place: _Chunk,
    rows: _Rows,
    scale: tl.tensor,
    c: Config,
) -> tuple[tl.tensor, tl.tensor]:
    """Base-2 logits, and the cap's slope at each.

    A query sees its own token's slots and those of the chunk's earlier tokens.
    """
    logits = _products(queries, tile.keys, tile.k_scale * (scale * LOG2_E), c)
    if inputs.cap is None:
        slopes = tl.full(logits.shape, 1.0, tl.float32)
    else:
        logits, slopes = softmax.capped(logits, inputs.cap)
    if inputs.bias is not None:
        row_bias = tl.load(inputs.bias + rows.head, mask=rows.live, other=0.0).to(tl.float32)
        logits += row_bias[:, None] * LOG2_E
    visible = tl.where(rows.live, (rows.token - place.first + 1) * place.slots, 0) - tile.start
    column = tl.arange(0, c.KEYS)[None, :]
    if c.PACK > 1:
        column = tl.where(column % c.PACK == rows.member[:, None], column, 2**31 - 1)
    return tl.where(column < visible[:, None], logits, float("-inf")), slopes


@triton.jit
def _kept(inputs: Inputs, rows: _Rows, start: tl.tensor, c: Config) -> tl.tensor:
    """What dropout multiplies a tile's weights by."""
    slot = (start + tl.arange(0, c.KEYS)) // c.PACK
    row_key = dropout.row_keys(inputs.dropout, rows.index)
    return dropout.factors(inputs.dropout, row_key[:, None], -1 - slot[None, :])


@triton.jit
def _sequence_part(
    to: Results, place: _Chunk, rows: _Rows, c: Config
) -> tuple[tl.tensor, tl.tensor]:
    row_lse = tl.load(to.sequence_lse + rows.index, mask=rows.live, other=float("-inf"))
    if to.partial_out is None:
        before = _load_rows(to.out, place, rows, c.V_DIM)
    else:
        empty = tl.abs(row_lse) == float("inf")
        row_lse = tl.where(empty, float("-inf"), row_lse)
        before = tl.where(empty[:, None], 0.0, _load_rows(to.partial_out, place, rows, c.V_DIM))
    return before, row_lse


@triton.jit
def _forward(job: tl.tensor, to: Results, inputs: Inputs, sizes: _Sizes, c: Config) -> None:
    place = _chunk(job, inputs, sizes, c)
    rows = _rows(place, job % sizes.row_tiles, sizes, c)
    queries = _load_rows(inputs.q, place, rows, c.DIM)
    gain: tl.constexpr = eight_bit.gain(queries.dtype, c.EIGHT_BIT)
    unit: tl.constexpr = eight_bit.unit(queries.dtype, c.EIGHT_BIT)
    if to.sequence_lse is None:
        row_max, total, acc = softmax.start(c.ROWS, padded(c.V_DIM))
    else:
        before, row_lse = _sequence_part(to, place, rows, c)
        row_max, total, acc = softmax.resume(before, row_lse)
        acc *= 1.0 / unit

    for start in range(0, place.used * place.slots, c.KEYS):
        tile = _load_slots(inputs, place, start, c)
        logits, _ = _logits(queries, tile, inputs, place, rows, sizes.scale, c)
        v_scale = tile.v_scale * gain
        if inputs.dropout is not None:
            v_scale = v_scale * _kept(inputs, rows, start, c)
        row_max, total, acc = softmax.step(
            row_max, total, acc, logits, 1.0, tile.vals, c.PRECISION, v_scale
        )

    result, row_lse = softmax.finish(row_max, total, acc * unit)
    if to.gate is not None:
        before, _lse = _sequence_part(to, place, rows, c)  # again, which spares the loop registers
        result, shift = gate.applied(result, before, to.gate, rows.head, rows.live)
        if to.shift is not None:
            shifts = row_pointers(to.shift, place.batch, rows.token, rows.head)
            store_tile(to.shift, shifts, rows.owned, shift, c.V_DIM)
    pointers = row_pointers(to.out, place.batch, rows.token, rows.head)
    store_tile(to.out, pointers, rows.owned, result, c.V_DIM)
    tl.store(to.lse + rows.index, row_lse, mask=rows.owned)


@triton.jit
def _upstream(grads: Grads, q: View, place: _Chunk, rows: _Rows, c: Config) -> _Upstream:
    queries = _load_rows(q, place, rows, c.DIM)
    results = _load_rows(grads.out, place, rows, c.V_DIM)
    dresults = _load_rows(grads.dout, place, rows, c.V_DIM)
    lse, delta = softmax.row_terms(results, dresults, grads.lse, grads.dlse, rows.index, rows.live)
    return _Upstream(queries, dresults, lse, delta)


@triton.jit
def _gradient(
    up: _Upstream, logits: tl.tensor, tile: _Tile, inputs: Inputs, rows: _Rows, c: Config
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the weights that the values had, and the logits' gradient."""
    dweights = _products(up.dresults, tile.vals, tile.v_scale, c)
    if inputs.dropout is not None:
        kept = _kept(inputs, rows, tile.start, c)
        dweights *= kept
    weights, dlogits = softmax.gradient(logits, up.lse[:, None], dweights, up.delta[:, None])
    if inputs.dropout is not None:
        weights *= kept
    return weights, dlogits


@triton.jit
def _over_rows(weights: tl.tensor, tile: tl.tensor, c: Config) -> tl.tensor:
    return tl.dot(tl.trans(weights.to(tile.dtype)), tile, input_precision=c.PRECISION)


@triton.jit
def _own_columns(tile: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """Drops the zeros that each row has for the pack's other heads."""
    return tl.sum(tl.reshape(tile, [tile.shape[0], tile.shape[1] // PACK, PACK]), 2)


@triton.jit
def _record(
    view: SlotView,
    first: tl.tensor,
    dlogits: tl.tensor,
    weights: tl.tensor,
    place: _Chunk,
    rows: _Rows,
    start: tl.tensor,
    c: Config,
) -> None:
    """Stores a tile's coefficients, in pairs. Slot 0 goes to place `first` of the view."""
    slot = tl.arange(0, c.KEYS // c.PACK)[None, :]
    pairs = tl.join(_own_columns(dlogits, c.PACK), _own_columns(weights, c.PACK))
    corner = row_pointers(view, place.batch, place.first, 0) + offset(first, view.slot)
    cells = (
        corner
        + offset(_first_slot(start, c), view.slot)
        + slot * view.slot
        + 2 * rows.head[:, None]
    )
    wanted = rows.owned[:, None] & (slot * c.PACK < place.slots - start)
    cells = cells[:, :, None] + tl.arange(0, 2)[None, None, :]
    tl.store(cells, pairs.to(view.base.dtype.element_ty), mask=wanted[:, :, None])


@triton.jit
def _backward(
    job: tl.tensor,
    grads: Grads,
    inputs: Inputs,
    entry: tl.tensor,
    width: tl.tensor,
    sizes: _Sizes,
    c: Config,
) -> None:
    place, row_tile, scale = _chunk(job, inputs, sizes, c), job % sizes.row_tiles, sizes.scale
    rows = _rows(place, row_tile, sizes, c)
    up = _upstream(grads, inputs.q, place, rows, c)
    gain: tl.constexpr = eight_bit.gain(up.queries.dtype, c.EIGHT_BIT)
    dq_scale = scale * eight_bit.unit(up.queries.dtype, c.EIGHT_BIT)
    if c.ADD_TO_DQ:
        dqueries = _load_rows(grads.dq, place, rows, c.DIM).to(tl.float32) * (1.0 / dq_scale)
    else:
        dqueries = tl.zeros([c.ROWS, padded(c.DIM)], tl.float32)
    dbias = tl.zeros([c.ROWS], tl.float32)
    if grads.vectors is not None:
        copies = row_pointers(grads.vectors, place.batch, rows.token, rows.head)
        copies += offset(2 * entry, grads.vectors.slot)
        store_tile(grads.vectors, copies, rows.owned, up.queries, c.DIM)
        store_tile(grads.vectors, copies + grads.vectors.slot, rows.owned, up.dresults, c.V_DIM)

    for start in range(0, place.length * place.slots, c.KEYS):
        tile = _load_slots(inputs, place, start, c)
        logits, slopes = _logits(up.queries, tile, inputs, place, rows, scale, c)
        weights, dlogits = _gradient(up, logits, tile, inputs, rows, c)
        dcapped, dlogits = dlogits, dlogits * slopes
        scaled = (dlogits * (tile.k_scale * gain)).to(tile.keys.dtype)
        dqueries = tl.dot(scaled, tile.keys, dqueries, input_precision=c.PRECISION)
        if inputs.bias is not None:
            dbias += tl.sum(dcapped, 1)
        if grads.vectors is not None:
            _record(grads.coefficients, entry * width, dlogits, weights, place, rows, start, c)
        # A slot's gradient sums over every row tile, so the tiles take the slots in turn.
        if grads.dkeys is not None and start // c.KEYS % sizes.row_tiles == row_tile:
            dkeys = _over_rows(dlogits, up.queries, c)
            dvalues = _over_rows(weights, up.dresults, c)
            for turn in tl.range(1, sizes.row_tiles, num_stages=1):
                others = _rows(place, (row_tile + turn) % sizes.row_tiles, sizes, c)
                more = _upstream(grads, inputs.q, place, others, c)
                logits, slopes = _logits(more.queries, tile, inputs, place, others, scale, c)
                weights, dlogits = _gradient(more, logits, tile, inputs, others, c)
                dkeys += _over_rows(dlogits * slopes, more.queries, c)
                dvalues += _over_rows(weights, more.dresults, c)
            owned = tl.arange(0, c.KEYS) < place.length * place.slots - start
            pointers = _slot_pointers(grads.dkeys, place, start, c)
            store_tile(grads.dkeys, pointers, owned, dkeys * scale, c.DIM)
            pointers = _slot_pointers(grads.dvalues, place, start, c)
            store_tile(grads.dvalues, pointers, owned, dvalues, c.V_DIM)

    dq_rows = row_pointers(grads.dq, place.batch, rows.token, rows.head)
    store_tile(grads.dq, dq_rows, rows.owned, dqueries * dq_scale, c.DIM)
    if inputs.bias is not None:
        tl.store(grads.bias_rows + rows.index, dbias, mask=rows.owned)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    to: Results, inputs: Inputs, c: Config, scale: tl.tensor, sequences: tl.tensor,
    tokens: tl.tensor, slots: tl.tensor, chunk: tl.tensor, kv_heads: tl.tensor, group: tl.tensor,
    row_tiles: tl.tensor, queue: tl.tensor, jobs: tl.tensor, sms: tl.tensor,
) -> None:  # fmt: skip
    """Does one job, or with a `queue`, one after another, as `overlap` describes."""
    sizes = _Sizes(sequences, tokens, slots, chunk, kv_heads, group, row_tiles, scale)
    # Unless it is rebuilt, Triton 3.6 loses the constants inside a nested tuple in a branch.
    to, inputs = Results(*to), Inputs(*inputs)
    if queue is None:
        _forward(tl.program_id(0), to, inputs, sizes, c)
    elif overlap.may_work(queue, sms, c.ON_A_GPU):
        job = overlap.next_job(queue)
        while job < jobs:
            upcoming = overlap.next_job(queue)
            # A loop of one turn keeps the compiler from hoisting a job's set-up into registers.
            for each in tl.range(job, tl.minimum(job + 1, jobs), num_stages=1, disable_licm=True):
                _forward(each, to, inputs, sizes, c)
            job = upcoming


@triton.jit(do_not_specialize=[*_SIZES, "entry", "width"])
def backward(
    grads: Grads, entry: tl.tensor, width: tl.tensor,
    inputs: Inputs, c: Config, scale: tl.tensor, sequences: tl.tensor,
    tokens: tl.tensor, slots: tl.tensor, chunk: tl.tensor, kv_heads: tl.tensor, group: tl.tensor,
    row_tiles: tl.tensor, queue: tl.tensor, jobs: tl.tensor, sms: tl.tensor,
) -> None:  # fmt: skip
    """Takes its jobs as `forward` does."""
    sizes = _Sizes(sequences, tokens, slots, chunk, kv_heads, group, row_tiles, scale)
    grads, inputs = Grads(*grads), Inputs(*inputs)
    if queue is None:
        _backward(tl.program_id(0), grads, inputs, entry, width, sizes, c)
    elif overlap.may_work(queue, sms, c.ON_A_GPU):
        job = overlap.next_job(queue)
        while job < jobs:
            upcoming = overlap.next_job(queue)
            for each in tl.range(job, tl.minimum(job + 1, jobs), num_stages=1, disable_licm=True):
                _backward(each, grads, inputs, entry, width, sizes, c)
            job = upcoming

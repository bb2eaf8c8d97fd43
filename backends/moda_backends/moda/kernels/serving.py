"""All that a serving engine's layer does after its own attention kernel, in one launch.

It adds the sinks and the slots, applies the gate, and writes the layer's own slot. In decoding, a
launch costs more than its work, and the rest of the time goes to waiting for memory. So every load
starts before the first is used. A program has one token's PACK KV heads, as in `depth`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.triton_common import softmax
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import (
    View,
    load_tile,
    offset,
    padded,
    row_pointers,
    store_tile,
)


class Config(NamedTuple):
    """Each is a `tl.constexpr`."""

    KV_HEADS: Any
    GROUP: Any
    DIM: Any
    PACK: Any
    ROWS: Any
    KEYS: Any
    PRECISION: Any
    PER_TOKEN: Any  # The bias and the gate are [tokens, heads], not [heads].


@triton.jit
def _slot_cells(first: tl.tensor, column: tl.tensor, c: Config) -> tl.tensor:
    """The keys' cells. Columns take the pack's heads in turn."""
    rows = first + (column // c.PACK * 2 * c.KV_HEADS + column % c.PACK) * c.DIM
    return rows[:, None] + tl.arange(0, padded(c.DIM))[None, :]


@triton.jit
def _load_slots(
    first: tl.tensor, start: tl.tensor, columns: tl.tensor, c: Config
) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, c.KEYS)
    cells = _slot_cells(first, column, c) + start // c.PACK * (2 * c.KV_HEADS * c.DIM)
    live = (column < columns - start)[:, None] & (tl.arange(0, padded(c.DIM)) < c.DIM)[None, :]
    return tl.load(cells, live, 0.0), tl.load(cells + c.KV_HEADS * c.DIM, live, 0.0)


@triton.jit
def _step(
    state: "softmax.State", queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    member: tl.tensor, left: tl.tensor, scale: tl.tensor, cap: tl.tensor, c: Config,
) -> "softmax.State":  # fmt: skip
    logits = tl.dot(queries, tl.trans(keys), input_precision=c.PRECISION) * (scale * LOG2_E)
    if cap is not None:
        logits, _ = softmax.capped(logits, cap)
    column = tl.arange(0, c.KEYS)[None, :]
    logits = tl.where((column < left) & (column % c.PACK == member[:, None]), logits, float("-inf"))
    return softmax.step(*state, logits, 1.0, values, c.PRECISION)


@triton.jit(do_not_specialize=["tokens", "count", "readable", "writes"])
def step(
    out: View, lse: tl.tensor, q: View, k: View, v: View, slots: tl.tensor, sinks: tl.tensor,
    bias: tl.tensor, gate: tl.tensor, scale: tl.tensor, cap: tl.tensor, tokens: tl.tensor,
    count: tl.tensor, readable: tl.tensor, writes: tl.tensor, c: Config,
) -> None:  # fmt: skip
    """`slots` is [tokens, count, 2, Hkv, D]. The layer's own goes after the `readable` ones."""
    PACKS: tl.constexpr = c.KV_HEADS // c.PACK
    TILES: tl.constexpr = (c.GROUP * c.PACK + c.ROWS - 1) // c.ROWS
    job, row_tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    token, kv_head = job // PACKS, job % PACKS * c.PACK
    row, own = row_tile * c.ROWS + tl.arange(0, c.ROWS), tl.arange(0, c.PACK)
    head, live = kv_head * c.GROUP + row, row < c.GROUP * c.PACK
    first = slots + (offset(token, count) * 2 * c.KV_HEADS + kv_head) * c.DIM
    columns, stores = readable * c.PACK, own < tl.where(row_tile == 0, writes * c.PACK, 0)

    keys, values = _load_slots(first, 0, columns, c)
    queries = load_tile(q, row_pointers(q, 0, token, head), live, c.DIM)
    results = row_pointers(out, 0, token, head)
    before = load_tile(out, results, live, c.DIM)
    of_keys = tl.load(lse + offset(head, tokens) + token, live, 0.0)
    place = offset(token, c.KV_HEADS * c.GROUP) + head if c.PER_TOKEN else head
    raised = 0.0 if bias is None else tl.load(bias + place, live, 0.0).to(tl.float32)
    share = 1.0 if gate is None else tl.load(gate + place, live, 0.0).to(tl.float32)
    own_key = load_tile(k, row_pointers(k, 0, token, kv_head + own), stores, c.DIM)
    own_value = load_tile(v, row_pointers(v, 0, token, kv_head + own), stores, c.DIM)
    cells = _slot_cells(first, own, c) + readable * (2 * c.KV_HEADS * c.DIM)
    stores = stores[:, None] & (tl.arange(0, padded(c.DIM)) < c.DIM)[None, :]
    tl.store(cells, own_key, stores)
    tl.store(cells + c.KV_HEADS * c.DIM, own_value, stores)

    state = softmax.start(c.ROWS, padded(c.DIM))
    state = _step(state, queries, keys, values, row // c.GROUP, columns, scale, cap, c)
    for start in range(c.KEYS, columns, c.KEYS):
        keys, values = _load_slots(first, start, columns, c)
        state = _step(state, queries, keys, values, row // c.GROUP, columns - start, scale, cap, c)
    depth, of_slots = softmax.finish(*state)

    # A row that only pads a CUDA graph has any lse. It must not gain a NaN, which could spread
    # through a scale that fp8 takes over all rows. A real row whose lse is NaN has NaN in out.
    of_keys, kept = tl.where(tl.abs(of_keys) < float("inf"), of_keys, 0.0), 1.0
    if sinks is not None:
        odds = tl.load(sinks + head, live, 0.0).to(tl.float32) - of_keys
        kept = tl.sigmoid(-odds)
        of_keys += tl.maximum(odds, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(odds)))
    share *= tl.sigmoid(of_slots + raised - of_keys)
    result = before.to(tl.float32) * (kept * (1.0 - share))[:, None] + depth * share[:, None]
    store_tile(out, results, live, result, c.DIM)


@triton.jit(do_not_specialize=["count", "page"])
def write_cache(
    keys: View, values: View, k: View, v: View, places: tl.tensor, count: tl.tensor,
    page: tl.tensor, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head, live = row // KV_HEADS, row % KV_HEADS, row < count
    place = tl.load(places + token, live, -1)
    key = load_tile(k, row_pointers(k, 0, token, head), live, DIM)
    value = load_tile(v, row_pointers(v, 0, token, head), live, DIM)
    number, within = place.to(tl.int32) // page, place.to(tl.int32) % page
    store_tile(keys, row_pointers(keys, number, within, head), place >= 0, key, DIM)
    store_tile(values, row_pointers(values, number, within, head), place >= 0, value, DIM)

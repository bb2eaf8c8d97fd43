"""One new token's attention, over its keys and its slots, and the write of its own slot."""

import triton
import triton.language as tl

from moda_backends.triton_common import softmax
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import (
    SlotView,
    View,
    load_tile,
    offset,
    padded,
    row_pointers,
    store_tile,
)

_CLEARED = tl.constexpr(1024)  # elements at a time


@triton.jit
def _index_of(slot: tl.tensor, depth_k: SlotView) -> tl.tensor:
    """From its address. As an argument, it would give each layer its own cached launch."""
    distance = slot.to(tl.int64) - depth_k.base.to(tl.int64)
    itemsize: tl.constexpr = slot.dtype.element_ty.primitive_bitwidth // 8
    return (distance // itemsize // depth_k.slot).to(tl.int32)


@triton.jit(do_not_specialize=["first", "keys", "capacity"])
def attend(
    out: View, handle: tl.tensor, q: View, k: View, v: View, depth_k: SlotView, depth_v: SlotView,
    newest: tl.tensor, kv_start: tl.tensor, key_mask: tl.tensor, bias: tl.tensor, gate: tl.tensor,
    first: tl.tensor, keys: tl.tensor, capacity: tl.tensor, kv_heads: tl.tensor, group: tl.tensor,
    scale: tl.tensor, DIM: tl.constexpr, V_DIM: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one sample's KV head. With a `handle` to clear, `newest` is its own slot."""
    batch, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    heads, live = kv_head * group + tl.arange(0, ROWS), tl.arange(0, ROWS) < group
    queries = load_tile(q, row_pointers(q, batch, 0, heads), live, DIM)
    if kv_start is not None:
        first = tl.maximum(
            first, tl.minimum(tl.maximum(tl.load(kv_start + batch), 0), keys).to(tl.int32)
        )
    row_max, total, acc = softmax.start(ROWS, padded(V_DIM))
    for start in range(first, keys, KEYS):
        token = start + tl.arange(0, KEYS)
        seen = token < keys
        tile = load_tile(k, row_pointers(k, batch, token, kv_head), seen, DIM)
        values = load_tile(v, row_pointers(v, batch, token, kv_head), seen, V_DIM)
        if key_mask is not None:
            seen = tl.load(key_mask + offset(batch, keys) + token, mask=seen, other=0) != 0
        logits = tl.dot(queries, tl.trans(tile), input_precision=PRECISION)
        logits = tl.where(seen[None, :], logits, float("-inf"))
        row_max, total, acc = softmax.step(
            row_max, total, acc, logits, scale * LOG2_E, values, PRECISION
        )
    sequence, _ = softmax.finish(row_max, total, acc)

    slot_keys, slot_values = (
        row_pointers(depth_k, batch, 0, kv_head),
        row_pointers(depth_v, batch, 0, kv_head),
    )
    slots = _index_of(newest, depth_k) + (1 if handle is None else 0)
    for start in range(0, slots, ROWS):
        slot = start + tl.arange(0, ROWS)
        held = load_tile(depth_k, slot_keys + offset(slot, depth_k.slot), slot < slots, DIM)
        held_values = load_tile(
            depth_v, slot_values + offset(slot, depth_v.slot), slot < slots, V_DIM
        )
        scaled = tl.dot(queries, tl.trans(held), input_precision=PRECISION) * scale
        if bias is not None:
            scaled += tl.load(bias + heads, mask=live, other=0.0).to(tl.float32)[:, None]
        scaled = tl.where(slot[None, :] < slots, scaled, float("-inf"))
        row_max, total, acc = softmax.step(
            row_max, total, acc, scaled, LOG2_E, held_values, PRECISION
        )
    result, _ = softmax.finish(row_max, total, acc)
    if gate is not None:
        share = tl.load(gate + heads, mask=live, other=0.0).to(tl.float32)[:, None]
        result = sequence + share * (result - sequence)
    store_tile(out, row_pointers(out, batch, 0, heads), live, result, V_DIM)

    if handle is not None:
        one = tl.arange(0, 1)
        own_key = load_tile(k, row_pointers(k, batch, keys - 1 + one, kv_head), one == 0, DIM)
        own_value = load_tile(v, row_pointers(v, batch, keys - 1 + one, kv_head), one == 0, V_DIM)
        store_tile(depth_k, slot_keys + offset(slots + one, depth_k.slot), one == 0, own_key, DIM)
        store_tile(
            depth_v, slot_values + offset(slots + one, depth_v.slot), one == 0, own_value, V_DIM
        )
        size = capacity * kv_heads * V_DIM
        for start in range(tl.program_id(0) * _CLEARED, size, tl.num_programs(0) * _CLEARED):
            place = start + tl.arange(0, _CLEARED)
            tl.store(handle + place, 0.0, mask=place < size)

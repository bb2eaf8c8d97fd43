"""Writes the factors of slot gradients to a ledger, and later multiplies them out."""

import triton
import triton.language as tl

from moda_backends.triton.kernels.memory import Slots, load_tile, offset, row_pointers, store_tile


@triton.jit
def record(
    view: Slots,
    batch: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    kv_heads: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    for_keys: tl.tensor,
    for_values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Stores a tile of each half of the ledger, from `column` on."""
    corner = row_pointers(view, batch, token, kv_head) + offset(column, view.dim)
    pointers = corner + offset(row, view.slot)
    store_tile(view, pointers, live, for_keys, WIDTH)
    store_tile(view, pointers + offset(kv_heads, view.head), live, for_values, WIDTH)


@triton.jit(do_not_specialize=["filled", "earlier_slots", "tokens", "kv_heads"])
def settle(
    total: Slots,
    vectors: Slots,
    coefficients: Slots,
    filled: tl.tensor,
    slots: tl.tensor,
    earlier_slots: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each token and head of `total`. `slots` is a multiple of KEYS.

    Only the first `earlier_slots` of `total` hold a gradient to add to.
    """
    job = tl.program_id(0) // (2 * kv_heads)
    batch, token, head = job // tokens, job % tokens, tl.program_id(0) % (2 * kv_heads)
    factor = tl.where(head < kv_heads, scale, 1.0)
    row = tl.arange(0, ROWS)
    pointers = row_pointers(vectors, batch, token, head) + offset(row, vectors.slot)
    right = load_tile(vectors, pointers, row < filled, DIM)
    rows = row_pointers(coefficients, batch, token, head) + offset(row, coefficients.slot)
    for start in range(0, slots, KEYS):
        column = start + tl.arange(0, KEYS)
        left = load_tile(coefficients, rows + offset(start, coefficients.dim), row < filled, KEYS)
        targets = row_pointers(total, batch, token, head) + offset(column, total.slot)
        earlier = load_tile(total, targets, column < earlier_slots, DIM)
        share = tl.dot(tl.trans(left), right, input_precision=PRECISION)
        store_tile(total, targets, column < slots, earlier.to(tl.float32) + share * factor, DIM)

"""Multiplies out a ledger's factors, for all the slots at once."""

import triton
import triton.language as tl

from moda_backends.triton_common.views import SlotView, row_pointers


@triton.jit
def _cells(
    view: SlotView,
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    """The keys of a view whose slots are keys and values in turn.

    A token's cells lie together, so 32 bits place them. In 64, that was most of the kernel's work.
    """
    return row_pointers(view, batch, token, 0) + (2 * slot * view.slot + head * view.head + dim)


@triton.jit(do_not_specialize=["first_row", "entries", "width", "slots", "tokens", "heads"])
def settle(
    total: SlotView, base: SlotView, vectors: SlotView, coefficients: SlotView,
    first_row: tl.tensor, entries: tl.tensor, width: tl.tensor, GROUP: tl.constexpr,
    scale: tl.tensor, slots: tl.tensor, tokens: tl.tensor, heads: tl.tensor, DIM: tl.constexpr,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr, ONE_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `base`, which may be None or `total`, plus the share of ROWS of the ledger's rows.

    A row is one query head of a group, in one entry. A program takes COLUMNS channels of a token's
    HEADS neighbouring KV heads, a warp for each, because their coefficients share cache lines.
    """
    job, part = tl.program_id(0) // tl.cdiv(DIM, COLUMNS), tl.program_id(0) % tl.cdiv(DIM, COLUMNS)
    batch, token = job // (heads // HEADS) // tokens, job // (heads // HEADS) % tokens
    head = job % (heads // HEADS) * HEADS + tl.arange(0, HEADS)[:, None, None]
    dim = part * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    in_head = dim < DIM if DIM % COLUMNS else tl.full([1, 1, COLUMNS], True, tl.int1)

    row = first_row + tl.arange(0, ROWS)[None, :, None]
    cells = _cells(vectors, batch, token, head * GROUP + row % GROUP, row // GROUP, dim)
    queries = tl.load(cells, mask=(row < entries * GROUP) & in_head, other=0.0)
    douts = tl.load(cells + vectors.slot, mask=(row < entries * GROUP) & in_head, other=0.0)

    across = first_row + tl.arange(0, ROWS)[None, None, :]
    corner = tl.multiple_of(row_pointers(coefficients, batch, token, 0), 4)
    # Without a loop, every load can be under way at once.
    for start in range(0, SLOTS if ONE_TILE else slots, SLOTS):
        slot = start + tl.arange(0, SLOTS)[None, :, None]
        pair = ((across // GROUP * width + slot) * heads + head) * GROUP + across % GROUP
        both = corner + (2 * pair[:, :, :, None] + tl.arange(0, 2)[None, None, None, :])
        written = (slot < slots) & (across < entries * GROUP)
        dlogits, weights = tl.split(tl.load(both, mask=written[:, :, :, None], other=0.0))
        live = (slot < slots) & in_head
        if base is not None:
            sources = _cells(base, batch, token, head, slot, dim)
            earlier = tl.load(sources, mask=live), tl.load(sources + base.slot, mask=live)
        dkeys = tl.dot(dlogits, queries, input_precision=PRECISION) * scale
        dvalues = tl.dot(weights, douts, input_precision=PRECISION)
        if base is not None:
            dkeys, dvalues = dkeys + earlier[0], dvalues + earlier[1]
        targets = _cells(total, batch, token, head, slot, dim)
        tl.store(targets, dkeys.to(queries.dtype), mask=live)
        tl.store(targets + total.slot, dvalues.to(queries.dtype), mask=live)

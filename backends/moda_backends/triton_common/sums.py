"""Plans, and the float32 sums that the one-pass backward adds its gradients to.

A plan starts with its queue's counter. Then each tile has a record: its `Place`, and what its
operator needs. Sums lie as [head, tile, block], where a block is 64 x 64 elements in the order in
which a group of warps holds them, so that no two of its threads write to one bank of shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moda_backends.triton_common.views import View, offset, row_pointers, store_block

RECORD = tl.constexpr(32)  # integers
SIDE = tl.constexpr(64)
BLOCK = tl.constexpr(SIDE * SIDE)


class Place(NamedTuple):
    """A tile writes its tokens from `first` that are before `own_end`.

    It is loaded from `shift` tokens later, and the zeros at its end stand for those tokens.
    """

    batch: tl.tensor
    first: tl.tensor
    own_end: tl.tensor
    shift: tl.tensor


@triton.jit
def _after_place(plan: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return plan + offset(tile + 1, RECORD) + 4


@triton.jit
def read(plan: tl.tensor, tile: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Fields count from after the place. Those that go unused are never loaded."""
    fields = ()
    for index in tl.static_range(FIRST, FIRST + COUNT):
        fields += (tl.load(_after_place(plan, tile) + index),)
    return fields


@triton.jit
def place_of(plan: tl.tensor, tile: tl.tensor) -> Place:
    return Place(*read(plan, tile, -4, 4))


@triton.jit
def write(plan: tl.tensor, tile: tl.tensor, place: Place, rest: tl.tuple) -> None:
    tl.store(plan, 0, tile == 0)
    for index in tl.static_range(4):
        tl.store(_after_place(plan, tile) - 4 + index, place[index])
    for index in tl.static_range(len(rest)):
        tl.store(_after_place(plan, tile) + index, rest[index])


@triton.jit
def tokens_of(place: Place, row: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    return place.first + ((row + place.shift) & (TOKENS - 1))


@triton.jit
def clear(sums: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.store(sums + offset(index, SIZE) + tl.arange(0, SIZE), 0.0)


@triton.jit
def as_held(block: tl.tensor) -> tl.tensor:
    """Row 16 w + 8 h + r and column 8 j + 2 c + e go to [j, w, r, c, h, e]."""
    return block.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([16, 256])


@triton.jit(do_not_specialize=["tiles", "heads", "stride", "skipped"])
def finish(
    gradient: View, sums: tl.tensor, plan: tl.tensor, scale: tl.tensor, tiles: tl.tensor,
    heads: tl.tensor, stride: tl.tensor, skipped: tl.tensor, TOKENS: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds one block. A tile has `stride` blocks, and `skipped` of them come before these."""
    ACROSS: tl.constexpr = WIDTH // SIDE
    BLOCKS: tl.constexpr = TOKENS // SIDE * ACROSS
    part, job = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    tile, head = job // heads, job % heads
    place, column = place_of(plan, tile), part % ACROSS * SIDE
    if (place.first >= place.own_end) | (column >= DIM):
        return
    index = offset(head * tiles + tile, stride) + skipped + part
    block = tl.load(sums + index * BLOCK + tl.arange(0, BLOCK))
    block = block.reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([SIDE, SIDE])
    token = tokens_of(place, part // ACROSS * SIDE + tl.arange(0, SIDE), TOKENS)
    rows = row_pointers(gradient, place.batch, token, head)
    store_block(gradient, rows, token < place.own_end, column, block * scale, DIM)

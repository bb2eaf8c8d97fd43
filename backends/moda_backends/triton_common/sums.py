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
    fields = ()  # type: tl.tuple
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


@triton.jit
def _round(
    number: tl.tensor, gradient: View, sums: tl.tensor, plan: tl.tensor, scale: tl.tensor,
    tiles: tl.tensor, heads: tl.tensor, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, SHARING: tl.constexpr,
) -> None:  # fmt: skip
    """One block. So many gradients are SHARING these sums, and take each tile's blocks in turn."""
    ACROSS: tl.constexpr = WIDTH // SIDE
    BLOCKS: tl.constexpr = TOKENS // SIDE * ACROSS
    part, tile, head = number % BLOCKS, number // BLOCKS // heads, number // BLOCKS % heads
    place, column = place_of(plan, tile), part % ACROSS * SIDE
    if (place.first < place.own_end) & (column < DIM):
        index = offset(head * tiles + tile, SHARING * BLOCKS) + part
        block = tl.load(sums + index * BLOCK + tl.arange(0, BLOCK))
        block = block.reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([SIDE, SIDE])
        token = tokens_of(place, part // ACROSS * SIDE + tl.arange(0, SIDE), TOKENS)
        rows = row_pointers(gradient, place.batch, token, head)
        store_block(gradient, rows, token < place.own_end, column, block * scale, DIM)


@triton.jit(do_not_specialize=["q_tiles", "k_tiles", "heads", "kv_heads"])
def finish(
    dq: View, dk: View, dv: View, sums: tl.tensor, query_plan: tl.tensor, key_plan: tl.tensor,
    scale: tl.tensor, dv_scale: tl.tensor, q_tiles: tl.tensor, k_tiles: tl.tensor, heads: tl.tensor,
    kv_heads: tl.tensor, STEP: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each block of the sums: dq's, then any of dk and dv."""
    number, of_dq = tl.program_id(0), heads * q_tiles * (STEP * WIDTH // BLOCK)
    if number < of_dq:
        _round(number, dq, sums, query_plan, scale, q_tiles, heads, STEP, WIDTH, DIM, 1)
    elif dk is not None:
        of_dk, rest = kv_heads * k_tiles * (KEYS * WIDTH // BLOCK), number - of_dq
        first = sums + offset(of_dq, BLOCK)
        if rest < of_dk:
            _round(rest, dk, first, key_plan, scale, k_tiles, kv_heads, KEYS, WIDTH, DIM, 2)
        else:
            second, last = first + KEYS * WIDTH, rest - of_dk
            _round(last, dv, second, key_plan, dv_scale, k_tiles, kv_heads, KEYS, WIDTH, V_DIM, 2)

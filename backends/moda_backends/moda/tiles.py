"""Tile sizes for MoDA's depth and fused kernels, and how its work is split."""

import functools
from typing import Literal

from moda_backends.core.gpu import Gpu
from moda_backends.core.tensors import power_of_two
from moda_backends.triton_common.tiles import (
    MIN_TILE,
    Tiles,
    width,
)

DepthKernel = Literal["forward", "backward"]

MAX_PARTS = 64
# With the depth part in the same kernel: for Hopper, 16 bits and heads up to this size.
FUSED_HEAD_SIZE = 64
FUSED_FORWARD, FUSED_BACKWARD = Tiles(64, 64, 4, 3, 128), Tiles(64, 64, 4, 3, 168)
HOPPER_QUERIES = 8  # in a job of the depth kernels for Hopper
# By the heads' width, for the sequence kernels for Hopper: consumers, stages and mean registers.
# Narrow heads spend longer on exponentials than on products, which takes a third consumer to hide.
HOPPER_FORWARD = {64: (3, 8, 128), 128: (2, 4, 168)}
# The shortest sequences at which they beat the portable ones. One pass must earn its sums' bytes.
LEAST_FOR_HOPPER, LEAST_FOR_ONE_PASS = {64: 512, 128: 64}, {64: 2560, 128: 768}


@functools.cache
def depth_tiles(only_reads: bool, itemsize: int, head_size: int, rows: int) -> Tiles:
    """`rows` is the number of queries that share their slots. These fit every device."""
    row_bytes = width(head_size) * itemsize
    # Only the slots' gradients sum over rows, which is where tl.dot needs a full tile.
    least = 4 if only_reads else MIN_TILE
    rows = max(least, min(power_of_two(rows), max(MIN_TILE, 8192 // row_bytes)))
    # Tile bytes that a warp's registers can hold without spilling.
    warps = rows * row_bytes // (8192 if only_reads else 4096)
    stages = 1 if itemsize == 4 else 3 if row_bytes <= 256 and rows <= MIN_TILE else 2
    if only_reads and stages == 3 and row_bytes <= 128 and rows == MIN_TILE:
        stages = 4  # Registers leave room for few warps, so each keeps more bytes in flight.
    # A taller tile is bound by arithmetic, and wants a warp for every 16 rows.
    return Tiles(rows, MIN_TILE, max(1, warps, rows // MIN_TILE), stages)


def heads_to_pack(kv_heads: int, group: int) -> int:
    """KV heads for one program of the depth kernels: their queries fit the least tile."""
    return min(kv_heads & -kv_heads, max(1, MIN_TILE // power_of_two(group)))


def serving_tiles(
    tokens: int, kv_heads: int, group: int, head_size: int, slots: int, gpu: Gpu
) -> tuple[int, Tiles]:
    """KV heads for one program, and its tiles. The shortest steps take all their slots at once."""
    programs_per_sm = tokens * kv_heads / gpu.sms
    pack = heads_to_pack(kv_heads, group) if programs_per_sm > 32 else 1
    rows = min(max(4, power_of_two(pack * group)), MIN_TILE)
    if programs_per_sm <= 2:
        return pack, Tiles(rows, min(max(MIN_TILE, power_of_two(slots)), 64), 4, 1)
    return pack, Tiles(rows, MIN_TILE, max(1, width(head_size) // 128), 2)


def fits_hopper_depth(itemsize: int, group: int, dim: int, v_dim: int) -> bool:
    return itemsize == 2 and group <= HOPPER_QUERIES and dim == v_dim <= 128 and dim % 8 == 0


def hopper_depth_tile(writes: bool, kv_heads: int, group: int, head_size: int) -> tuple[int, int]:
    """KV heads, and slots of each. Keys of 4 KiB let a dozen warps share an SM.

    More heads share a job's set-up, which is worth a larger tile unless gradients need room too.
    """
    keys = 2048 // width(head_size)
    most = min(HOPPER_QUERIES // power_of_two(group), keys // 8 if writes else 4)
    pack = min(kv_heads & -kv_heads, most)
    return pack, max(8, keys // pack)


def heads_per_tile(group: int, rows: int) -> int:
    """The most heads of a group that a tile can hold with none of its rows wasted."""
    return min(group & -group, rows)


def hopper_heads(group: int) -> int:
    """In a tile of the forward for Hopper. A bulk copy needs at least 8 tokens of each."""
    return heads_per_tile(group, 8)


def parts_to_fill(programs: int, steps: int, per_sm: int, gpu: Gpu) -> int:
    """How many ways to split each program's loop of `steps`, so that no SM idles."""
    return max(1, min(per_sm * gpu.sms // programs, steps // 4, MAX_PARTS))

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
FUSED_KEYS = 4096  # Over more keys, the fused kernels' small tiles lose more than fusing saves.
FUSED_THIN_GROUP = 2  # Groups this small waste most of a depth tile, so they fuse at any length.
# The most that a job of the depth kernels for Hopper can take.
HOPPER_QUERIES, HOPPER_HEAD_SIZE = 8, 128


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


def heads_per_tile(group: int, rows: int) -> int:
    """The most heads of a group that a tile can hold with none of its rows wasted."""
    return min(group & -group, rows)


def parts_to_fill(programs: int, steps: int, per_sm: int, gpu: Gpu) -> int:
    """How many ways to split each program's loop of `steps`, so that no SM idles."""
    return max(1, min(per_sm * gpu.sms // programs, steps // 4, MAX_PARTS))

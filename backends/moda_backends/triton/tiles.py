"""Tile sizes, as plain functions of the shapes and the device. Nothing is tuned at run time.

The Hopper figures were timed on an H100 or H200, most with `benchmarks/sweep_tiles.py`. Other
devices get cautious ones.
"""

import functools
from typing import Literal, NamedTuple

from moda_backends.gpu import Gpu

SequenceKernel = Literal["forward", "backward_queries", "backward_keys"]
DepthKernel = Literal["forward", "backward"]
GLAKernel = Literal["prepare", "scan", "scan_both_ways", "backward", "step"]

MIN_TILE = 16  # the shortest sum that tl.dot accepts
MAX_PARTS = 64


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets one more block share a processor


class GLATiles(NamedTuple):
    chunk: int  # tokens; the same in all of a call's kernels
    keys: int  # channels
    values: int
    warps: int
    stages: int


# For 16-bit inputs, by the widest head each serves.
_HOPPER: dict[SequenceKernel, dict[int, Tiles]] = {
    "forward": {
        64: Tiles(128, 64, 8, 3, 128),
        128: Tiles(128, 64, 8, 2, 128),
        256: Tiles(128, 64, 8, 2),
    },
    "backward_queries": {
        64: Tiles(128, 64, 8, 4, 128),
        128: Tiles(128, 32, 8, 3, 128),
        256: Tiles(128, 32, 8, 3),
    },
    "backward_keys": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(64, 128, 8, 3),
        256: Tiles(64, 64, 8, 2),
    },
}
_HSTU_HOPPER: dict[SequenceKernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(64, 64, 4, 3, 128), 128: Tiles(64, 32, 4, 3)},
    "backward_queries": {64: Tiles(64, 32, 4, 3, 128), 128: Tiles(64, 32, 4, 3)},
    "backward_keys": {64: Tiles(64, 64, 4, 3, 168), 128: Tiles(32, 64, 4, 3)},
}
_CAUTIOUS: dict[SequenceKernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 32, 8, 3), 256: Tiles(64, 32, 4, 2)},
    "backward_queries": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(64, 32, 4, 3),
        256: Tiles(32, 32, 4, 2),
    },
    "backward_keys": {
        64: Tiles(32, 64, 4, 3),
        128: Tiles(32, 64, 4, 2),
        256: Tiles(32, 32, 8, 2),
    },
}
# For bfloat16, with a gate for each channel or not.
_GLA_HOPPER: dict[tuple[GLAKernel, bool], GLATiles] = {
    ("prepare", True): GLATiles(64, 32, 64, 4, 2),
    ("scan", True): GLATiles(64, 128, 64, 4, 3),
    ("scan", False): GLATiles(64, 128, 64, 4, 3),
    ("scan_both_ways", True): GLATiles(64, 128, 64, 4, 2),
    ("scan_both_ways", False): GLATiles(64, 128, 64, 4, 2),
    ("backward", True): GLATiles(64, 32, 128, 4, 1),
    ("backward", False): GLATiles(64, 32, 128, 4, 1),
}
# With the depth part in the same kernel: for Hopper, 16 bits and heads up to this size.
FUSED_HEAD_SIZE = 64
FUSED_FORWARD, FUSED_BACKWARD = Tiles(64, 64, 4, 3, 128), Tiles(64, 64, 4, 3, 168)
FUSED_KEYS = 4096  # Over more, the smaller tile mostly loses more than fusing saves.
FUSED_THIN_GROUP = 2  # Up to this, the depth kernel's own forward is slower still.
_FLOAT32 = {64: Tiles(32, 32, 4, 2), 128: Tiles(32, 32, 4, 2), 256: Tiles(16, 16, 4, 1)}


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _width(head_size: int) -> int:
    return max(64, power_of_two(head_size))


@functools.cache
def sequence_tiles(kernel: SequenceKernel, itemsize: int, head_size: int, gpu: Gpu) -> Tiles:
    width = _width(head_size)
    if itemsize == 4:
        tiles = _FLOAT32[width]
    else:
        tiles = (_HOPPER if gpu.capability == 90 else _CAUTIOUS)[kernel][width]
    return tiles if gpu.shared_memory >= 96 * 1024 else tiles._replace(stages=1)


def decode_tiles(itemsize: int, head_size: int, gpu: Gpu) -> Tiles:
    """For a forward whose query rows all fit in the smallest tile: it only streams the keys."""
    keys = min(64, 16 * 1024 // (_width(head_size) * itemsize))
    return Tiles(MIN_TILE, keys, 4, 3 if gpu.shared_memory >= 128 * 1024 else 2)


@functools.cache
def hstu_tiles(
    kernel: SequenceKernel, itemsize: int, head_size: int, few_queries: bool, gpu: Gpu
) -> Tiles:
    """With `few_queries`, each sequence's fit in the smallest tile."""
    if kernel == "forward" and few_queries:
        return decode_tiles(itemsize, head_size, gpu)
    if itemsize == 2 and gpu.capability == 90 and head_size <= 128:
        return _HSTU_HOPPER[kernel][_width(head_size)]
    return sequence_tiles(kernel, itemsize, head_size, gpu)


@functools.cache
def depth_tiles(
    kernel: DepthKernel, itemsize: int, head_size: int, rows: int, addends: bool = False
) -> Tiles:
    """`rows` is the number of queries that share their slots. These fit every device."""
    row_bytes = _width(head_size) * itemsize
    # Only the backward sums over rows, which is where tl.dot needs a full tile.
    least = 4 if kernel == "forward" else MIN_TILE
    rows = max(least, min(power_of_two(rows), max(MIN_TILE, 8192 // row_bytes)))
    # Tile bytes that a warp's registers can hold without spilling.
    warps = rows * row_bytes // (8192 if kernel == "forward" else 2048 if addends else 4096)
    stages = 1 if itemsize == 4 else 3 if row_bytes <= 256 and rows <= MIN_TILE else 2
    # A taller tile is bound by arithmetic, and wants a warp for every 16 rows.
    return Tiles(rows, MIN_TILE, max(1, warps, rows // MIN_TILE), stages)


@functools.cache
def gla_tiles(
    kernel: GLAKernel, bfloat16: bool, per_channel: bool, dim: int, v_dim: int, gpu: Gpu
) -> GLATiles:
    if kernel == "step":
        tiles = GLATiles(1, 64, 32, 4, 1)
    elif bfloat16 and gpu.capability == 90:
        tiles = _GLA_HOPPER[kernel, per_channel]
    else:
        keys = 64 if kernel.startswith("scan") else 32
        tiles = GLATiles(64, keys, 64, 4, 2) if bfloat16 else GLATiles(32, keys, 32, 4, 2)
    keys, values = (max(MIN_TILE, power_of_two(x)) for x in (dim, v_dim))
    return tiles._replace(keys=min(tiles.keys, keys), values=min(tiles.values, values))


def heads_to_pack(kv_heads: int, group: int) -> int:
    """KV heads for one program of the depth kernels: their queries fit the least tile."""
    return min(kv_heads & -kv_heads, max(1, MIN_TILE // power_of_two(group)))


def head_rows(head_size: int) -> int:
    """Heads that one program normalises and rotates."""
    return 2048 // _width(head_size)


def heads_per_tile(group: int, rows: int) -> int:
    """The most heads of a group that a tile can hold with none of its rows wasted."""
    return min(group & -group, rows)


def parts_to_fill(programs: int, steps: int, per_processor: int, gpu: Gpu) -> int:
    """How many ways to split each program's loop of `steps`, so that no processor idles."""
    return max(1, min(per_processor * gpu.processors // programs, steps // 4, MAX_PARTS))

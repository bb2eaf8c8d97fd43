"""Tile sizes, as plain functions of the shapes and the device. Nothing is tuned at run time.

The Hopper figures come from `benchmarks/sweep_tiles.py`. Other devices get cautious ones.
"""

from typing import Literal, NamedTuple

from moda_backends.gpu import Gpu

SequenceKernel = Literal["forward", "backward_queries", "backward_keys"]
DepthKernel = Literal["forward", "backward"]

MIN_TILE = 16  # the least that tl.dot accepts
MAX_PARTS = 64


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets one more block share a processor


# For 16-bit inputs, by the widest head each serves.
_HOPPER: dict[SequenceKernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 64, 8, 2)},
    "backward_queries": {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(128, 32, 8, 2),
    },
    "backward_keys": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(64, 128, 8, 3),
        256: Tiles(32, 64, 8, 2),
    },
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
_FLOAT32 = {64: Tiles(32, 32, 4, 2), 128: Tiles(32, 32, 4, 2), 256: Tiles(16, 16, 4, 1)}


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _width(head_size: int) -> int:
    return max(64, power_of_two(head_size))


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


def depth_tiles(kernel: DepthKernel, itemsize: int, head_size: int, rows: int) -> Tiles:
    """`rows` is the number of queries that share their slots. These fit every device."""
    width = _width(head_size) * itemsize // 2
    rows = max(MIN_TILE, min(power_of_two(rows), 64 * 64 // width))
    keys = 32 if kernel == "forward" and width == 64 else MIN_TILE
    warps = min(4, rows * width // (16 * (128 if kernel == "forward" else 64)))
    return Tiles(rows, keys, max(1, warps), 2 if itemsize == 2 else 1)


def heads_per_tile(group: int, rows: int) -> int:
    """The most heads of a group that a tile can hold with none of its rows wasted."""
    return min(group & -group, rows)


def parts_to_fill(programs: int, steps: int, per_processor: int, gpu: Gpu) -> int:
    """How many ways to split each program's loop of `steps`, so that no processor idles."""
    return max(1, min(per_processor * gpu.processors // programs, steps // 4, MAX_PARTS))

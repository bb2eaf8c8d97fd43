"""Tile sizes, as plain functions of the shapes and the device. Nothing is tuned at run time.

The Hopper figures were timed on an H100 or H200, most with `benchmarks/sweep_tiles.py`. Other
devices get cautious ones.
"""

import functools
from typing import Literal, NamedTuple

from moda_backends.core.gpu import Gpu
from moda_backends.core.tensors import power_of_two

SequenceKernel = Literal["forward", "backward_queries", "backward_keys"]

MIN_TILE = 16  # the shortest sum that tl.dot accepts


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets one more block share an SM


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
# Triton 3.9 puts a fence before each product, which smaller blocks hide better in the forward.
_FENCED_FORWARD = {64: Tiles(64, 64, 4, 3, 128), 128: Tiles(64, 64, 4, 3)}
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


def width(head_size: int) -> int:
    """The head size that a table lists tiles for."""
    return max(64, power_of_two(head_size))


@functools.cache
def sequence_tiles(
    kernel: SequenceKernel, itemsize: int, head_size: int, gpu: Gpu, triton: tuple[int, ...] = ()
) -> Tiles:
    if itemsize == 4:
        tiles = _FLOAT32[width(head_size)]
    elif gpu.capability == 90 and triton >= (3, 9) and kernel == "forward" and head_size <= 128:
        tiles = _FENCED_FORWARD[width(head_size)]
    else:
        tiles = (_HOPPER if gpu.capability == 90 else _CAUTIOUS)[kernel][width(head_size)]
    return tiles if gpu.shared_memory >= 96 * 1024 else tiles._replace(stages=1)


def decode_tiles(itemsize: int, head_size: int, gpu: Gpu) -> Tiles:
    """For a forward whose query rows all fit in the smallest tile: it only streams the keys."""
    keys = min(64, 16 * 1024 // (width(head_size) * itemsize))
    return Tiles(MIN_TILE, keys, 4, 3 if gpu.shared_memory >= 128 * 1024 else 2)


def head_rows(head_size: int) -> int:
    """Heads for one program of a kernel that only passes over them once."""
    return 2048 // width(head_size)

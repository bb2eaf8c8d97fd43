"""Tile sizes for HSTU attention."""

import functools
from typing import NamedTuple

from moda_backends.core.gpu import Gpu
from moda_backends.triton_common.tiles import (
    SequenceKernel,
    Tiles,
    decode_tiles,
    sequence_tiles,
    width,
)

_HSTU_HOPPER: dict[SequenceKernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(64, 64, 4, 3, 128), 128: Tiles(64, 32, 4, 3)},
    "backward_queries": {64: Tiles(64, 32, 4, 3, 128), 128: Tiles(64, 32, 4, 3)},
    "backward_keys": {64: Tiles(64, 64, 4, 3, 168), 128: Tiles(32, 64, 4, 3)},
}


class HopperTiles(NamedTuple):
    step: int  # walked tokens
    stages: int
    in_registers: bool  # the first held tile, rather than in shared memory
    registers: int | None = None  # a cap that lets one more block share an SM


_IN_GLUON: dict[SequenceKernel, dict[int, HopperTiles]] = {
    "forward": {64: HopperTiles(64, 3, True, 128), 128: HopperTiles(64, 2, True, 168)},
    "backward_queries": {64: HopperTiles(64, 2, False, 128), 128: HopperTiles(32, 3, True, 168)},
    "backward_keys": {128: HopperTiles(64, 2, False)},  # At 64, the portable kernel is faster.
}
HOPPER_HELD = 64  # tokens: the rows of one product
# By the heads' width: the least mean length at which one pass earns its sums' bytes.
LEAST_FOR_ONE_PASS = {64: 1024, 128: 640}


def hopper_tiles(
    kernel: SequenceKernel, itemsize: int, dims: tuple[int, int], gpu: Gpu
) -> HopperTiles | None:
    """None for a call that is not for the Gluon kernel."""
    if itemsize == 2 and gpu.capability == 90 and all(32 < x <= 128 for x in dims):
        return _IN_GLUON[kernel].get(width(max(dims)))
    return None


@functools.cache
def hstu_tiles(
    kernel: SequenceKernel, itemsize: int, head_size: int, few_queries: bool, gpu: Gpu
) -> Tiles:
    """With `few_queries`, each sequence's fit in the smallest tile."""
    if few_queries:
        return decode_tiles(itemsize, head_size, gpu)
    if itemsize == 2 and gpu.capability == 90 and head_size <= 128:
        return _HSTU_HOPPER[kernel][width(head_size)]
    return sequence_tiles(kernel, itemsize, head_size, gpu)

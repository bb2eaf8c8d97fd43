"""Tile sizes for gated linear attention."""

import functools
from typing import Literal, NamedTuple

from moda_backends.core.gpu import Gpu
from moda_backends.core.tensors import power_of_two
from moda_backends.triton_common.tiles import (
    MIN_TILE,
)

GLAKernel = Literal["prepare", "scan", "scan_both_ways", "backward", "step"]


class GLATiles(NamedTuple):
    chunk: int  # tokens; `chunk_size` in all kernels but the step
    keys: int  # channels
    values: int
    warps: int
    stages: int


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


def chunk_size(bfloat16: bool) -> int:
    return 64 if bfloat16 else 32


@functools.cache
def gla_tiles(
    kernel: GLAKernel, bfloat16: bool, per_channel: bool, dim: int, v_dim: int, gpu: Gpu
) -> GLATiles:
    if kernel == "step":
        tiles = GLATiles(1, max(MIN_TILE, power_of_two(dim)), 32 if dim <= 256 else 16, 4, 1)
    elif bfloat16 and gpu.capability == 90:
        tiles = _GLA_HOPPER[kernel, per_channel]
    else:
        keys = 64 if kernel.startswith("scan") else 32
        tiles = GLATiles(chunk_size(bfloat16), keys, 64 if bfloat16 else 32, 4, 2)
    keys, values = (max(MIN_TILE, power_of_two(x)) for x in (dim, v_dim))
    return tiles._replace(keys=min(tiles.keys, keys), values=min(tiles.values, values))

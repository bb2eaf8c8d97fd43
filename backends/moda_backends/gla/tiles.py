"""Tile sizes for gated linear attention."""

import functools
from typing import Literal, NamedTuple

import torch

from moda_backends.core.gpu import Gpu
from moda_backends.core.tensors import power_of_two
from moda_backends.gla.call import GLACall
from moda_backends.triton_common.tiles import MIN_TILE

GLAKernel = Literal["prepare", "prepare_tiled", "scan", "scan_both_ways", "backward", "step"]


class GLATiles(NamedTuple):
    keys: int  # channels
    values: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets one more block share an SM


_CHANNELS = 32  # `prepare` sorts channels into kinds by the tile, so `backward` needs the same.
# For bfloat16, with a gate for each channel or not.
_GLA_HOPPER: dict[tuple[GLAKernel, bool], GLATiles] = {
    ("prepare", True): GLATiles(_CHANNELS, 64, 4, 1, 168),
    ("prepare_tiled", True): GLATiles(_CHANNELS, 64, 4, 1, 128),
    ("scan", True): GLATiles(128, 64, 4, 3),
    ("scan", False): GLATiles(128, 64, 4, 3),
    ("scan_both_ways", True): GLATiles(128, 64, 4, 2),
    ("scan_both_ways", False): GLATiles(128, 64, 4, 2),
    ("backward", True): GLATiles(_CHANNELS, 128, 4, 1),
    ("backward", False): GLATiles(32, 128, 4, 1),
}
# Rows of v, counting at least 16 heads. The scan for Hopper costs the host more, which a smaller
# call does not earn back.
LEAST_FOR_HOPPER = 2**16


def chunk_size(dtype: torch.dtype) -> int:
    """In tokens. It is no part of the tiles, since all of a call's kernels and buffers share it."""
    return 64 if dtype == torch.bfloat16 else 32


@functools.cache
def gla_tiles(
    kernel: GLAKernel, bfloat16: bool, per_channel: bool, dim: int, v_dim: int, gpu: Gpu
) -> GLATiles:
    keys, values = (max(MIN_TILE, power_of_two(x)) for x in (dim, v_dim))
    if kernel == "step":
        tiles = GLATiles(keys, 32 if dim <= 256 else 16, 4, 1)
    elif bfloat16 and gpu.capability == 90:
        tiles = _GLA_HOPPER[kernel, per_channel]
    else:
        channels = 64 if kernel.startswith("scan") else _CHANNELS
        tiles = GLATiles(channels, 64 if bfloat16 else 32, 4, 2)
    return tiles._replace(keys=min(tiles.keys, keys), values=min(tiles.values, values))


def fits_hopper(call: GLACall, backward: bool) -> bool:
    (batch, tokens, heads, v_dim), dim = call.v.shape, call.q.shape[3]
    # What a scan sums over must fit in shared memory: K, and V for dq and dk, beside dg's terms.
    fits = dim <= 256 and (not backward or v_dim <= (256 if call.g is None else 128))
    fits &= max(dim, v_dim) > 32 and dim % 8 == v_dim % 8 == 0
    is_large = batch * tokens * max(heads, 16) >= LEAST_FOR_HOPPER
    return fits and is_large and call.q.dtype == torch.bfloat16 and not call.per_channel


@functools.cache
def hopper_tiles(width: int, for_gates: bool, reverse: bool) -> tuple[int, int, int]:
    """Stages, readers and mean registers. A second reader pays only if it leaves three stages."""
    wide, narrow, decays, room = 128 * width, 128 * 64, 1280, 230_000  # bytes of shared memory
    stage = (2 + (for_gates and reverse)) * wide + (1 + for_gates) * narrow + decays
    with_one, with_two = (min(4, (room - x * (wide + narrow)) // stage) for x in (1, 2))
    return (with_two, 2, 128) if with_two >= 3 else (with_one, 1, 168)

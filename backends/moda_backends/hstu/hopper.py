"""Launches HSTU attention on the kernel that is written for Hopper."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moda_backends.hstu.call import HSTUCall
from moda_backends.hstu.kernels import hopper as kernels
from moda_backends.hstu.tiles import HOPPER_HELD, HopperTiles
from moda_backends.triton_common import bulk
from moda_backends.triton_common.launch import view
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.tiles import width


def described(rows: Tensor, step: int) -> TensorDescriptor:
    """So that copies give zeros past a sequence's end, and never its neighbour's rows.

    A copy checks only each axis's fixed size. So a sequence's rows are put last on an axis of FAR
    rows. An axis before it moves on to the sequence's end, and another FAR rows back: strides
    cannot be negative, but addresses wrap around at 64 bits.
    """
    (total, heads, dim), (token, head, _), far = rows.shape, rows.stride(), kernels.FAR.value
    shape, strides = [far + 1, total + 1, heads, far, dim], [2**64 // far - token, token, head]
    block = [1, 1, 1, step, width(dim)]
    return TensorDescriptor(rows, shape, [*strides, token, 1], block, bulk.LAYOUT)


def launch(
    programs: int, tiles: HopperTiles, call: HSTUCall, results: Any, held: Any, walked: Any,
    *args: Any, **options: Any,
) -> None:  # fmt: skip
    views = (None if x is None else view(x) for x in (*results, *held))
    args = (*views, *(described(x, tiles.step) for x in walked), *args, call.scale)
    args += (call.q.shape[2], call.v.shape[2], HOPPER_HELD, tiles.step, tiles.stages)
    start(kernels.attend, programs, *args, tiles.in_registers, maxnreg=tiles.registers, **options)

"""Launches HSTU attention on the kernel that is written for Hopper."""

from typing import Any

from moda_backends.hstu.call import HSTUCall
from moda_backends.hstu.kernels import hopper as kernels
from moda_backends.hstu.tiles import HOPPER_HELD, HopperTiles
from moda_backends.triton_common import bulk
from moda_backends.triton_common.launch import view
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.tiles import width


def launch(
    programs: int, tiles: HopperTiles, call: HSTUCall, results: Any, held: Any, walked: Any,
    *args: Any, **options: Any,
) -> None:  # fmt: skip
    views = (None if x is None else view(x) for x in (*results, *held))
    args = (
        *views,
        *(bulk.described(x, 1, tiles.step, width(x.shape[2])).tiles for x in walked),
        *args,
        call.scale,
    )
    args += (call.q.shape[2], call.v.shape[2], HOPPER_HELD, tiles.step, tiles.stages)
    start(kernels.attend, programs, *args, tiles.in_registers, maxnreg=tiles.registers, **options)

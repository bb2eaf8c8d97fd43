"""Launches HSTU attention on our kernels."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.hstu.call import HSTUCall
from moda_backends.hstu.kernels import attention as kernels
from moda_backends.hstu.kernels import schedule
from moda_backends.hstu.tiles import (
    HOPPER_HELD,
    LEAST_FOR_ONE_PASS,
    HopperTiles,
    hopper_tiles,
    hstu_tiles,
)
from moda_backends.triton_common.compiling import compiled_together
from moda_backends.triton_common.launch import (
    dense,
    head_size,
    launch,
    suits_bulk_copies,
    suits_roles,
    view,
)
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.support import has_known_gluon
from moda_backends.triton_common.tiles import MIN_TILE, SequenceKernel, Tiles, width

Plans = dict[tuple[int | None, int], Tensor]  # by `_plan`'s last two arguments
AnyTiles = Tiles | HopperTiles


def _plan(call: HSTUCall, delta: int | None, tokens_per_tile: int) -> Tensor:
    sequences, total = call.sequences, call.k.shape[0]
    tiles = (total if delta is None else sequences * delta) // tokens_per_tile + sequences + 1
    plan = call.q.new_empty(sequences + 1 + 2 * tiles, dtype=torch.int32)
    args = (plan, dense(call.seq_offsets), sequences, total, delta, tokens_per_tile)
    programs = ceil_div(sequences + 1, schedule.NEIGHBOURS.value)
    start(schedule.longest_first, programs, *args, num_warps=8)
    return plan


def _by_tanh(call: HSTUCall) -> bool:
    """NVIDIA's tanh instruction puts silu within 1e-5, which only bfloat16 cannot tell apart."""
    return call.q.dtype == torch.bfloat16 and describe(call.q.device).capability > 0


def _rule(call: HSTUCall) -> tuple[int, ...]:
    lengths = (call.contextual_seq_len, call.window, call.min_full_attn_seq_len)
    return *(min(x, call.k.shape[0] + 1) for x in lengths), int(call.causal)


def _schedule(
    call: HSTUCall, plans: Plans, of_keys: bool, tokens_per_tile: int
) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and every kernel's arguments from `plan` to `factor`."""
    sequences, (total, heads, _) = call.sequences, call.k.shape
    delta, written = (None, total) if of_keys else (call.delta, len(call.q))
    bounds: tuple[Tensor | None, Tensor | None]
    if delta is not None and delta <= tokens_per_tile:
        bounds, tiles = (None, dense(call.seq_offsets)), sequences
    else:
        if (tiling := (delta, tokens_per_tile)) not in plans:
            plans[tiling] = _plan(call, *tiling)
        bounds, tiles = (plans[tiling], None), written // tokens_per_tile + sequences + 1
    args = (*bounds, dense(call.num_targets), call.delta, sequences, total, heads)
    return tiles * heads, (*args, *_rule(call), 1 / call.scaling_seq_len)


def _tiles(name: SequenceKernel, call: HSTUCall, walked: tuple[Any, ...]) -> AnyTiles:
    q, gpu = call.q, describe(call.q.device)
    few = name == "forward" and call.delta is not None and call.delta <= MIN_TILE
    in_gluon = hopper_tiles(name, q.itemsize, (q.shape[2], call.v.shape[2]), gpu)
    if in_gluon and not few and has_known_gluon() and all(map(suits_bulk_copies, walked)):
        return in_gluon
    return hstu_tiles(name, q.itemsize, head_size(call), few, gpu)


def _launch(
    name: SequenceKernel,
    call: HSTUCall,
    plans: Plans,
    tiles: AnyTiles | None,
    dout: Tensor | None,
    results: tuple[Tensor | None, Tensor | None],
) -> None:
    """The `results` have q's head size and v's."""
    of_keys, by_query, by_key = name == "backward_keys", (call.q, dout), (call.k, call.v)
    held, walked = (by_key, by_query) if of_keys else (by_query, by_key)
    if not len(held[0]):
        return
    tiles, by_tanh = tiles or _tiles(name, call, walked), _by_tanh(call)
    if isinstance(tiles, HopperTiles):
        from moda_backends.hstu import hopper

        programs, args = _schedule(call, plans, of_keys, HOPPER_HELD)
        hopper.launch(programs, tiles, call, results, held, walked, *args, BY_TANH=by_tanh)
    else:
        programs, args = _schedule(call, plans, of_keys, tiles.keys if of_keys else tiles.rows)
        views = [view(x) for x in (*results, call.q, *by_key) if x is not None]
        args = (*views, None if dout is None else view(dout), *args)
        kernel = kernels.by_keys if of_keys else kernels.by_queries
        launch(kernel, programs, tiles, call, *args, BY_TANH=by_tanh)


@cached
@compiled_together
def forward(call: HSTUCall, tiles: AnyTiles | None = None) -> tuple[Tensor]:
    out = call.q.new_empty(call.out_shape)
    _launch("forward", call, {}, tiles, None, (None, out))
    return (out,)


def backward_queries(
    call: HSTUCall, plans: Plans, dout: Tensor, tiles: AnyTiles | None = None
) -> Tensor:
    dq = call.q.new_empty(call.q.shape)
    _launch("backward_queries", call, plans, tiles, dout, (dq, None))
    return dq


def backward_keys(
    call: HSTUCall, plans: Plans, dout: Tensor, tiles: AnyTiles | None = None
) -> tuple[Tensor, Tensor]:
    dk, dv = call.k.new_empty(call.k.shape), call.v.new_empty(call.v.shape)
    _launch("backward_keys", call, plans, tiles, dout, (dk, dv))
    return dk, dv


def _suits_one_pass(call: HSTUCall, dout: Tensor) -> bool:
    if torch.are_deterministic_algorithms_enabled() or not suits_roles(*call[:3], dout):
        return False
    length = min(call.k.shape[0] // max(call.sequences, 1), 2 * call.window)
    return call.delta is None and length >= LEAST_FOR_ONE_PASS[width(head_size(call))]


def backward_in_one_pass(call: HSTUCall, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from moda_backends.hstu.kernels import one_pass
    from moda_backends.triton_common.one_pass_launch import KEYS, Backward

    work, (total, heads, _) = Backward.of(*call[:3], call.sequences), call.q.shape
    plan, sizes = _plan(call, None, KEYS), (call.sequences, total)
    args = (work.key_plan, plan, dense(call.num_targets), *sizes, *_rule(call), KEYS, work.step)
    start(one_pass.of_keys, work.k_tiles, *args)
    args = (work.query_plan, work.sums, plan, *sizes, work.q_tiles, heads, work.step, work.width)
    start(one_pass.prepare, work.q_tiles * heads, *args)
    # As in `program.factors`.
    before = None if _by_tanh(call) else call.scaling_seq_len**-0.5
    after, half = before or 1 / call.scaling_seq_len, call.scale / 2
    return work.run(one_pass.backward, dout, None, (half * after, after), half, before)


@cached
@compiled_together
def backward(call: HSTUCall, dout: Tensor) -> dict[str, Tensor]:
    if _suits_one_pass(call, dout):
        return dict(zip("qkv", backward_in_one_pass(call, dout), strict=True))
    plans: Plans = {}
    dq, (dk, dv) = backward_queries(call, plans, dout), backward_keys(call, plans, dout)
    return {"q": dq, "k": dk, "v": dv}

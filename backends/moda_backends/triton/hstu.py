"""Launches HSTU attention on our kernels."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.gpu import describe
from moda_backends.protocol import HSTUCall
from moda_backends.triton.kernels import hstu as kernels
from moda_backends.triton.kernels import schedule
from moda_backends.triton.launch import dense, head_size, launch, rows
from moda_backends.triton.tiles import SequenceKernel, Tiles, ceil_div, hstu_tiles


def _schedule(call: HSTUCall, of_keys: bool, tokens_per_tile: int) -> Tensor:
    offsets, total = (call.seq_offsets, len(call.k)) if of_keys else (call.q_offsets, len(call.q))
    table = offsets.new_empty(total // tokens_per_tile + call.sequences + 1, 2)
    # Under a causal mask, the first keys and the last queries take longest.
    schedule.longest_first[(ceil_div(call.sequences + 1, schedule.BLOCK.value),)](
        table, offsets, call.seq_offsets, call.sequences, total, int(not of_keys), tokens_per_tile
    )
    return table


def _by_tanh(call: HSTUCall) -> bool:
    return call.q.dtype == torch.bfloat16 and describe(call.q.device).capability > 0


def _launch(
    name: SequenceKernel, call: HSTUCall, tiles: Tiles | None, dout: Tensor | None, *results: Tensor
) -> None:
    q, k, v = call.q, call.k, call.v
    if not results[0].numel():
        return
    of_keys, heads = name == "backward_keys", q.shape[1]
    delta = len(q) // max(call.sequences, 1) if call.delta_q else None
    tiles = tiles or hstu_tiles(name, q.itemsize, head_size(call), delta, describe(q.device))
    table = _schedule(call, of_keys, tiles.keys if of_keys else tiles.rows)
    args: tuple[Any, ...] = (*map(rows, (*results, q, k, v)), None if dout is None else rows(dout))
    args += (kernels.Batch(table, call.q_offsets, call.seq_offsets, dense(call.num_targets)),)
    args += (call.sequences, len(results[0]), heads)
    lengths = (call.contextual_seq_len, call.window, call.min_full_attn_seq_len)
    args += (*(min(x, len(k) + 1) for x in lengths), int(call.causal), 1 / call.scaling_seq_len)
    kernel = kernels.by_keys if of_keys else kernels.by_queries
    launch(kernel, len(table) * heads, tiles, call, *args, BY_TANH=_by_tanh(call))


def forward(call: HSTUCall, tiles: Tiles | None = None) -> Tensor:
    out = call.q.new_empty(call.out_shape)
    _launch("forward", call, tiles, None, out)
    return out


def backward_queries(call: HSTUCall, dout: Tensor, tiles: Tiles | None = None) -> Tensor:
    dq = call.q.new_empty(call.q.shape)
    _launch("backward_queries", call, tiles, dout, dq)
    return dq


def backward_keys(
    call: HSTUCall, dout: Tensor, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    dk, dv = call.k.new_empty(call.k.shape), call.v.new_empty(call.v.shape)
    _launch("backward_keys", call, tiles, dout, dk, dv)
    return dk, dv


def backward(call: HSTUCall, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return backward_queries(call, dout), *backward_keys(call, dout)

"""Launches the depth part on our kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.gpu import describe
from moda_backends.ledger import ROWS, STEP, Ledger
from moda_backends.ops import DepthGrads, Upstream, empty_results
from moda_backends.protocol import MoDACall
from moda_backends.triton.kernels import depth as kernels
from moda_backends.triton.kernels import ledger as ledger_kernels
from moda_backends.triton.launch import (
    dense,
    head_size,
    launch,
    precision,
    rows,
    sequence_count,
    slots,
)
from moda_backends.triton.replay import replayed, start
from moda_backends.triton.tiles import DepthKernel, Tiles, ceil_div, depth_tiles, heads_to_pack

_WORKERS = 20  # for each processor: more than fit


class Queue(NamedTuple):
    """Launches with the same `jobs` share the work. Each keeps to so many processors, or 0: all."""

    jobs: Tensor
    processors: int


class Targets(NamedTuple):
    """What the backward writes: `DepthGrads` and its ledger's next entry, laid flat."""

    dq: Tensor
    adds_to_dq: bool
    keys: Tensor | None
    values: Tensor | None
    k_addend: Tensor | None
    v_addend: Tensor | None
    bias_rows: Tensor | None
    vectors: Tensor | None = None
    coefficients: Tensor | None = None
    first_row: int | None = None


def _pack(call: MoDACall, wanted: bool) -> int:
    return heads_to_pack(call.k.shape[2], call.group) if wanted and call.depth_chunk == 1 else 1


def _launch(
    name: DepthKernel,
    call: MoDACall,
    tiles: Tiles | None,
    queue: Queue | None,
    pack: int,
    *args: Any,
    addends: bool = False,
    **constants: Any,
) -> None:
    batch, tokens, _, _ = call.q.shape
    kv_heads = call.k.shape[2]
    group, chunk = call.group, min(call.depth_chunk, tokens)
    height = chunk * group * pack
    tiles = tiles or depth_tiles(name, call.q.itemsize, head_size(call), height, addends)
    row_tiles = ceil_div(height, tiles.rows)
    programs = batch * ceil_div(tokens, chunk) * kv_heads // pack * row_tiles
    args += (rows(call.q), slots(call.depth_k), slots(call.depth_v), dense(call.depth_bias))
    args += (call.cu_seqlens_q, sequence_count(call), tokens, call.current_depth * pack, chunk)
    args += (kv_heads, group, row_tiles, None)
    if queue is None:
        args += (None, None, None)
    else:
        args += (queue.jobs, programs, queue.processors)
        programs = min(programs, _WORKERS * describe(call.q.device).processors)
    constants.update(CHUNKED=chunk > 1, PACK=pack, ON_A_GPU=not call.q.is_cpu)
    launch(getattr(kernels, name), programs, tiles, call, *args, **constants)


@replayed
def launch_forward(
    call: MoDACall,
    out: Tensor,
    lse: Tensor,
    sequence_lse: Tensor | None,
    tiles: Tiles | None,
    queue: Queue | None,
) -> None:
    pack = _pack(call, queue is not None and call.group <= 4)  # Wider ones are faster alone.
    _launch("forward", call, tiles, queue, pack, rows(out), lse, sequence_lse)


def forward(
    call: MoDACall, sequence: tuple[Tensor, Tensor] | None, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """Continues from the sequence part's (out, lse), if there is one, and reuses that `out`."""
    if sequence is None:
        (out, lse), sequence_lse = empty_results(call), None
    else:
        out, sequence_lse = sequence
        lse = torch.empty_like(sequence_lse)
    launch_forward(call, out, lse, sequence_lse, tiles, None)
    return out, lse


def targets_for(
    call: MoDACall, upstream: Upstream, grads: DepthGrads, sequence_dq: Tensor | None
) -> Targets:
    dq = call.q.new_empty(call.q.shape) if sequence_dq is None else sequence_dq
    bias_rows = None if grads.bias is None else torch.empty_like(upstream.lse)
    fields: tuple[Any, ...] = (
        dq,
        sequence_dq is not None,
        grads.keys,
        grads.values,
        *grads.addends,
        bias_rows,
    )
    if (ledger := grads.ledger) is not None:
        fields += (ledger.vectors, ledger.coefficients, ledger.filled)
        ledger.filled += call.group
    return Targets(*fields)


@replayed
def launch_backward(
    call: MoDACall, upstream: Upstream, to: Targets, tiles: Tiles | None, queue: Queue | None
) -> None:
    out, lse, dout, dlse = upstream
    addends = to.k_addend is not None
    pack = _pack(call, addends or queue is not None)
    slot_grads = map(slots, (to.keys, to.values, to.k_addend, to.v_addend))
    args: tuple[Any, ...] = (
        rows(out),
        lse,
        rows(dout),
        dense(dlse),
        rows(to.dq),
        *slot_grads,
        to.bias_rows,
    )
    waiting = None if to.coefficients is None else to.coefficients.shape[4] * pack
    args += (slots(to.vectors), slots(to.coefficients), to.first_row, waiting)
    _launch("backward", call, tiles, queue, pack, *args, addends=addends, ADD_TO_DQ=to.adds_to_dq)


def sum_bias(grads: DepthGrads, targets: Targets) -> None:
    if grads.bias is not None and targets.bias_rows is not None:
        grads.bias.copy_(targets.bias_rows.sum((0, 2)))


def backward(
    call: MoDACall,
    upstream: Upstream,
    grads: DepthGrads,
    sequence_dq: Tensor | None,
    tiles: Tiles | None = None,
) -> Tensor:
    """Fills `grads` and returns dq, which reuses the sequence part's, if there is one."""
    targets = targets_for(call, upstream, grads, sequence_dq)
    launch_backward(call, upstream, targets, tiles, None)
    sum_bias(grads, targets)
    return targets.dq


def settle(ledger: Ledger, total: Tensor, overwrite: bool = False) -> None:
    """Adds the gradients that wait in the ledger to `total`, of [B, T, L, 2 Hkv, D]."""
    batch, tokens, _, heads, dim = total.shape
    tiles = depth_tiles("backward", total.itemsize, dim, ROWS, addends=True)
    start(
        *(ledger_kernels.settle, batch * tokens * heads),
        *map(slots, (total, ledger.vectors, ledger.coefficients)),
        *(ledger.filled, ledger.slots, 0 if overwrite else ledger.slots),
        *(tokens, heads // 2, ledger.scale, dim, precision(total.dtype, dim), ROWS, STEP),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )

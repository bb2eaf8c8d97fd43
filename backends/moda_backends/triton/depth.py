"""Launches the depth part on our kernels."""

from typing import Any

import torch
from torch import Tensor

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
from moda_backends.triton.tiles import DepthKernel, Tiles, ceil_div, depth_tiles, heads_to_pack


def _launch(
    name: DepthKernel,
    call: MoDACall,
    tiles: Tiles | None,
    *args: Any,
    addends: bool = False,
    pack: int = 1,
    **constants: Any,
) -> None:
    batch, tokens, _, _ = call.q.shape
    kv_heads = call.k.shape[2]
    group, chunk = call.group, min(call.depth_chunk, tokens)
    tiles = tiles or depth_tiles(name, call.q.itemsize, head_size(call), chunk * group, addends)
    row_tiles = ceil_div(chunk * group, tiles.rows)
    programs = batch * ceil_div(tokens, chunk) * kv_heads // pack * row_tiles
    args += (rows(call.q), slots(call.depth_k), slots(call.depth_v), dense(call.depth_bias))
    args += (call.cu_seqlens_q, sequence_count(call), tokens, call.current_depth * pack, chunk)
    args += (kv_heads, group, row_tiles)
    constants.update(CHUNKED=chunk > 1, PACK=pack)
    launch(getattr(kernels, name), programs, tiles, call, *args, **constants)


def forward(
    call: MoDACall, sequence: tuple[Tensor, Tensor] | None, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """Continues from the sequence part's (out, lse), if there is one, and reuses that `out`."""
    if sequence is None:
        (out, lse), sequence_lse = empty_results(call), None
    else:
        out, sequence_lse = sequence
        lse = torch.empty_like(sequence_lse)
    _launch("forward", call, tiles, rows(out), lse, sequence_lse)
    return out, lse


def _next_entry(ledger: Ledger, call: MoDACall, pack: int) -> tuple[Any, ...]:
    first_row = ledger.filled
    ledger.filled += call.group
    return slots(ledger.vectors), slots(ledger.coefficients), first_row, ledger.slots * pack


def backward(
    call: MoDACall,
    upstream: Upstream,
    grads: DepthGrads,
    sequence_dq: Tensor | None,
    tiles: Tiles | None = None,
) -> Tensor:
    """Fills `grads` and returns dq, which reuses the sequence part's, if there is one."""
    out, lse, dout, dlse = upstream
    dq = call.q.new_empty(call.q.shape) if sequence_dq is None else sequence_dq
    dbias_rows = None if grads.bias is None else torch.empty_like(lse)
    slot_grads = map(slots, (grads.keys, grads.values, *grads.addends))
    args = (rows(out), lse, rows(dout), dense(dlse), rows(dq), *slot_grads, dbias_rows)
    addends = grads.addends[0] is not None
    pack = heads_to_pack(call.k.shape[2], call.group) if addends and call.depth_chunk == 1 else 1
    args += (None,) * 4 if grads.ledger is None else _next_entry(grads.ledger, call, pack)
    resumes = sequence_dq is not None
    _launch("backward", call, tiles, *args, addends=addends, pack=pack, ADD_TO_DQ=resumes)
    if grads.bias is not None and dbias_rows is not None:
        grads.bias.copy_(dbias_rows.sum((0, 2)))
    return dq


def settle(ledger: Ledger, total: Tensor, overwrite: bool = False) -> None:
    """Adds the gradients that wait in the ledger to `total`, of [B, T, L, 2 Hkv, D]."""
    batch, tokens, _, heads, dim = total.shape
    tiles = depth_tiles("backward", total.itemsize, dim, ROWS, addends=True)
    ledger_kernels.settle[(batch * tokens * heads,)](
        *map(slots, (total, ledger.vectors, ledger.coefficients)),
        *(ledger.filled, ledger.slots, 0 if overwrite else ledger.slots),
        *(tokens, heads // 2, ledger.scale),
        DIM=dim,
        PRECISION=precision(total.dtype, dim),
        ROWS=ROWS,
        KEYS=STEP,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        enable_fp_fusion=True,
    )

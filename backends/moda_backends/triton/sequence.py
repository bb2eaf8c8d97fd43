"""Launches the sequence part on our kernels."""

from typing import Any

from torch import Tensor

from moda_backends.gpu import describe
from moda_backends.ops import DepthGrads, Upstream, empty_grads, empty_results
from moda_backends.protocol import MoDACall
from moda_backends.triton.kernels import sequence as kernels
from moda_backends.triton.kernels.bounds import Limits
from moda_backends.triton.launch import (
    dense,
    head_size,
    launch,
    partials,
    rows,
    sequence_count,
    slots,
)
from moda_backends.triton.replay import replayed, start
from moda_backends.triton.tiles import (
    MAX_PARTS,
    MIN_TILE,
    SequenceKernel,
    Tiles,
    ceil_div,
    decode_tiles,
    heads_per_tile,
    parts_to_fill,
    power_of_two,
    sequence_tiles,
)


def _inputs(call: MoDACall) -> tuple[Any, ...]:
    return rows(call.q), rows(call.k), rows(call.v)


def _geometry(call: MoDACall) -> tuple[Any, ...]:
    """The arguments that every sequence kernel ends with."""
    bounds = (call.cu_seqlens_q, call.cu_seqlens_k, call.kv_start, call.kv_end)
    _, k_total, kv_heads, _ = call.k.shape
    lengths = (sequence_count(call), call.q.shape[1], k_total, *call.reach)
    return (Limits(*map(dense, bounds)), *lengths, kv_heads, call.group)


def _programs(call: MoDACall, total: int, tokens_per_tile: int) -> int:
    """One for each KV head and each tile that `bounds.locate` can place."""
    batch, _, kv_heads, _ = call.k.shape
    if call.cu_seqlens_q is None:
        return kv_heads * batch * ceil_div(total, tokens_per_tile)
    return kv_heads * (total // tokens_per_tile + sequence_count(call) + 1)


def _query_programs(call: MoDACall, tiles: Tiles, heads: int) -> int:
    return _programs(call, call.q.shape[1], tiles.rows // heads) * ceil_div(call.group, heads)


def _tiles(kernel: SequenceKernel, call: MoDACall) -> Tiles:
    return sequence_tiles(kernel, call.q.itemsize, head_size(call), describe(call.q.device))


def _term_heads(call: MoDACall) -> int:
    """Heads in a tile of `backward_keys`, whatever its size."""
    return heads_per_tile(call.group, MIN_TILE)


def _depth(call: MoDACall, fused: bool) -> tuple[Any, ...]:
    return (slots(call.depth_k), slots(call.depth_v), call.current_depth) if fused else (None,) * 3


@replayed
def forward(
    call: MoDACall, tiles: Tiles | None = None, fused: bool = False
) -> tuple[Tensor, Tensor]:
    batch, tokens, q_heads, _ = call.q.shape
    gpu, group = describe(call.q.device), call.group
    if tokens * power_of_two(group) <= MIN_TILE:
        tiles = tiles or decode_tiles(call.q.itemsize, head_size(call), gpu)
        heads = power_of_two(group)
    else:
        tiles = tiles or _tiles("forward", call)
        heads = heads_per_tile(group, tiles.rows)
    programs = _query_programs(call, tiles, heads)
    visible = min(call.k.shape[1], sum(call.reach) + tokens)
    # Partial results cost memory, which only pays where the keys far outnumber the queries.
    steps = visible // max(tiles.keys, 2 * tokens * group)
    parts = 1 if fused else parts_to_fill(programs, steps, 2, gpu)

    out, lse = empty_results(call)
    partial_out, partial_lse = partials(out, parts), partials(lse, parts)
    args = (*_inputs(call), rows(partial_out), partial_lse, *_depth(call, fused), batch, parts)
    launch(kernels.forward, programs * parts, tiles, call, *args, *_geometry(call), HEADS=heads)
    if parts > 1:
        tensors = (rows(partial_out), partial_lse, rows(out), lse)
        sizes = (batch, parts, tokens, q_heads, out.shape[3], MAX_PARTS)
        start(kernels.combine, lse.numel(), *tensors, *sizes)
    return out, lse


def backward_queries(
    call: MoDACall,
    upstream: Upstream,
    dq: Tensor,
    terms: Tensor,
    tiles: Tiles | None = None,
    fused: DepthGrads | None = None,
) -> None:
    tiles = tiles or _tiles("backward_queries", call)
    heads = heads_per_tile(call.group, tiles.rows)
    out, lse, dout, dlse = upstream
    programs = _query_programs(call, tiles, heads)
    args = (*_inputs(call), rows(out), lse, rows(dout), dense(dlse), rows(dq), terms)
    args += _depth(call, fused is not None)
    args += (None, None) if fused is None else (slots(fused.keys), slots(fused.values))
    shape = {"HEADS": heads, "TERM_HEADS": _term_heads(call)}
    launch(kernels.backward_queries, programs, tiles, call, *args, *_geometry(call), **shape)


def backward_keys(
    call: MoDACall, dout: Tensor, terms: Tensor, dk: Tensor, dv: Tensor, tiles: Tiles | None = None
) -> None:
    tiles = tiles or _tiles("backward_keys", call)
    batch, tokens, _, _ = call.q.shape
    group = call.group
    programs = _programs(call, call.k.shape[1], tiles.keys)
    if not programs:
        return
    parts = parts_to_fill(programs, tokens * group // (4 * tiles.rows), 4, describe(dk.device))
    # The fp32 partial sums may take up to twice q's bytes.
    parts = max(1, min(parts, call.q.nbytes // (2 * (dk.numel() + dv.numel()))))

    partial_dk, partial_dv = partials(dk, parts), partials(dv, parts)
    args = (*_inputs(call), rows(dout), terms, rows(partial_dk), rows(partial_dv), batch, parts)
    shape = {"HEADS": _term_heads(call), "HEAD_TILES": group // _term_heads(call)}
    launch(kernels.backward_keys, programs * parts, tiles, call, *args, *_geometry(call), **shape)
    if parts > 1:
        dk.copy_(partial_dk.unflatten(0, (parts, batch)).sum(0))
        dv.copy_(partial_dv.unflatten(0, (parts, batch)).sum(0))


@replayed
def backward(
    call: MoDACall, upstream: Upstream, tiles: Tiles | None = None, fused: DepthGrads | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`tiles` are for the queries' kernel, which also writes the `fused` gradients."""
    dq, dk, dv = empty_grads(call)
    terms = upstream.lse.new_empty(2 * upstream.lse.numel())
    backward_queries(call, upstream, dq, terms, tiles, fused)
    backward_keys(call, upstream.dout, terms, dk, dv)
    return dq, dk, dv

"""Launches the sequence part on our kernels."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div, power_of_two
from moda_backends.moda.call import (
    DepthGrads,
    MoDACall,
    Upstream,
    empty_results,
    sequence_count,
    typical_keys,
)
from moda_backends.moda.kernels import sequence as kernels
from moda_backends.moda.kernels.dropout import Dropout
from moda_backends.moda.pytorch.dropout import terms as dropout_terms
from moda_backends.moda.tiles import (
    LEAST_FOR_HOPPER,
    LEAST_FOR_ONE_PASS,
    MAX_PARTS,
    heads_per_tile,
    parts_to_fill,
)
from moda_backends.triton_common.bounds import Limits
from moda_backends.triton_common.compiling import compiled_together
from moda_backends.triton_common.launch import (
    cap,
    dense,
    head_size,
    launch,
    partials,
    slot_view,
    suits_roles,
    summed,
    view,
)
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.support import triton_version
from moda_backends.triton_common.tiles import (
    MIN_TILE,
    SequenceKernel,
    Tiles,
    decode_tiles,
    sequence_tiles,
    width,
)


def _inputs(call: MoDACall) -> tuple[Any, ...]:
    return view(call.q), view(call.k), view(call.v)


def dropout_of(call: Any) -> Dropout | None:
    if call.dropout_p is None:
        return None
    return Dropout(call.dropout_seed, *dropout_terms(call.dropout_p))


def _geometry(call: MoDACall) -> tuple[Any, ...]:
    """The arguments that every sequence kernel ends with."""
    bounds = (call.cu_seqlens_q, call.cu_seqlens_k, call.kv_start, call.kv_end)
    kv_heads = call.k.shape[2]
    lengths = (sequence_count(call), call.q.shape[1], call.k_total, *call.reach)
    on_logits = (dense(call.key_mask), dense(call.first_key), cap(call.softcap, 1 / call.scale))
    return (
        Limits(*map(dense, bounds)),
        *lengths,
        kv_heads,
        call.group,
        *on_logits,
        dropout_of(call),
    )


def _programs(call: MoDACall, total: int, tokens_per_tile: int) -> int:
    """One for each KV head and each tile that `bounds.locate` can place."""
    batch, kv_heads = call.q.shape[0], call.k.shape[2]
    if call.cu_seqlens_q is None:
        return kv_heads * batch * ceil_div(total, tokens_per_tile)
    return kv_heads * (total // tokens_per_tile + sequence_count(call) + 1)


def _query_programs(call: MoDACall, tiles: Tiles, heads: int) -> int:
    return _programs(call, call.q.shape[1], tiles.rows // heads) * ceil_div(call.group, heads)


def _tiles(kernel: SequenceKernel, call: MoDACall) -> Tiles:
    sizes = call.q.itemsize, head_size(call)
    return sequence_tiles(kernel, *sizes, describe(call.q.device), triton_version())


def _term_heads(call: MoDACall) -> int:
    """Heads in a tile of `backward_keys`, whatever its size."""
    return heads_per_tile(call.group, MIN_TILE)


def _depth(call: MoDACall, fused: bool) -> tuple[Any, ...]:
    if not fused:
        return None, None, None
    return slot_view(call.depth_k), slot_view(call.depth_v), call.current_depth


def _pages(call: MoDACall) -> tuple[Any, ...]:
    if (table := call.block_table) is None:
        return None, None, None
    table = table if table.stride(1) == 1 else table.contiguous()
    return table, table.stride(0), call.k.shape[0]


def _without_depth(call: MoDACall) -> MoDACall:
    """So that all of a model's layers share one entry of the launch cache."""
    return call._replace(
        depth_k=None, depth_v=None, depth_bias=None, depth_gate=None, current_depth=0, sinks=None
    )


def _is_as_long(call: MoDACall, least: dict[int, int]) -> bool:
    length = min(call.q.shape[1] // max(sequence_count(call), 1), typical_keys(call))
    return length >= least[width(head_size(call))]


def suits_hopper(call: MoDACall) -> bool:
    plain = call.block_table is None and call.softcap is None and call.dropout_p is None
    return plain and suits_roles(*call[:3]) and _is_as_long(call, LEAST_FOR_HOPPER)


def suits_one_pass(call: MoDACall) -> bool:
    in_any_order = not torch.are_deterministic_algorithms_enabled()
    return in_any_order and suits_hopper(call) and _is_as_long(call, LEAST_FOR_ONE_PASS)


def forward_on_hopper(call: MoDACall) -> tuple[Tensor, Tensor]:
    from moda_backends.moda import hopper

    return hopper.forward(call, call.needs_grad and suits_one_pass(call))


def forward(
    call: MoDACall, tiles: Tiles | None = None, fused: bool = False
) -> tuple[Tensor, Tensor]:
    return _forward(call if fused else _without_depth(call), tiles, fused)


@cached
def _forward(call: MoDACall, tiles: Tiles | None, fused: bool) -> tuple[Tensor, Tensor]:
    batch, tokens, q_heads, _ = call.q.shape
    gpu, group = describe(call.q.device), call.group
    is_paged, is_ours_to_tile = call.block_table is not None, tiles is None
    # Packed sequences share a row of keys, unless each has its pages.
    queries = ceil_div(tokens, max(sequence_count(call), 1)) if is_paged else tokens
    if queries * power_of_two(group) <= MIN_TILE:
        tiles = tiles or decode_tiles(call.q.itemsize, head_size(call), gpu)
        heads = power_of_two(group)
    else:
        tiles = tiles or _tiles("forward", call)
        heads = heads_per_tile(group, tiles.rows)
    programs = _query_programs(call, tiles, heads)
    visible = min(call.k_total, sum(call.reach) + queries)
    # Partial results cost memory, which only pays where the keys far outnumber the queries.
    steps = visible // max(tiles.keys, 2 * queries * group)
    parts = 1 if fused else parts_to_fill(programs, steps, 2, gpu)
    if is_ours_to_tile and parts == 1 and suits_hopper(call):
        return forward_on_hopper(call)

    out, lse = empty_results(call)
    partial_out, partial_lse = (x if parts == 1 else partials(x, parts) for x in (out, lse))
    args = (*_inputs(call), view(partial_out), partial_lse, *_depth(call, fused), *_pages(call))
    args += (batch, parts, *_geometry(call))
    shape = {"HEADS": heads, "PAGE": call.k.shape[1] if is_paged else None}
    launch(kernels.forward, programs * parts, tiles, call, *args, **shape)
    if parts > 1:
        tensors = (view(partial_out), partial_lse, view(out), lse)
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
    out, lse, dout, dlse, *_ = upstream
    programs = _query_programs(call, tiles, heads)
    args = (*_inputs(call), view(out), lse, view(dout), dense(dlse), view(dq), terms)
    args += _depth(call, fused is not None)
    args += (None, None) if fused is None else (slot_view(fused.keys), slot_view(fused.values))
    shape = {"HEADS": heads, "TERM_HEADS": _term_heads(call)}
    launch(kernels.backward_queries, programs, tiles, call, *args, *_geometry(call), **shape)


def backward_keys(
    call: MoDACall, dout: Tensor, terms: Tensor, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the `partials` of dk and dv."""
    tiles = tiles or _tiles("backward_keys", call)
    batch, tokens, _, _ = call.q.shape
    group = call.group
    programs = _programs(call, call.k.shape[1], tiles.keys)
    if not programs:
        return partials(call.k, 1), partials(call.v, 1)
    parts = parts_to_fill(programs, tokens * group // (4 * tiles.rows), 4, describe(dout.device))
    # The fp32 partial sums may take up to twice q's bytes.
    parts = max(1, min(parts, call.q.nbytes // (2 * (call.k.numel() + call.v.numel()))))

    partial_dk, partial_dv = partials(call.k, parts), partials(call.v, parts)
    args = (*_inputs(call), view(dout), terms, view(partial_dk), view(partial_dv), batch, parts)
    shape = {"HEADS": _term_heads(call), "HEAD_TILES": group // _term_heads(call)}
    launch(kernels.backward_keys, programs * parts, tiles, call, *args, *_geometry(call), **shape)
    return partial_dk, partial_dv


@cached
@compiled_together
def _backward(
    call: MoDACall, upstream: Upstream, tiles: Tiles | None, fused: DepthGrads | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, terms = call.q.new_empty(call.q.shape), upstream.lse.new_empty(2 * upstream.lse.numel())
    backward_queries(call, upstream, dq, terms, tiles, fused)
    return dq, *backward_keys(call, upstream.dout, terms)


def backward(
    call: MoDACall, upstream: Upstream, tiles: Tiles | None = None, fused: DepthGrads | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`tiles` are for the queries' kernel, which also writes the `fused` gradients."""
    if tiles is None and suits_one_pass(call) and suits_roles(call.q, upstream.dout):
        from moda_backends.moda import hopper

        return hopper.backward(_without_depth(call), upstream)
    dq, dk, dv = _backward(_without_depth(call) if fused is None else call, upstream, tiles, fused)
    return dq, summed(dk, call.k), summed(dv, call.v)

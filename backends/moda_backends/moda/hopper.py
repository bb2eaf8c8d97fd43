"""Launches the sequence part on the kernels that are written for Hopper."""

import math
from typing import Any

import torch
from torch import Tensor

from moda_backends.moda.call import MoDACall, Upstream, empty_results, sequence_count
from moda_backends.moda.kernels import hopper_backward, hopper_forward, plan
from moda_backends.moda.tiles import HOPPER_FORWARD, hopper_heads
from moda_backends.triton_common.bounds import Limits
from moda_backends.triton_common.bulk import described, described_slots
from moda_backends.triton_common.compiling import compile_too, compiled_together
from moda_backends.triton_common.launch import constants, dense, head_size, view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.one_pass_launch import KEYS, Backward, new_plan, queue, tile_count
from moda_backends.triton_common.roles import ROWS
from moda_backends.triton_common.tiles import width

_compiled_ahead: set[tuple[Any, ...]] = set()


def _limits(call: MoDACall) -> tuple[Any, ...]:
    bounds = (call.cu_seqlens_q, call.cu_seqlens_k, call.kv_start, call.kv_end)
    return Limits(*map(dense, bounds)), sequence_count(call), call.q.shape[1], call.k.shape[1]


def _sequences(call: MoDACall) -> int | None:
    return None if call.cu_seqlens_q is None else sequence_count(call)


def _compile_backward_too(call: MoDACall) -> None:
    """Each takes seconds. Tensors with no memory stand in for those that the backward will get."""
    options = (x is None for x in (*_limits(call)[0], call.key_mask, call.first_key))
    kind = call.q.dtype, call.q.shape[3], call.v.shape[3], call.group > 1, *options
    if kind not in _compiled_ahead:
        _compiled_ahead.add(kind)
        call = MoDACall._make(x.to("meta") if isinstance(x, Tensor) else x for x in call)
        out, lse = empty_results(call)
        compile_too(_backward, call, Upstream(out, lse, out, None))


@cached
@compiled_together
def forward(call: MoDACall, expects_backward: bool = False) -> tuple[Tensor, Tensor]:
    """It takes any slots that the call has."""
    (batch, tokens, q_heads, _), wide = call.q.shape, width(head_size(call))
    (consumers, stages, registers), heads = HOPPER_FORWARD[wide], hopper_heads(call.group)
    each, keys = ROWS.value // heads, hopper_forward.KEYS.value
    masks = (dense(call.key_mask), dense(call.first_key))
    tiles = tile_count(tokens, consumers * each, _sequences(call))
    (out, lse), records = empty_results(call), new_plan(call.q, batch * tiles)
    geometry = (*_limits(call), *call.reach, *masks)
    start(plan.of_queries, batch * tiles, records, *geometry, consumers * each)
    programs, jobs = queue(call.q, tiles, batch, q_heads // heads, _sequences(call))
    depth: tuple[Any, ...] = (None,) * 7
    if call.depth_k is not None and call.depth_v is not None:
        sizes = call.current_depth, keys // each, each, wide
        depth = *described_slots(call.depth_k, *sizes), *described_slots(call.depth_v, *sizes)
        depth += (call.current_depth,)
    start(
        hopper_forward.forward, programs, *described(call.q, heads, each, wide),
        *described(call.k, 1, keys, wide), *described(call.v, 1, keys, wide),
        *described(out, heads, each, wide), lse, records, *jobs, call.group, tokens,
        *masks, *depth, call.scale,
        hopper_forward.Config(*constants(consumers, stages, heads, each, wide)), maxnreg=registers,
    )  # fmt: skip
    if expects_backward:
        _compile_backward_too(call)
    return out, lse


def _backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    (_, _, heads, _), (_, _, kv_heads, v_dim) = call.q.shape, call.v.shape
    work, (out, lse, dout, dlse, *_) = Backward.of(*call[:3], _sequences(call)), upstream
    key_mask, first_key, sizes = (
        dense(call.key_mask),
        dense(call.first_key),
        (work.step, work.width),
    )
    count = (2 if first_key is None else 3) * heads * work.q_tiles * work.step
    terms, shares = call.q.new_empty(count, dtype=torch.float32), heads > kv_heads
    key_programs = work.k_tiles * (kv_heads if shares else 1)
    start(
        plan.for_backward, key_programs + work.q_tiles * heads, work.query_plan, work.key_plan,
        work.sums, terms, view(out), lse, view(dout), dense(dlse), work.q_tiles, work.k_tiles,
        heads, key_programs, *_limits(call), *call.reach, key_mask, first_key, KEYS, *sizes, v_dim,
        shares,
    )  # fmt: skip
    extra = call.scale * math.log2(math.e), key_mask
    return work.run(hopper_backward.backward, dout, terms, (call.scale, 1.0), *extra)


backward = cached(compiled_together(_backward))

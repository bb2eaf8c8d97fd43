"""Launches the depth part on our kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.moda import eight_bit
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream, empty_results, sequence_count
from moda_backends.moda.kernels import depth as kernels
from moda_backends.moda.sequence import dropout_of
from moda_backends.moda.tiles import DepthKernel, depth_tiles, heads_to_pack
from moda_backends.triton_common.launch import (
    cap,
    constants,
    dense,
    precision,
    slot_view,
    view,
)
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.tiles import MIN_TILE, Tiles

WORKERS = 20  # for each SM: more than fit


class DepthCall(NamedTuple):
    """A `MoDACall` without its sequence, whose growing keys would defeat the launch cache."""

    q: Tensor
    depth_k: Tensor
    depth_v: Tensor
    depth_bias: Tensor | None
    cu_seqlens_q: Tensor | None
    partial_out: Tensor | None
    partial_lse: Tensor | None
    v_dim: int
    current_depth: int
    scale: float
    depth_chunk: int
    softcap: float | None
    depth_gate: Tensor | None
    dropout_p: float | None
    dropout_seed: Tensor | None

    @staticmethod
    def of(call: MoDACall) -> "DepthCall":
        assert call.depth_k is not None and call.depth_v is not None
        return DepthCall(
            call.q, call.depth_k, call.depth_v, call.depth_bias, call.cu_seqlens_q,
            call.partial_out, call.partial_lse, call.v.shape[3], call.current_depth, call.scale,
            call.depth_chunk, call.softcap, call.depth_gate, call.dropout_p, call.dropout_seed,
        )  # fmt: skip

    @property
    def kv_heads(self) -> int:
        return self.depth_k.shape[3]

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.kv_heads


class Queue(NamedTuple):
    """Launches with the same `jobs` share the work. Each keeps to so many SMs, or 0: all."""

    jobs: Tensor
    sms: int


class Targets(NamedTuple):
    """What the backward writes: `DepthGrads` and its `Entry`, laid flat."""

    dq: Tensor
    adds_to_dq: bool
    keys: Tensor | None
    values: Tensor | None
    bias_rows: Tensor | None
    vectors: Tensor | None = None
    coefficients: Tensor | None = None
    place: int | None = None
    width: int | None = None


def _pack(call: DepthCall, wanted: bool) -> int:
    return heads_to_pack(call.kv_heads, call.group) if wanted and call.depth_chunk == 1 else 1


def _fills_the_gpu(call: DepthCall) -> bool:
    """Whether there is a job for every warp, even with a token's heads packed into one."""
    return call.q.shape[0] * call.q.shape[1] >= WORKERS * describe(call.q.device).sms


def kernel_inputs(call: DepthCall) -> kernels.Inputs:
    slots = slot_view(call.depth_k), slot_view(call.depth_v)
    bias, base_2_cap = dense(call.depth_bias), cap(call.softcap, math.log2(math.e))
    return kernels.Inputs(
        view(call.q), *slots, bias, call.cu_seqlens_q, base_2_cap, dropout_of(call)
    )


def kernel_grads(upstream: Upstream, to: Targets) -> kernels.Grads:
    out, lse, dout, dlse, *_ = upstream
    rows = (view(out), lse, view(dout), dense(dlse), view(to.dq), to.bias_rows)
    slots = map(slot_view, (to.keys, to.values, to.vectors, to.coefficients))
    return kernels.Grads._make((*rows, *slots))


def _launch(
    name: DepthKernel,
    call: DepthCall,
    tiles: Tiles | None,
    queue: Queue | None,
    pack: int,
    *args: Any,
    only_reads: bool = True,
    adds_to_dq: bool = False,
) -> None:
    batch, tokens, _, dim = call.q.shape
    kv_heads, head_size = call.kv_heads, max(dim, call.v_dim)
    group, chunk = call.group, min(call.depth_chunk, tokens)
    height = chunk * group * pack
    tiles = tiles or depth_tiles(only_reads, call.q.itemsize, head_size, height)
    row_tiles = ceil_div(height, tiles.rows)
    programs = batch * ceil_div(tokens, chunk) * kv_heads // pack * row_tiles
    config = kernels.Config(
        *constants(dim, call.v_dim, precision(call.q.dtype, head_size)),
        *constants(tiles.rows, tiles.keys, chunk > 1, pack, adds_to_dq, not call.q.is_cpu),
        *constants(not (call.q.is_cpu or torch.version.hip), eight_bit.holds(call)),
    )
    args += (kernel_inputs(call), config, call.scale, sequence_count(call), tokens)
    args += (call.current_depth * pack, chunk, kv_heads, group, row_tiles)
    if queue is None:
        args += (None, None, None)
    else:
        args += (queue.jobs, programs, queue.sms)
        programs = min(programs, WORKERS * describe(call.q.device).sms)
    start(getattr(kernels, name), programs, *args, num_warps=tiles.warps, num_stages=tiles.stages)


@cached
def launch_forward(
    call: DepthCall,
    out: Tensor,
    lse: Tensor,
    sequence_lse: Tensor | None,
    tiles: Tiles | None,
    queue: Queue | None,
    shift: Tensor | None = None,
) -> None:
    """With no sequence part to go on from, any gate is the caller's to apply."""
    # Groups above 4 fill a tile by themselves, so packing heads only adds masking.
    pack = _pack(call, call.group <= 4 and (queue is not None or _fills_the_gpu(call)))
    before: tuple[Any, Any] = sequence_lse, None
    if call.partial_out is not None:
        before = dense(call.partial_lse), view(call.partial_out)
    gate = None if before[0] is None else dense(call.depth_gate)
    results = kernels.Results(view(out), lse, *before, gate, None if shift is None else view(shift))
    _launch("forward", call, tiles, queue, pack, results)


def forward(
    call: MoDACall, sequence: tuple[Tensor, Tensor] | None, tiles: Tiles | None = None
) -> tuple[Tensor, ...]:
    """Continues from the sequence part's (out, lse), if there is one, and reuses that `out`."""
    if sequence is None:
        (out, lse), sequence_lse = empty_results(call), None
    else:
        out, sequence_lse = sequence
        lse = torch.empty_like(sequence_lse)
    shift = torch.empty_like(out) if call.keeps_gated else None
    launch_forward(DepthCall.of(call), out, lse, sequence_lse, tiles, None, shift)
    if shift is None:
        return out, lse
    if sequence_lse is None:  # A partial result's backward does not need it.
        sequence_lse = torch.full_like(lse, -math.inf)
    return out, lse, shift, sequence_lse


def targets_for(
    call: MoDACall, upstream: Upstream, grads: DepthGrads, sequence_dq: Tensor | None
) -> Targets:
    dq = call.q.new_empty(call.q.shape) if sequence_dq is None else sequence_dq
    bias_rows = None if grads.bias is None else torch.empty_like(upstream.lse)
    entry = grads.entry or ()
    return Targets(dq, sequence_dq is not None, grads.keys, grads.values, bias_rows, *entry)


@cached
def launch_backward(
    call: DepthCall, upstream: Upstream, to: Targets, tiles: Tiles | None, queue: Queue | None
) -> None:
    options = {"only_reads": to.keys is None, "adds_to_dq": to.adds_to_dq}
    # With a few slots, one head's would leave most of a tile empty.
    has_few = call.current_depth < MIN_TILE and _fills_the_gpu(call)
    pack = _pack(call, to.keys is None or queue is not None or has_few)
    args = (kernel_grads(upstream, to), to.place, to.width)
    _launch("backward", call, tiles, queue, pack, *args, **options)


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
    launch_backward(DepthCall.of(call), upstream, targets, tiles, None)
    sum_bias(grads, targets)
    return targets.dq

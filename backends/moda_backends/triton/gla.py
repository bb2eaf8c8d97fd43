"""Launches gated linear attention on our kernels."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.gpu import describe
from moda_backends.protocol import GLACall
from moda_backends.triton.kernels import gla_chunks, gla_scan
from moda_backends.triton.kernels.bounds import Limits
from moda_backends.triton.kernels.memory import Rows
from moda_backends.triton.launch import dense, partials, precision, rows
from moda_backends.triton.replay import replayed, start
from moda_backends.triton.tiles import GLAKernel, GLATiles, ceil_div, gla_tiles


def _tiles(kernel: GLAKernel, call: GLACall) -> GLATiles:
    q = call.q
    narrow = q.dtype == torch.bfloat16
    return gla_tiles(
        kernel, narrow, call.per_channel, q.shape[3], call.v.shape[3], describe(q.device)
    )


def _precision(dtype: torch.dtype) -> str | None:
    """float16 lacks the range for states and decays, so it is multiplied as TF32."""
    if dtype == torch.float16:
        return "ieee" if torch.version.hip else "tf32"
    return precision(dtype, 0)


def _work_dtype(call: GLACall) -> torch.dtype:
    return torch.bfloat16 if call.q.dtype == torch.bfloat16 else torch.float32


def _gate(g: Tensor | None) -> Rows | None:
    return None if g is None else Rows(g, *(*g.stride(), 0)[:4])


def _state(state: Tensor | None) -> Rows | None:
    """[N, H, K, V] as rows of K."""
    if state is None:
        return None
    sequence, head, key, value = state.stride()
    return Rows(state, sequence, value, head, key)


def _chunks(call: GLACall, size: int) -> int:
    batch, tokens, _, _ = call.q.shape
    if call.cu_seqlens is None:
        return batch * ceil_div(tokens, size)
    return tokens // size + call.sequences + 1


def _launch(
    kernel: Any, per_head: int, tiles: GLATiles, call: GLACall, *args: Any, **constants: Any
) -> None:
    _, tokens, heads, dim = call.q.shape
    args += (call.sequences, tokens, heads, call.scale, dim, call.v.shape[3])
    args += (_precision(call.q.dtype), *tiles[:3])
    start(
        kernel, per_head * heads, *args, num_warps=tiles.warps, num_stages=tiles.stages, **constants
    )


def _launch_by_chunk(
    kernel: Any, tiles: GLATiles, call: GLACall, *args: Any, **constants: Any
) -> None:
    if describe(call.q.device).capability == 90:
        # Here ptxas 12.8 leaves some wgmma descriptors unset, so these use Ampere's instructions.
        constants["arch"] = "sm80"
    offsets = dense(call.cu_seqlens)
    limits = Limits(offsets, offsets, None, None)
    _launch(kernel, _chunks(call, tiles.chunk), tiles, call, *args, limits, **constants)


def _prepared(call: GLACall) -> tuple[Rows, Rows, Rows | None, Rows | None]:
    """The scan's q, k, gates and weights."""
    q, k, g = rows(call.q), rows(call.k), _gate(call.g)
    if not call.per_channel:
        return q, k, g, None
    tiles, (*leading, heads, dim) = _tiles("prepare", call), call.q.shape
    readers, writers, weights = (
        rows(call.q.new_empty(*leading, heads, width, dtype=_work_dtype(call)))
        for width in (dim, dim, tiles.chunk)
    )
    across = rows(call.q.new_empty(_chunks(call, tiles.chunk), 1, heads, dim, dtype=torch.float32))
    _launch_by_chunk(gla_chunks.prepare, tiles, call, readers, writers, weights, across, q, k, g)
    return readers, writers, across, weights


def _scan(call: GLACall, tiles: GLATiles, result: Tensor, final: Tensor | None, *back: Any) -> None:
    """`back` is the kernel's arguments from `dout` to `dstates`, for a backward."""
    q, k, g, weights = _prepared(call)
    key_tiles = ceil_div(call.q.shape[3], tiles.keys)
    parts = partials(result, key_tiles)
    programs = (call.sequences + (call.cu_seqlens is not None)) * (2 if back else 1)
    programs *= key_tiles * ceil_div(call.v.shape[3], tiles.values)
    args = (rows(parts), q, k, rows(call.v), _state(call.initial_state), _state(final))
    rest = (*(back or (None,) * 5), g, weights, dense(call.cu_seqlens))
    _launch(gla_scan.scan, programs, tiles, call, *args, *rest)
    if key_tiles > 1:
        result.copy_(parts.view(key_tiles, *result.shape).sum(0))


def _step(call: GLACall, out: Tensor, final: Tensor | None) -> None:
    (batch, _, heads, dim), v_dim, tiles = call.q.shape, call.v.shape[3], _tiles("step", call)
    tensors = (*map(rows, (out, call.q, call.k, call.v)), _state(call.initial_state), _state(final))
    args = (*tensors, _gate(call.g), heads, call.scale, dim, v_dim, tiles.keys, tiles.values)
    start(
        gla_scan.step, batch * heads * ceil_div(v_dim, tiles.values), *args, num_warps=tiles.warps
    )


@replayed
def forward(call: GLACall) -> tuple[Tensor, ...]:
    out, state = call.empty_results()
    final = state if call.return_state else None
    if call.q.shape[1] == 1 and call.cu_seqlens is None:
        _step(call, out, final)
    else:
        _scan(call, _tiles("scan", call), out, final)
    return out, state


@replayed
def backward(call: GLACall, dout: Tensor, dfinal: Tensor | None) -> tuple[Tensor, ...]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    dg, dinitial = (
        None if x is None else x.new_empty(x.shape) for x in (call.g, call.initial_state)
    )
    tiles, (*_, heads, dim) = _tiles("scan_both_ways", call), call.q.shape
    shape = (_chunks(call, tiles.chunk), call.v.shape[3], heads, dim)
    states, dstates = (rows(dq.new_empty(shape, dtype=_work_dtype(call))) for _ in range(2))
    ends = _state(dinitial), _state(dfinal if call.return_state else None)
    _scan(call, tiles, dv, None, rows(dout), *ends, states, dstates)

    args = (rows(dq), rows(dk), _gate(dg), *map(rows, (call.q, call.k, call.v)), _gate(call.g))
    args += (rows(dout), states, dstates)
    tiles = _tiles("backward", call)
    _launch_by_chunk(gla_chunks.backward, tiles, call, *args, PER_CHANNEL=call.per_channel)
    return tuple(grad for grad in (dq, dk, dv, dg, dinitial) if grad is not None)

"""Launches gated linear attention on our kernels."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.gpu import describe
from moda_backends.protocol import GLACall
from moda_backends.recomputing import Memo
from moda_backends.triton.kernels import gla_chunks, gla_scan
from moda_backends.triton.kernels.bounds import Limits
from moda_backends.triton.kernels.gla_scan import Direction
from moda_backends.triton.kernels.memory import Rows
from moda_backends.triton.launch import dense, partials, precision, rows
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
    if tiles.registers:
        constants["maxnreg"] = tiles.registers
    if per_head:
        kernel[(per_head * heads,)](
            *(*args, call.sequences, tokens, heads, call.scale),
            *(dim, call.v.shape[3], _precision(call.q.dtype), *tiles[:3]),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=True,
            **constants,
        )


def _launch_by_chunk(
    kernel: Any, tiles: GLATiles, call: GLACall, *args: Any, **constants: Any
) -> None:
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


def _scan(
    call: GLACall,
    tiles: GLATiles,
    result: Tensor,
    forwards: Direction,
    backwards: Direction | None,
    *gates: Rows | None,
) -> None:
    """The last direction's `out` is `result`."""
    key_tiles = ceil_div(call.q.shape[3], tiles.keys)
    parts = partials(result, key_tiles)
    if backwards is None:
        forwards = forwards._replace(out=rows(parts))
    else:
        backwards = backwards._replace(out=rows(parts))
    programs = (call.sequences + (call.cu_seqlens is not None)) * (1 if backwards is None else 2)
    programs *= key_tiles * ceil_div(call.v.shape[3], tiles.values)
    args = (forwards, backwards, *gates, dense(call.cu_seqlens))
    _launch(gla_scan.scan, programs, tiles, call, *args)
    if key_tiles > 1:
        result.copy_(parts.view(key_tiles, *result.shape).sum(0))


def _step(call: GLACall, way: Direction) -> None:
    (batch, _, heads, dim), v_dim, tiles = call.q.shape, call.v.shape[3], _tiles("step", call)
    if batch:
        gla_scan.step[(batch * heads * ceil_div(v_dim, tiles.values),)](
            *(way, _gate(call.g), heads, call.scale, dim, v_dim, tiles.keys, tiles.values),
            num_warps=tiles.warps,
            enable_fp_fusion=True,
        )


def forward(call: GLACall, memo: Memo) -> list[Tensor]:
    out, final = call.empty_results()
    states = (_state(call.initial_state), _state(final if call.return_state else None), None)
    if call.q.shape[1] == 1 and call.cu_seqlens is None:
        _step(call, Direction(*map(rows, (call.q, call.k, call.v, out)), *states))
    else:
        q, k, *gates = _prepared(call)
        way = Direction(q, k, rows(call.v), None, *states)
        _scan(call, _tiles("scan", call), out, way, None, *gates)
    return [out, final]


def backward(call: GLACall, memo: Memo, dout: Tensor, dfinal: Tensor | None) -> list[Tensor]:
    grads = [None if x is None else x.new_empty(x.shape) for x in call[:5]]
    dq, dk, dv, dg, dinitial = grads
    assert dq is not None and dk is not None and dv is not None
    tiles, (*_, heads, dim) = _tiles("scan_both_ways", call), call.q.shape
    shape = (_chunks(call, tiles.chunk), call.v.shape[3], heads, dim)
    states, dstates = (rows(dq.new_empty(shape, dtype=_work_dtype(call))) for _ in range(2))

    q, k, *gates = _prepared(call)
    v, upstream = rows(call.v), rows(dout)
    forwards = Direction(None, k, v, None, _state(call.initial_state), None, states)
    ends = _state(dfinal if call.return_state else None), _state(dinitial)
    _scan(call, tiles, dv, forwards, Direction(k, q, upstream, None, *ends, dstates), *gates)

    args = (rows(dq), rows(dk), _gate(dg), rows(call.q), rows(call.k), v, _gate(call.g), upstream)
    tiles, kind = _tiles("backward", call), {"PER_CHANNEL": call.per_channel}
    _launch_by_chunk(gla_chunks.backward, tiles, call, *args, states, dstates, **kind)
    return [grad for grad in grads if grad is not None]

"""Launches gated linear attention with one gate for each head on the scan for Hopper."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.gla.arguments import gate_view, head_chunks, job_count, limits, state_view
from moda_backends.gla.call import GLACall
from moda_backends.gla.kernels import heads as by_head
from moda_backends.gla.kernels import hopper as kernels
from moda_backends.gla.tiles import hopper_tiles
from moda_backends.triton_common.bulk import described, unswizzled
from moda_backends.triton_common.launch import constants, dense
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.roles import ROWS
from moda_backends.triton_common.tiles import width
from moda_backends.triton_common.views import View

_CHUNK = ROWS.value  # also the columns of values in a tile


def _sizes(call: GLACall) -> tuple[int, ...]:
    return call.sequences, *call.v.shape[1:3]


def _decays(call: GLACall) -> Tensor:
    programs = head_chunks(call)
    decays = call.q.new_empty(programs * by_head.DECAYS.value * _CHUNK, dtype=torch.float32)
    args = decays, gate_view(call.g), limits(call), *_sizes(call), call.scale, _CHUNK
    start(by_head.write_decays, programs, *args, num_warps=1)
    return decays


def _scan(
    call: GLACall, decays: Tensor, queries: Tensor, keys: Tensor, values: Tensor, reverse: bool,
    first: View | None, last: View | None = None, for_gates: tuple[Tensor, ...] = (),
) -> Tensor:  # fmt: skip
    """`for_gates` is the kernel's `partners`, `met` and `shares`."""
    (batch, tokens, heads, _), dim, v_dim = call.v.shape, keys.shape[3], values.shape[3]
    result, wide = values.new_empty(batch, tokens, heads, v_dim), width(dim)
    args: list[Any] = []
    for tensor, columns in ((result, _CHUNK), (queries, wide), (keys, wide), (values, _CHUNK)):
        args += described(tensor, 1, _CHUNK, columns)
    if for_gates:
        partners, met, shares = for_gates
        args += *described(partners, 1, _CHUNK, _CHUNK), *described(met, 1, _CHUNK, wide), shares
    else:
        args += [None] * 5
    stages, readers, registers = hopper_tiles(wide, bool(for_gates), reverse)
    start(
        kernels.scan, job_count(call, v_dim, _CHUNK) * heads, *args, unswizzled(decays, _CHUNK),
        first, last, dense(call.cu_seqlens), *_sizes(call), heads // keys.shape[2],
        heads // values.shape[2], call.scale,
        kernels.Config(*constants(dim, v_dim, reverse, stages, readers)), maxnreg=registers,
    )  # fmt: skip
    return result


def forward(call: GLACall, final: Tensor | None) -> Tensor:
    ends = state_view(call.initial_state), state_view(final)
    return _scan(call, _decays(call), call.q, call.k, call.v, False, *ends)


def backward(
    call: GLACall, dout: Tensor, dfinal: Tensor | None, dg: Tensor | None, dinitial: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq and dk for each head of v, and dv."""
    (q, k, v, g, initial, *_), decays, count = call, _decays(call), head_chunks(call)
    parts = ceil_div(q.shape[3], _CHUNK)
    of_dq = of_dk = ()  # type: tuple[Tensor, ...]
    if g is not None:
        met = q.new_empty(count, q.shape[3], 1, v.shape[3])
        shares = decays.new_empty(count * parts * by_head.SHARES.value * _CHUNK)
        of_dq, of_dk = (q, met, shares), (k, met, shares)
    dq = _scan(call, decays, dout, v, k, False, state_view(initial, by_keys=True), None, of_dq)
    dk = _scan(call, decays, v, dout, q, True, state_view(dfinal, by_keys=True), None, of_dk)
    dv = _scan(call, decays, k, q, dout, True, state_view(dfinal), state_view(dinitial))
    if g is not None:
        args = gate_view(dg), gate_view(g), shares, limits(call), *_sizes(call), parts, _CHUNK
        start(by_head.sum_shares, count, *args, num_warps=1)
    return dq, dk, dv

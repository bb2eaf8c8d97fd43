"""The parts of gated linear attention in which every chunk is independent."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.gla.kernels import gates, tree
from moda_backends.gla.kernels.gates import operand, product
from moda_backends.triton_common.bounds import Limits, locate
from moda_backends.triton_common.views import View, load_block, row_pointers, store_block

_SIZES = ["sequences", "tokens", "heads"]


class _Chunk(NamedTuple):
    number: Any
    batch: Any
    head: Any
    token: Any
    live: Any
    owned: Any


@triton.jit
def _chunk(
    limits: Limits, sequences: tl.tensor, tokens: tl.tensor, heads: tl.tensor, CHUNK: tl.constexpr
) -> tuple[_Chunk, tl.tensor]:
    """Returns the program's chunk, and whether it has no rows."""
    number, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    span, first, own_end = locate(number, limits, sequences, tokens, tokens, 0, 0, CHUNK, False)
    token = first + tl.arange(0, CHUNK)
    chunk = _Chunk(number, span.batch, head, token, token < span.q_end, token < own_end)
    return chunk, first >= own_end


@triton.jit
def _load(
    view: View, chunk: _Chunk, first: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    rows = row_pointers(view, chunk.batch, chunk.token, chunk.head)
    return load_block(view, rows, chunk.live, first, DIM, WIDTH)


@triton.jit
def _store(view: View, chunk: _Chunk, first: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    rows = row_pointers(view, chunk.batch, chunk.token, chunk.head)
    store_block(view, rows, chunk.owned, first, tile, DIM)


@triton.jit(do_not_specialize=_SIZES)
def prepare(
    readers: View,
    writers: View,
    weights: View,
    across: View,
    q: View,
    k: View,
    g: View,
    limits: Limits,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Applies gates for each channel: q decays from the chunk's start, and k to its end."""
    chunk, is_empty = _chunk(limits, sequences, tokens, heads, CHUNK)
    if is_empty:
        return
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    pairs = tl.zeros([CHUNK, CHUNK], tl.float32)
    for key in tl.range(0, DIM, KEYS, num_stages=1, disable_licm=True):
        queries, keys = _load(q, chunk, key, DIM, KEYS), _load(k, chunk, key, DIM, KEYS)
        logs = gates.finite(_load(g, chunk, key, DIM, KEYS))
        centred, half, is_mild = gates.centred(logs, CHUNK, PRECISION)
        if is_mild:
            reading, writing = queries * tl.exp2(centred), keys * tl.exp2(-centred)
            pairs = product(reading, tl.trans(writing), pairs, PRECISION)
            reading, writing = reading * tl.exp2(half), writing * tl.exp2(half)
        else:
            more, reading, writing = tree.forward(queries, keys, logs, PRECISION, CHUNK)
            pairs += more
        _store(readers, chunk, key, reading * scale, DIM)
        _store(writers, chunk, key, writing, DIM)
        only = tl.arange(0, 1)
        rows = row_pointers(across, chunk.number, only, chunk.head)
        store_block(across, rows, only == 0, key, tl.exp2(2.0 * half), DIM)
    _store(weights, chunk, 0, tl.where(column <= row, pairs * scale, 0.0), CHUNK)


@triton.jit
def _through_states(
    v: View,
    dout: View,
    states: View,
    dstates: View,
    chunk: _Chunk,
    key: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of the decayed q, of the decayed k, and of the decay across the chunk."""
    dqueries, dkeys = tl.zeros([CHUNK, KEYS], tl.float32), tl.zeros([CHUNK, KEYS], tl.float32)
    dacross = tl.zeros([KEYS], tl.float32)
    for first in range(0, V_DIM, VALUES):
        value = first + tl.arange(0, VALUES)
        rows = row_pointers(states, chunk.number, value, chunk.head)
        state = load_block(states, rows, value < V_DIM, key, DIM, KEYS)
        rows = row_pointers(dstates, chunk.number, value, chunk.head)
        dstate = load_block(dstates, rows, value < V_DIM, key, DIM, KEYS)
        dqueries = product(_load(dout, chunk, first, V_DIM, VALUES), state, dqueries, PRECISION)
        dkeys = product(_load(v, chunk, first, V_DIM, VALUES), dstate, dkeys, PRECISION)
        dacross += tl.sum(state.to(tl.float32) * dstate, 0)
    return dqueries, dkeys, dacross[None, :]


@triton.jit
def _by_channel(
    queries: tl.tensor,
    keys: tl.tensor,
    logs: tl.tensor,
    dpairs: tl.tensor,
    dqueries: tl.tensor,
    dkeys: tl.tensor,
    dacross: tl.tensor,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`prepare`'s backward: dq, dk and dg for a tile of channels."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    centred, half, is_mild = gates.centred(logs, CHUNK, PRECISION)
    dacross *= tl.exp2(2.0 * half)
    if is_mild:
        # Rounded once, so that the pairs on one side of a gate cancel from its gradient.
        reading = operand(queries * tl.exp2(centred), PRECISION)
        writing = operand(keys * tl.exp2(-centred), PRECISION)
        dqueries, dkeys = dqueries * tl.exp2(half), dkeys * tl.exp2(half)
        dacross += tl.sum(writing * dkeys, 0)[None, :]
        dqueries = product(dpairs, writing, dqueries, PRECISION)
        dkeys = product(tl.trans(dpairs), reading, dkeys, PRECISION)
        dlogs = gates.sums(column >= row, reading * dqueries - writing * dkeys, PRECISION)
        dqueries, dkeys = dqueries * tl.exp2(centred), dkeys * tl.exp2(-centred)
    else:
        dqueries, dkeys, dlogs = tree.backward(
            queries, keys, logs, dpairs, dqueries, dkeys, PRECISION, CHUNK
        )
    return dqueries, dkeys, dlogs + dacross


@triton.jit(do_not_specialize=_SIZES)
def backward(
    dq: View,
    dk: View,
    dg: View,
    q: View,
    k: View,
    v: View,
    g: View,
    dout: View,
    states: View,
    dstates: View,
    limits: Limits,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """From the state before each chunk and the gradient of the one after it."""
    chunk, is_empty = _chunk(limits, sequences, tokens, heads, CHUNK)
    if is_empty:
        return
    dpairs = tl.zeros([CHUNK, CHUNK], tl.float32)
    for first in range(0, V_DIM, VALUES):
        values = tl.trans(_load(v, chunk, first, V_DIM, VALUES))
        dpairs = product(_load(dout, chunk, first, V_DIM, VALUES), values, dpairs, PRECISION)
    if PER_CHANNEL:
        dpairs = tl.where(chunk.token[None, :] <= chunk.token[:, None], dpairs, 0.0)
    else:
        logs = tl.zeros([CHUNK], tl.float32)
        if g is not None:
            rows = row_pointers(g, chunk.batch, chunk.token, chunk.head)
            logs = tl.load(rows, mask=chunk.live, other=0.0)
        decays = gates.head_decays(logs)
        dpairs = gates.decayed(dpairs, decays, True)
        from_here, everywhere = tl.zeros([CHUNK], tl.float32), 0.0
    dpairs = operand(dpairs * scale, PRECISION)

    for key in tl.range(0, DIM, KEYS, num_stages=1, disable_licm=True):
        dqueries, dkeys, dacross = _through_states(
            v, dout, states, dstates, chunk, key, DIM, V_DIM, PRECISION, CHUNK, KEYS, VALUES
        )
        dqueries *= scale
        queries, keys = _load(q, chunk, key, DIM, KEYS), _load(k, chunk, key, DIM, KEYS)
        if PER_CHANNEL:
            channels = gates.finite(_load(g, chunk, key, DIM, KEYS))
            dqueries, dkeys, dchannels = _by_channel(
                queries, keys, channels, dpairs, dqueries, dkeys, dacross, PRECISION, CHUNK
            )
            _store(dg, chunk, key, dchannels, DIM)
        else:
            queries, keys = operand(queries, PRECISION), operand(keys, PRECISION)
            dqueries, dkeys = dqueries * decays.into[:, None], dkeys * decays.out_of[:, None]
            everywhere += tl.sum(keys * dkeys) + tl.sum(dacross) * decays.across
            dqueries = product(dpairs, keys, dqueries, PRECISION)
            dkeys = product(tl.trans(dpairs), queries, dkeys, PRECISION)
            from_here += tl.sum(queries * dqueries - keys * dkeys, 1)
        _store(dq, chunk, key, dqueries, DIM)
        _store(dk, chunk, key, dkeys, DIM)

    if not PER_CHANNEL and g is not None:
        dlogs = tl.cumsum(from_here, 0, reverse=True) + everywhere
        dlogs = tl.where(logs < gates.RESET, 0.0, dlogs).to(dg.base.dtype.element_ty)
        tl.store(row_pointers(dg, chunk.batch, chunk.token, chunk.head), dlogs, mask=chunk.owned)

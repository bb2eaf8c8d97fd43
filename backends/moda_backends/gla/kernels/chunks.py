"""The parts of gated linear attention in which every chunk is independent.

With a gate for each channel, each kernel runs once for each KIND of channel, which the first run of
`prepare` decides chunk by chunk. In one kernel, the kinds would compete for registers.
"""

import triton
import triton.language as tl

from moda_backends.gla.kernels import gates, tree
from moda_backends.gla.kernels.gates import operand, product
from moda_backends.gla.kernels.places import SIZES, Rows, chunk_of_program, load, shared_by, store
from moda_backends.triton_common.bounds import Limits
from moda_backends.triton_common.views import View, padded

# A tile of neighbouring channels whose gates are mostly strong is TILED, and goes through the tree
# whole. In the other tiles, the MILD run leaves junk in the strong channels, which are then LISTED:
# gathered from all over the head, at twice the cost for each.
MILD, LISTED, TILED = map(tl.constexpr, range(3))


@triton.jit
def _choose(
    kinds: View, whole: Rows, DIM: tl.constexpr, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row with a one for each channel of this run, and their number."""
    each = load(kinds, whole, 0, DIM, padded(DIM))
    chosen = (each != TILED if KIND == MILD else each == KIND) & (tl.arange(0, padded(DIM)) < DIM)
    return chosen.to(tl.int32), tl.sum(chosen.to(tl.int32))


@triton.jit
def _tile(chosen: tl.tensor, first: tl.tensor, KEYS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """The chosen channels from the `first` on, as `load` takes them. The spare are past the end."""
    reached = tl.cumsum(chosen, 1)
    if KIND == LISTED:
        return tl.sum((reached <= first + tl.arange(0, KEYS)[:, None]).to(tl.int32), 1)
    else:  # The rounding only tells the compiler what is aligned.
        return tl.sum((reached <= first).to(tl.int32)) // KEYS * KEYS


@triton.jit(do_not_specialize=SIZES)
def prepare(
    readers: View,
    writers: View,
    weights: View,
    across: View,
    kinds: View,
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
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Applies gates for each channel: q decays from the chunk's start, and k to its end."""
    chunk, whole, is_empty = chunk_of_program(limits, sequences, tokens, heads, CHUNK)
    if is_empty:
        return
    if KIND != MILD:
        chosen, count = _choose(kinds, whole, DIM, KIND)
        if count == 0:
            return
        pairs = load(weights, chunk, 0, CHUNK, CHUNK).to(tl.float32)
    else:
        count, pairs = DIM, tl.zeros([CHUNK, CHUNK], tl.float32)
    for first in tl.range(0, count, KEYS, num_stages=1, disable_licm=True):
        channels = first if KIND == MILD else _tile(chosen, first, KEYS, KIND)
        queries = load(q, shared_by(chunk, GROUP), channels, DIM, KEYS, KIND == LISTED)
        keys = load(k, shared_by(chunk, GROUP), channels, DIM, KEYS, KIND == LISTED)
        logs = gates.finite(load(g, chunk, channels, DIM, KEYS, KIND == LISTED))
        if KIND != MILD:
            given = pairs, queries, keys, logs, scale
            pairs, reading, writing = tree.forward(*given, PRECISION, CHUNK)
            store(readers, chunk, channels, reading, DIM, KIND == LISTED)
            store(writers, chunk, channels, writing, DIM, KIND == LISTED)
        else:
            half, is_mild = gates.half_of_total(logs), gates.are_mild(logs, PRECISION)
            is_tiled = tl.sum(is_mild.to(tl.int32)) < KEYS // 2
            store(across, whole, first, tl.exp2(2.0 * half), DIM)
            each = tl.where(is_tiled, TILED, tl.where(is_mild, MILD, LISTED))
            store(kinds, whole, first, each, DIM)
            if not is_tiled:
                centred = tl.where(is_mild, gates.centred(logs, half, PRECISION), 0.0)
                reading = queries * tl.exp2(centred) * tl.where(is_mild, scale, 0.0)
                writing = keys * tl.exp2(-centred)
                pairs = product(reading, tl.trans(writing), pairs, PRECISION)
                store(readers, chunk, first, reading * tl.exp2(half), DIM)
                store(writers, chunk, first, writing * tl.exp2(half), DIM)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    store(weights, chunk, 0, tl.where(column <= row, pairs, 0.0), CHUNK)


@triton.jit
def _through_states(
    v: View,
    dout: View,
    states: View,
    dstates: View,
    chunk: Rows,
    number: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    AS_LIST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of the decayed q, of the decayed k, and of the decay across the chunk."""
    dqueries, dkeys = tl.zeros([CHUNK, KEYS], tl.float32), tl.zeros([CHUNK, KEYS], tl.float32)
    dacross = tl.zeros([KEYS], tl.float32)
    for first in range(0, V_DIM, VALUES):
        value = first + tl.arange(0, VALUES)
        rows = Rows(number, value, chunk.head, value < V_DIM, value < V_DIM)
        state = load(states, rows, channels, DIM, KEYS, AS_LIST)
        dstate = load(dstates, rows, channels, DIM, KEYS, AS_LIST)
        dqueries = product(load(dout, chunk, first, V_DIM, VALUES), state, dqueries, PRECISION)
        dkeys = product(load(v, chunk, first, V_DIM, VALUES), dstate, dkeys, PRECISION)
        dacross += tl.sum(state.to(tl.float32) * dstate, 0)
    return dqueries, dkeys, dacross[None, :]


@triton.jit
def _under_mild_gates(
    queries: tl.tensor,
    keys: tl.tensor,
    logs: tl.tensor,
    dpairs: tl.tensor,
    dqueries: tl.tensor,
    dkeys: tl.tensor,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What `tree.backward` is for strong ones."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    half = gates.half_of_total(logs)
    centred = gates.centred(logs, half, PRECISION)
    # Rounded once, so that the pairs on one side of a gate cancel from its gradient.
    reading = operand(queries * tl.exp2(centred), PRECISION)
    writing = operand(keys * tl.exp2(-centred), PRECISION)
    dqueries, dkeys = dqueries * tl.exp2(half), dkeys * tl.exp2(half)
    everywhere = tl.sum(writing * dkeys, 0)[None, :]
    dqueries = product(dpairs, writing, dqueries, PRECISION)
    dkeys = product(tl.trans(dpairs), reading, dkeys, PRECISION)
    dlogs = gates.sums(column >= row, reading * dqueries - writing * dkeys, PRECISION)
    return dqueries * tl.exp2(centred), dkeys * tl.exp2(-centred), dlogs + everywhere


@triton.jit(do_not_specialize=SIZES)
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
    across: View,
    kinds: View,
    masks: tl.tensor,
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
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """From the state before each chunk and the gradient of the one after it.

    `across` and `kinds` are from `prepare`, and the MILD run writes the `masks` for the others. All
    three are None if the gates are not for each channel.
    """
    if masks is not None and KIND == MILD:
        if tl.program_id(0) == 0:
            tree.write_masks(masks, CHUNK)
    chunk, whole, is_empty = chunk_of_program(limits, sequences, tokens, heads, CHUNK)
    if is_empty:
        return
    count = DIM
    if kinds is not None:
        chosen, count = _choose(kinds, whole, DIM, KIND)
        if count == 0:
            return
    dpairs = tl.zeros([CHUNK, CHUNK], tl.float32)
    for value in range(0, V_DIM, VALUES):
        values = tl.trans(load(v, chunk, value, V_DIM, VALUES))
        dpairs = product(load(dout, chunk, value, V_DIM, VALUES), values, dpairs, PRECISION)
    if kinds is not None:
        is_pair = chunk.index[None, :] <= chunk.index[:, None]
        dpairs = tl.where(is_pair, dpairs, tl.trans(dpairs) if KIND != MILD else 0.0)
    else:
        logs = gates.of_head(g, chunk)
        decays = gates.head_decays(logs)
        dpairs = gates.decayed(dpairs, decays, True)
        from_here, everywhere = tl.zeros([CHUNK], tl.float32), 0.0
    dpairs = operand(dpairs * scale, PRECISION)

    for first in tl.range(0, count, KEYS, num_stages=1, disable_licm=True):
        channels = first if kinds is None else _tile(chosen, first, KEYS, KIND)
        dqueries, dkeys, dacross = _through_states(
            v, dout, states, dstates, chunk, whole.batch, channels,
            DIM, V_DIM, PRECISION, CHUNK, KEYS, VALUES, KIND == LISTED,
        )  # fmt: skip
        dqueries *= scale
        queries = load(q, shared_by(chunk, GROUP), channels, DIM, KEYS, KIND == LISTED)
        keys = load(k, shared_by(chunk, GROUP), channels, DIM, KEYS, KIND == LISTED)
        if kinds is not None:
            each = gates.finite(load(g, chunk, channels, DIM, KEYS, KIND == LISTED))
            dacross *= load(across, whole, channels, DIM, KEYS, KIND == LISTED)
            given = queries, keys, each, dpairs, dqueries, dkeys
            if KIND != MILD:
                dqueries, dkeys, deach = tree.backward(*given, masks, PRECISION, CHUNK)
            else:
                dqueries, dkeys, deach = _under_mild_gates(*given, PRECISION, CHUNK)
            store(dg, chunk, channels, deach + dacross, DIM, KIND == LISTED)
        else:
            queries, keys = operand(queries, PRECISION), operand(keys, PRECISION)
            dqueries, dkeys = dqueries * decays.into[:, None], dkeys * decays.out_of[:, None]
            everywhere += tl.sum(keys * dkeys) + tl.sum(dacross) * decays.across
            dqueries = product(dpairs, keys, dqueries, PRECISION)
            dkeys = product(tl.trans(dpairs), queries, dkeys, PRECISION)
            from_here += tl.sum(queries * dqueries - keys * dkeys, 1)
        store(dq, chunk, channels, dqueries, DIM, KIND == LISTED)
        store(dk, chunk, channels, dkeys, DIM, KIND == LISTED)

    if kinds is None and g is not None:
        gates.store_head_gradient(dg, chunk, logs, from_here, everywhere)

"""Carries gated linear attention's state along each sequence, a chunk at a time.

The state's gradient obeys the same recurrence backwards, with q and k swapped and dout for v.
States are held as [V, K], so that they stay in registers as the left side of a product.
"""

import triton
import triton.language as tl

from moda_backends.gla.kernels import gates
from moda_backends.gla.kernels.gates import product
from moda_backends.gla.kernels.places import SIZES, Job, job_of
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import (
    View,
    load_block,
    offset,
    only_if,
    row_pointers,
    store_block,
)


@triton.jit
def _first_state(
    states: View,
    job: Job,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tensor:
    if states is None:
        return tl.zeros([VALUES, KEYS], tl.float32)
    else:
        value = job.first_value + tl.arange(0, VALUES)
        rows = row_pointers(states, job.sequence, value, job.head)
        live = only_if(value < V_DIM, job.exists)
        return load_block(states, rows, live, job.first_key, DIM, KEYS)


@triton.jit
def _store_last_state(
    states: View, job: Job, state: tl.tensor, DIM: tl.constexpr, V_DIM: tl.constexpr
) -> None:
    if states is not None:
        value = job.first_value + tl.arange(0, state.shape[0])
        rows = row_pointers(states, job.sequence, value, job.head)
        store_block(states, rows, only_if(value < V_DIM, job.exists), job.first_key, state, DIM)


@triton.jit
def _gate(
    g: View,
    job: Job,
    chunk: tl.tensor,
    chunks: tl.tensor,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> tl.tensor:
    """A chunk's decay for each channel, or its tokens' gates."""
    if g is None:
        return tl.zeros([CHUNK], tl.float32)
    elif PER_CHANNEL:
        key = job.first_key + tl.arange(0, KEYS)
        row = row_pointers(g, job.first_chunk + chunk, 0, job.head)
        return tl.load(
            row + key, mask=only_if(key < DIM, (chunk >= 0) & (chunk < chunks)), other=0.0
        )
    else:
        token = job.begin + chunk * CHUNK + tl.arange(0, CHUNK)
        live = only_if(token < job.end, chunk >= 0)
        return tl.load(row_pointers(g, job.batch, token, job.head), mask=live, other=0.0)


@triton.jit
def _carry(
    result: View,
    q: View,
    k: View,
    v: View,
    first_state: View,
    last_state: View,
    states_met: View,
    g: View,
    weights: View,
    job: Job,
    scale: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    PER_CHANNEL: tl.constexpr = weights is not None
    STEP: tl.constexpr = -1 if REVERSE else 1
    batch, head, first_key = job.batch, job.head, job.first_key
    value = job.first_value + tl.arange(0, VALUES)
    state = _first_state(first_state, job, DIM, V_DIM, KEYS, VALUES)

    steps, chunks = tl.arange(0, CHUNK), tl.cdiv(job.owned_end - job.begin, CHUNK)
    first = chunks - 1 if REVERSE else 0
    # The compiler fetches only a product's operands ahead.
    upcoming = _gate(g, job, first, chunks, DIM, CHUNK, KEYS, PER_CHANNEL)
    for turn in range(chunks):
        chunk = first + STEP * turn
        token = job.begin + chunk * CHUNK + steps
        live, gate = token < job.end, upcoming
        upcoming = _gate(g, job, chunk + STEP, chunks, DIM, CHUNK, KEYS, PER_CHANNEL)
        rows = row_pointers(k, batch, token, head // GROUP)
        keys = load_block(k, rows, live, first_key, DIM, KEYS)
        rows = row_pointers(v, batch, token, head)
        values = tl.trans(load_block(v, rows, live, job.first_value, V_DIM, VALUES))
        if not PER_CHANNEL:
            decays = gates.head_decays(gate)
            reading = decays.out_of if REVERSE else decays.into * scale
            writing = decays.into * scale if REVERSE else decays.out_of
        if states_met is not None:
            rows = row_pointers(states_met, job.first_chunk + chunk, value, head)
            store_block(states_met, rows, value < V_DIM, first_key, state, DIM)

        if result is not None:
            rows = row_pointers(q, batch, token, head // GROUP)
            queries = tl.trans(load_block(q, rows, live, first_key, DIM, KEYS))
            out = product(state, queries, None, PRECISION)
            if PER_CHANNEL:
                rows = row_pointers(weights, batch, token, head)
                pairs = load_block(weights, rows, only_if(live, first_key == 0), 0, CHUNK, CHUNK)
                pairs = pairs if REVERSE else tl.trans(pairs)
            else:
                out *= reading[None, :]
                pairs = product(keys, queries, None, PRECISION) * scale
                pairs = gates.decayed(pairs, decays, REVERSE)
            out = tl.trans(product(values, pairs, out, PRECISION))
            rows = row_pointers(result, job.out_batch, token, head)
            store_block(result, rows, token < job.owned_end, job.first_value, out, V_DIM)

        if PER_CHANNEL:
            state = product(values, keys, state * gate[None, :], PRECISION)
        else:
            state = product(values * writing[None, :], keys, state * decays.across, PRECISION)

    _store_last_state(last_state, job, state, DIM, V_DIM)


@triton.jit(do_not_specialize=SIZES)
def scan(
    result: View,
    q: View,
    k: View,
    v: View,
    initial: View,
    final: View,
    dout: View,
    dinitial: View,
    dfinal: View,
    states: View,
    dstates: View,
    g: View,
    weights: View,
    offsets: tl.tensor,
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
    GROUP: tl.constexpr,
) -> None:
    """Writes the output or, given `dout`, dv and the `states` and `dstates` that the chunks meet.

    States are rows of [N or chunks, V, H, K]. Each tile of K writes its own `result`, stacked on
    the batch axis, to be added up. With gates for each channel, `chunks.prepare` has applied
    them and the scale to q, k and the `weights` within chunks, and `g` is the decay across each.
    """
    each_way = tl.num_programs(0) if dout is None else tl.num_programs(0) // 2
    program = tl.program_id(0) % each_way
    job = job_of(program, offsets, sequences, tokens, heads, DIM, V_DIM, CHUNK, KEYS, VALUES)
    if dout is None:
        _carry(
            result, q, k, v, initial, final, None, g, weights, job, scale,
            DIM, V_DIM, PRECISION, CHUNK, KEYS, VALUES, GROUP, False,
        )  # fmt: skip
    elif tl.program_id(0) < each_way:
        _carry(
            result, k, q, dout, dfinal, dinitial, dstates, g, weights, job, scale,
            DIM, V_DIM, PRECISION, CHUNK, KEYS, VALUES, GROUP, True,
        )  # fmt: skip
    else:
        _carry(
            None, None, k, v, initial, None, states, g, weights, job, scale,
            DIM, V_DIM, PRECISION, CHUNK, KEYS, VALUES, GROUP, False,
        )  # fmt: skip


@triton.jit
def _row(
    view: View, job: Job, token: tl.tensor, columns: tl.tensor, DIM: tl.constexpr,
    GROUP: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    cells = row_pointers(view, job.batch, token, job.head // GROUP) + offset(columns, view.dim)
    return tl.load(cells, mask=only_if(columns < DIM, token < job.end), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=SIZES)
def step(
    result: View,
    q: View,
    k: View,
    v: View,
    first_state: View,
    last_state: View,
    g: View,
    offsets: tl.tensor,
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
    GROUP: tl.constexpr,
) -> None:
    """The recurrence itself, a token at a time: the host cannot tell that each packed sequence has
    only one. A tile holds all of K. A gate for each head comes with a `dim` stride of 0.
    """
    program = tl.program_id(0)
    job = job_of(program, offsets, sequences, tokens, heads, DIM, V_DIM, CHUNK, KEYS, VALUES)
    state = _first_state(first_state, job, DIM, V_DIM, KEYS, VALUES)
    key, value = tl.arange(0, KEYS), job.first_value + tl.arange(0, VALUES)
    for token in range(job.begin, job.owned_end):
        queries, keys = _row(q, job, token, key, DIM, GROUP), _row(k, job, token, key, DIM, GROUP)
        if g is not None:
            state *= tl.exp2(_row(g, job, token, key, DIM) * LOG2_E)[None, :]
        state += _row(v, job, token, value, V_DIM)[:, None] * keys[None, :]
        out = (tl.sum(state * queries[None, :], 1) * scale).to(result.base.dtype.element_ty)
        row = row_pointers(result, job.batch, token, job.head)
        tl.store(row + value, out, mask=value < V_DIM)
    _store_last_state(last_state, job, state, DIM, V_DIM)

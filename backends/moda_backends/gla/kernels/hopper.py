"""The scan for Hopper under one gate for each head, in Gluon.

Only the state must go chunk by chunk, so the *carrier* does nothing else. It hands each chunk's
state to a *reader*, which multiplies the queries by it and adds the pairs within the chunk.

Each gradient is the same scan over other tensors:

    result   queries  keys   values  direction
    out      q        k      v       forwards
    dv       k        q      dout    backwards
    dq       dout     v      k       forwards
    dk       v        dout   q       backwards

A program holds the state for 64 columns of the values, as [those, the keys' columns].
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moda_backends.gla.kernels import heads as by_head
from moda_backends.gla.kernels.places import SIZES, Job, job_of
from moda_backends.triton_common import bulk, roles
from moda_backends.triton_common.bulk import Described, Rows, Shared
from moda_backends.triton_common.roles import ROWS, Ring
from moda_backends.triton_common.views import View, offset, row_pointers

_PAIRS = gl.constexpr(roles.product(ROWS.value))


class Config(NamedTuple):
    """Each is a `gl.constexpr`."""

    DIM: Any  # of the queries and keys
    V_DIM: Any
    REVERSE: Any
    STAGES: Any
    READERS: Any


class _Pipes(NamedTuple):
    loaded: Ring
    handed: Ring
    queries: Shared
    keys: Shared
    narrow: Shared  # the values, and then any partners
    decays: Shared
    states: Shared  # for each reader, and then any that the scan for dq met
    staged: Shared  # the result, on its way


class _Inputs(NamedTuple):
    queries: Rows
    keys: Rows
    narrow: Rows  # the values: Triton's tuples keep that name for themselves
    partners: Rows
    key_group: gl.tensor  # heads of the state to one of the queries and keys
    value_group: gl.tensor


class _Walk(NamedTuple):
    job: Job
    chunks: gl.tensor
    heads: gl.tensor


@gluon.jit
def _chunk(walk: _Walk, turn: gl.tensor, c: Config) -> gl.tuple:
    """Its first token, and its number among all heads' chunks."""
    chunk = walk.chunks - 1 - turn if c.REVERSE else turn
    job = walk.job
    return job.begin + chunk * ROWS, (job.first_chunk + chunk) * walk.heads + job.head


@gluon.jit
def _state_corner(met: Rows, walk: _Walk, number: gl.tensor, c: Config) -> gl.tuple:
    return bulk.corner(met, number, 0 * number, walk.job.first_value, c.V_DIM)


@gluon.jit
def _fetch(rows: Rows, place: gl.tuple, arrival: Shared, buffer: Shared) -> None:
    bulk.copy_in(rows.tiles, bulk.corner(rows, *place), arrival, buffer)


@gluon.jit
def _load(
    pipes: _Pipes, walk: _Walk, given: _Inputs, decays: Described, met: Rows, c: Config
) -> None:
    FOR_GATES: gl.constexpr = met.tiles is not None
    WIDE: gl.constexpr = (2 + (FOR_GATES and c.REVERSE)) * given.keys.tiles.block_type.nbytes
    NARROW: gl.constexpr = (1 + FOR_GATES) * given.narrow.tiles.block_type.nbytes
    job = walk.job
    key_head, value_head = job.head // given.key_group, job.head // given.value_group
    for turn in range(walk.chunks):
        token, number = _chunk(walk, turn, c)
        arrival = roles.to_fill(pipes.loaded, turn, WIDE + NARROW + 4 * by_head.DECAYS * ROWS)
        stage = roles.stage(pipes.loaded, turn)
        whole = job.batch, key_head, token, job.end
        part = job.batch, value_head, token, job.end, job.first_value
        _fetch(given.queries, whole, arrival, pipes.queries.index(stage))
        _fetch(given.keys, whole, arrival, pipes.keys.index(stage))
        _fetch(given.narrow, part, arrival, pipes.narrow.index(stage))
        if FOR_GATES:
            _fetch(given.partners, part, arrival, pipes.narrow.index(c.STAGES + stage))
        for row in gl.static_range(by_head.DECAYS):
            start = (number * by_head.DECAYS + row) * ROWS
            bulk.copy_in(decays, [start], arrival, pipes.decays.index(row * c.STAGES + stage))
        if FOR_GATES and c.REVERSE:
            corner = _state_corner(met, walk, number, c)
            bulk.copy_in(met.tiles, corner, arrival, pipes.states.index(c.READERS + stage))


@gluon.jit
def _decays(
    pipes: _Pipes, stage: gl.tensor, ROW: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr,
    c: Config,
) -> gl.tensor:  # fmt: skip
    """One row of a chunk's decays, to be broadcast along AXIS."""
    decays = pipes.decays.index(ROW * c.STAGES + stage).load(gl.SliceLayout(AXIS, LAYOUT))
    return gl.expand_dims(decays, AXIS)


@gluon.jit
def _share(
    shares: gl.tensor, walk: _Walk, number: gl.tensor, WHICH: gl.constexpr, terms: gl.tensor,
    c: Config,
) -> None:  # fmt: skip
    """Writes the sum of each row of terms, for `heads.sum_shares`."""
    tile = number * ((c.V_DIM + ROWS - 1) // ROWS) + walk.job.first_value // ROWS
    sums = gl.sum(terms, 1)
    row = WHICH * ROWS + gl.arange(0, ROWS, sums.type.layout)
    gl.store(shares + offset(tile, by_head.SHARES * ROWS) + row, sums)


@gluon.jit
def _state_cells(states: View, job: Job, WIDTH: gl.constexpr, c: Config) -> gl.tuple:
    row = job.first_value + gl.arange(0, ROWS, gl.SliceLayout(1, roles.product(WIDTH)))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, roles.product(WIDTH)))[None, :]
    cells = row_pointers(states, job.sequence, row, job.head) + offset(column, states.dim)
    return cells, (row < c.V_DIM) & (column < c.DIM) & job.exists


@gluon.jit
def _carry(
    pipes: _Pipes, walk: _Walk, first: View, last: View, met: Rows, shares: gl.tensor, c: Config
) -> None:
    WIDTH: gl.constexpr = pipes.keys.shape[5]
    DTYPE: gl.constexpr = pipes.keys.dtype
    WRITING: gl.constexpr = by_head.INTO if c.REVERSE else by_head.OUT_OF
    SAVES: gl.constexpr = met.tiles is not None and not c.REVERSE
    state = roles.blank(WIDTH)
    if first is not None:
        state = gl.load(*_state_cells(first, walk.job, WIDTH, c), 0.0)
    for turn in range(walk.chunks):
        number = _chunk(walk, turn, c)[1]
        if SAVES:
            tma.store_wait(c.READERS - 1)  # for the copy that still reads this turn's buffer
        arrival = roles.to_fill(pipes.handed, turn, 0)
        handed = pipes.states.index(roles.stage(pipes.handed, turn))
        bulk.barrier()
        bulk.flat(handed).store(state.to(DTYPE))
        hopper.fence_async_shared()
        bulk.barrier()
        mbarrier.arrive(arrival)
        if SAVES:
            bulk.copy_out(met.tiles, _state_corner(met, walk, number, c), handed)

        stage = roles.wait(pipes.loaded, turn)
        state *= _decays(pipes, stage, by_head.ACROSS, 1, roles.product(WIDTH), c)
        if met.tiles is not None and c.REVERSE:
            before = bulk.flat(pipes.states.index(c.READERS + stage)).load(roles.product(WIDTH))
            _share(shares, walk, number, by_head.OF_STATE, state * before, c)
        values = bulk.flat(pipes.narrow.index(stage)).permute([1, 0]).load(_PAIRS)
        written = (values * _decays(pipes, stage, WRITING, 0, _PAIRS, c)).to(DTYPE)
        keys = bulk.flat(pipes.keys.index(stage))
        adding = hopper.warpgroup_mma(roles.operand(written, WIDTH), keys, state, is_async=True)
        state = hopper.warpgroup_mma_wait(0, [adding])
        bulk.barrier()
        roles.free(pipes.loaded, turn)
    if last is not None:
        cells, live = _state_cells(last, walk.job, WIDTH, c)
        gl.store(cells, state, live)
    tma.store_wait(0)


@gluon.jit
def _start_reading(queries: Shared, tile: Shared) -> gl.tensor:
    right = bulk.flat(tile).permute([1, 0])
    return hopper.warpgroup_mma(queries, right, roles.blank(ROWS), use_acc=False, is_async=True)


@gluon.jit
def _gaps(pipes: _Pipes, stage: gl.tensor, ROW: gl.constexpr, c: Config) -> gl.tensor:
    """Between each pair of tokens: the later one's running sum, less the earlier one's."""
    rows, columns = (
        _decays(pipes, stage, ROW, 1, _PAIRS, c),
        _decays(pipes, stage, ROW, 0, _PAIRS, c),
    )
    return columns - rows if c.REVERSE else rows - columns


@gluon.jit
def _read(
    W: gl.constexpr, pipes: _Pipes, walk: _Walk, result: Rows, shares: gl.tensor, scale: gl.tensor,
    c: Config,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = pipes.keys.dtype
    READING: gl.constexpr = by_head.OUT_OF if c.REVERSE else by_head.INTO
    job, staged = walk.job, pipes.staged.index(W)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, _PAIRS))[:, None]
    column = gl.arange(0, ROWS, gl.SliceLayout(0, _PAIRS))[None, :]
    is_seen = column >= row if c.REVERSE else column <= row
    for turn in range(W, walk.chunks, c.READERS):
        token, number = _chunk(walk, turn, c)
        # The state comes first: it shows that earlier chunks have loaded. A barrier tells only odd
        # laps from even ones, so a reader that skips turns could otherwise pass a lap too soon.
        state = pipes.states.index(roles.wait(pipes.handed, turn))
        stage = roles.wait(pipes.loaded, turn)
        queries = bulk.flat(pipes.queries.index(stage))
        recalling = _start_reading(queries, state)
        pairing = _start_reading(queries, pipes.keys.index(stage))
        logs = _gaps(pipes, stage, by_head.HIGH, c) + _gaps(pipes, stage, by_head.LOW, c)
        decays = gl.exp2(gl.where(is_seen, logs, float("-inf"))) * scale
        out, pairs, decays = hopper.warpgroup_mma_wait(0, [recalling, pairing, decays])
        tma.store_wait(0)
        bulk.barrier()
        roles.free(pipes.handed, turn)

        out *= _decays(pipes, stage, READING, 1, _PAIRS, c)
        if shares is not None:
            partners = bulk.flat(pipes.narrow.index(c.STAGES + stage)).load(_PAIRS)
            if c.REVERSE:
                _share(shares, walk, number, by_head.OF_WRITING, out * partners, c)
        weights = roles.operand((pairs * decays).to(DTYPE), ROWS)
        values = bulk.flat(pipes.narrow.index(stage))
        out = hopper.warpgroup_mma_wait(
            0, [hopper.warpgroup_mma(weights, values, out, is_async=True)]
        )
        bulk.flat(staged).store(out.to(DTYPE))
        hopper.fence_async_shared()
        bulk.barrier()
        roles.free(pipes.loaded, turn)
        place = job.batch, job.head, token, job.owned_end, job.first_value
        bulk.copy_out(result.tiles, bulk.corner(result, *place), staged)
        if shares is not None:
            WHICH: gl.constexpr = by_head.OF_KEYS if c.REVERSE else by_head.OF_QUERIES
            _share(shares, walk, number, WHICH, out * partners, c)
    tma.store_wait(0)


_SAMPLES = [f"{x}_sample" for x in ("result", "query", "key", "value", "partner", "met")]


@gluon.jit(do_not_specialize=[*SIZES, *_SAMPLES, "key_group", "value_group"])
def scan(
    result: Described, result_sample: gl.tensor, queries: Described, query_sample: gl.tensor,
    keys: Described, key_sample: gl.tensor, values: Described, value_sample: gl.tensor,
    partners: Described, partner_sample: gl.tensor, met: Described, met_sample: gl.tensor,
    shares: gl.tensor, decays: Described, first: View, last: View, offsets: gl.tensor,
    sequences: gl.tensor, tokens: gl.tensor, heads: gl.tensor, key_group: gl.tensor,
    value_group: gl.tensor, scale: gl.tensor, c: Config,
) -> None:  # fmt: skip
    """`first` and `last` are states. For dg, the scans for dq and dk also write `shares`: the
    products of their results with their `partners`, q and k, and of the states that they `met`,
    which the first saves for the second.
    """
    WIDTH: gl.constexpr = keys.block_type.shape[4]
    FOR_GATES: gl.constexpr = shares is not None
    program = gl.program_id(0)
    job = job_of(program, offsets, sequences, tokens, heads, c.DIM, c.V_DIM, ROWS, WIDTH, ROWS)
    walk = _Walk(job, gl.cdiv(job.owned_end - job.begin, ROWS), heads)
    pipes = _Pipes(
        roles.ring(c.STAGES, 2), roles.ring(c.READERS, 1),
        bulk.buffers(queries, c.STAGES), bulk.buffers(keys, c.STAGES),
        bulk.buffers(values, (1 + FOR_GATES) * c.STAGES),
        bulk.buffers(decays, by_head.DECAYS * c.STAGES),
        bulk.buffers(keys, c.READERS + (FOR_GATES and c.REVERSE) * c.STAGES),
        bulk.buffers(result, c.READERS),
    )  # fmt: skip
    hopper.fence_async_shared()
    given = _Inputs(
        Rows(queries, query_sample), Rows(keys, key_sample), Rows(values, value_sample),
        Rows(partners, partner_sample), key_group, value_group,
    )  # fmt: skip
    to, saved = Rows(result, result_sample), Rows(met, met_sample)
    if c.READERS == 1:
        gl.warp_specialize([
            (_carry, (pipes, walk, first, last, saved, shares, c)),
            (_read, (0, pipes, walk, to, shares, scale, c)),
            (_load, (pipes, walk, given, decays, saved, c)),
        ], [4, 1], [216, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_carry, (pipes, walk, first, last, saved, shares, c)),
            (_read, (0, pipes, walk, to, shares, scale, c)),
            (_read, (1, pipes, walk, to, shares, scale, c)),
            (_load, (pipes, walk, given, decays, saved, c)),
        ], [4, 4, 1], [160, 160, 40])  # fmt: skip

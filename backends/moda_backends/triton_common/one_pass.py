"""Attention's backward in one pass, for Hopper, in Gluon: five products in place of seven.

A job is one query head and 128 keys, half for each consumer, and walks over the tiles of queries.
It keeps dk and dv in registers, and adds each step's dq to a float32 sum by a bulk copy. Programs
add in any order, so the last bits differ from run to run.

dq needs the logits' gradient from both consumers. It is multiplied a step late, so that they need
not keep in step: one can take its exponentials while the other has the tensor cores.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moda_backends.triton_common import bulk, roles, sums
from moda_backends.triton_common.bulk import Described, Rows, Shared
from moda_backends.triton_common.roles import ROWS, Mailbox, Queue, Ring
from moda_backends.triton_common.views import View, cells_of, row_pointers

KEYS = gl.constexpr(128)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_TERMS = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1))
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Config(NamedTuple):
    """Each is a `gl.constexpr`."""

    DIM: Any
    V_DIM: Any
    WIDTH: Any
    STEP: Any  # queries
    TERMS: Any  # numbers for each query. The second, if there are any, is -delta.


class Walk(NamedTuple):
    """A tile's keys end at `end`, and meet the queries in [start, stop)."""

    end: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    clear_start: gl.tensor  # These queries see all of its keys.
    clear_stop: gl.tensor
    block: gl.tensor  # the number of the query tile at `start`
    gaps: gl.tuple  # the start and the end of each run of queries that it leaves out


class Step(NamedTuple):
    """The `row`s of a tile of keys, and the queries from `token`."""

    records: gl.tensor
    tile: gl.tensor
    row: gl.tensor
    token: gl.tensor
    is_clear: gl.tensor
    terms: Shared
    stage: gl.tensor


class _Inputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    dout: Rows


class _Sizes(NamedTuple):
    records: gl.tensor
    q_tiles: gl.tensor
    k_tiles: gl.tensor
    key_sums: gl.tensor  # the block at which those of dk and dv begin
    group: gl.tensor
    dk_scale: gl.tensor
    dv_scale: gl.tensor


class _Pipes(NamedTuple):
    box: Mailbox
    held: Ring
    walked: Ring
    keys: Shared  # and then the values
    queries: Shared
    dresults: Shared
    terms: Shared
    dlogits: Shared  # of even steps, and of odd ones
    ended: Shared  # a barrier that both consumers reach after each step
    staged: Shared  # a block on its way to the sums, for each consumer


@gluon.jit
def term(step: Step, WHICH: gl.constexpr) -> gl.tensor:
    COLUMNS: gl.constexpr = gl.SliceLayout(0, roles.product(step.terms.shape[1]))
    return step.terms.index(2 * WHICH + step.stage).load(COLUMNS)[None, :]


@gluon.jit
def _after(walk: Walk, token: gl.tensor, c: Config) -> gl.tensor:
    token += c.STEP
    for each in gl.static_range(len(walk.gaps) // 2):
        token = gl.where(token == walk.gaps[2 * each], walk.gaps[2 * each + 1], token)
    return token


@gluon.jit
def _query_tile(
    walk: Walk, head: gl.tensor, token: gl.tensor, sizes: _Sizes, c: Config
) -> gl.tensor:
    steps = (token - walk.start).to(gl.uint32) // c.STEP
    return head * sizes.q_tiles + walk.block + steps.to(gl.int32)


@gluon.jit
def _load(
    pipes: _Pipes, queue: Queue, given: _Inputs, terms: Described, sizes: _Sizes,
    WALK: gl.constexpr, c: Config,
) -> None:  # fmt: skip
    BYTES: gl.constexpr = 2 * given.q.tiles.block_type.nbytes + 4 * c.TERMS * c.STEP
    jobs, held, used = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile, head = roles.take(queue, pipes.box, jobs, False)
    while tile >= 0:
        place, walk = sums.place_of(sizes.records, tile), WALK(sizes.records, tile)
        token = walk.start
        while token < walk.stop:
            arrival = roles.to_fill(pipes.walked, used, BYTES)
            stage = roles.stage(pipes.walked, used)
            corner = bulk.corner(given.q, place.batch, head, token, walk.stop)
            bulk.copy_in(given.q.tiles, corner, arrival, pipes.queries.index(stage))
            corner = bulk.corner(given.dout, place.batch, head, token, walk.stop)
            bulk.copy_in(given.dout.tiles, corner, arrival, pipes.dresults.index(stage))
            for each in gl.static_range(c.TERMS):
                start = (_query_tile(walk, head, token, sizes, c) * c.TERMS + each) * c.STEP
                bulk.copy_in(terms, [start], arrival, pipes.terms.index(2 * each + stage))
            if token == walk.start:  # Only now, since the last job needs its keys until it ends.
                arrival = roles.to_fill(pipes.held, held, 2 * given.k.tiles.block_type.nbytes)
                for each in gl.static_range(2):
                    rows, key = given.v if each else given.k, place.first + place.shift
                    corner = bulk.corner(rows, place.batch, head // sizes.group, key, walk.end)
                    bulk.copy_in(rows.tiles, corner, arrival, pipes.keys.index(each))
                held += 1
            token = _after(walk, token, c)
            used += 1
        jobs += 1
        tile, head = roles.take(queue, pipes.box, jobs, False)


@gluon.jit
def _start_pairs(W: gl.constexpr, held: Shared, walked: Shared) -> gl.tensor:
    own, unused = bulk.flat(held).slice(W * ROWS, ROWS), roles.blank(walked.shape[0])
    return hopper.warpgroup_mma(own, walked.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_adding(acc: gl.tensor, pairs: gl.tensor, walked: Shared) -> gl.tensor:
    return hopper.warpgroup_mma(roles.operand(pairs, walked.shape[1]), walked, acc, is_async=True)


@gluon.jit
def _start_last_dq(W: gl.constexpr, pipes: _Pipes, used: gl.tensor) -> gl.tensor:
    """Of the step before. Each consumer takes half of the queries or half of the channels."""
    dlogits, keys = pipes.dlogits.index((used & 1) ^ 1), bulk.flat(pipes.keys.index(0))
    if keys.shape[1] > ROWS:
        left, right = dlogits, keys.slice(W * ROWS, ROWS, 1)
    else:
        left, right = dlogits.slice(W * ROWS, ROWS, 1), keys
    unused = roles.blank(ROWS)
    return hopper.warpgroup_mma(left.permute([1, 0]), right, unused, use_acc=False, is_async=True)


@gluon.jit
def _add_block(total: Described, index: gl.tensor, block: gl.tensor, staged: Shared) -> None:
    tma.store_wait(0)
    bulk.barrier()
    staged.store(sums.as_held(block))
    hopper.fence_async_shared()
    bulk.barrier()
    bulk.add_out(total, [index * staged.shape[0], 0], staged)


@gluon.jit
def _add(total: Described, index: gl.tensor, acc: gl.tensor, staged: Shared) -> None:
    if acc.shape[1] == ROWS:
        _add_block(total, index, acc, staged)
    else:
        left, right = gl.split(acc.reshape([ROWS, 2, ROWS]).permute([0, 2, 1]))
        _add_block(total, 2 * index, left, staged)
        _add_block(total, 2 * index + 1, right, staged)


@gluon.jit
def _store(
    W: gl.constexpr, view: View, place: sums.Place, head: gl.tensor, acc: gl.tensor,
    DIM: gl.constexpr,
) -> None:  # fmt: skip
    token = sums.tokens_of(place, W * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, _BY_ROWS)), KEYS)
    column = gl.arange(0, acc.shape[1], gl.SliceLayout(0, _BY_ROWS))[None, :]
    cells = cells_of(view, row_pointers(view, place.batch, token, head), column, DIM)
    rounded = gl.convert_layout(acc.to(view.base.dtype.element_ty), _BY_ROWS)
    gl.store(cells, rounded, (token < place.own_end)[:, None] & (column < DIM))


@gluon.jit
def _consume(
    W: gl.constexpr, pipes: _Pipes, total: Described, dk: View, dv: View, sizes: _Sizes,
    extra: gl.tuple, WALK: gl.constexpr, WEIGH: gl.constexpr, c: Config,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = pipes.keys.dtype
    row = W * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, roles.product(c.STEP)))
    jobs, held, used = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    staged = pipes.staged.index(W)
    tile, head = roles.receive(pipes.box, jobs)
    while tile >= 0:
        walk = WALK(sizes.records, tile)
        dkeys, dvalues = roles.blank(c.WIDTH), roles.blank(c.WIDTH)
        if walk.start < walk.stop:
            token, block = walk.start, -1  # The first step has no step before it.
            roles.wait(pipes.held, held)
            while token < walk.stop:
                stage = roles.wait(pipes.walked, used)
                queries = bulk.flat(pipes.queries.index(stage))
                dresults = bulk.flat(pipes.dresults.index(stage))
                is_clear = (token >= walk.clear_start) & (token + c.STEP <= walk.clear_stop)
                step = Step(sizes.records, tile, row, token, is_clear, pipes.terms, stage)
                logits = _start_pairs(W, pipes.keys.index(0), queries)
                dweights = _start_pairs(W, pipes.keys.index(1), dresults)
                # Products end in order. A wait names how many of the latest may still run.
                weights, slopes = WEIGH(hopper.warpgroup_mma_wait(1, [logits]), step, *extra)
                dpairs = hopper.warpgroup_mma_wait(0, [dweights])
                if c.TERMS > 0:
                    dpairs += term(step, 1)
                dlogits = (dpairs * slopes).to(DTYPE)
                dv_sum = _start_adding(dvalues, weights.to(DTYPE), dresults)
                dk_sum = _start_adding(dkeys, dlogits, queries)

                mbarrier.wait(pipes.ended, (used & 1) ^ 1)
                pipes.dlogits.index(used & 1).slice(W * ROWS, ROWS).store(dlogits)
                hopper.fence_async_shared()
                dq = _start_last_dq(W, pipes, used)
                dvalues, dkeys = hopper.warpgroup_mma_wait(1, [dv_sum, dk_sum])
                roles.free(pipes.walked, used)
                dqueries = hopper.warpgroup_mma_wait(0, [dq])
                bulk.barrier()
                mbarrier.arrive(pipes.ended)
                if block >= 0:
                    _add(total, block, dqueries, staged)
                block = 2 * _query_tile(walk, head, token, sizes, c) + W
                token = _after(walk, token, c)
                used += 1
            mbarrier.wait(pipes.ended, (used & 1) ^ 1)
            last = hopper.warpgroup_mma_wait(0, [_start_last_dq(W, pipes, used)])
            roles.free(pipes.held, held)
            held += 1
            _add(total, block, last, staged)
            if dk is None:
                block = (head // sizes.group * sizes.k_tiles + tile) * 4 + W
                block += sizes.key_sums // (c.WIDTH // ROWS)
                _add(total, block, dkeys, staged)
                _add(total, block + 2, dvalues, staged)
        if dk is not None:
            place = sums.place_of(sizes.records, tile)
            _store(W, dk, place, head, dkeys * sizes.dk_scale, c.DIM)
            _store(W, dv, place, head, dvalues * sizes.dv_scale, c.V_DIM)
        jobs += 1
        tile, head = roles.receive(pipes.box, jobs)
    tma.store_wait(0)


_SIZES = ["q_sample", "k_sample", "v_sample", "dout_sample", "tiles", "units", "heads", "together"]
_SIZES += ["group", "q_tiles", "k_tiles", "key_sums"]


def kernel_for(walk: Any, weigh: Any) -> Any:
    """`walk(records, tile)` returns a `Walk`. `weigh(logits, step, *extra)` returns the weights of
    a [keys, queries] tile, and the slopes that turn their gradient, less delta, into the logits'.

    Without `dk` and `dv` to write, the kernel adds them to `total` too, as a group's heads must.
    """

    @gluon.jit(do_not_specialize=_SIZES)
    def backward(
        q: Described, q_sample: gl.tensor, k: Described, k_sample: gl.tensor, v: Described,
        v_sample: gl.tensor, dout: Described, dout_sample: gl.tensor, terms: Described,
        total: Described, dk: View, dv: View, records: gl.tensor, tiles: gl.tensor,
        units: gl.tensor, heads: gl.tensor, together: gl.tensor, group: gl.tensor,
        q_tiles: gl.tensor, k_tiles: gl.tensor, key_sums: gl.tensor, dk_scale: gl.tensor,
        dv_scale: gl.tensor, extra: gl.tuple, c: Config,
    ) -> None:  # fmt: skip
        pipes = _Pipes(
            roles.mailbox(2), roles.ring(1, 2), roles.ring(2, 2),
            bulk.buffers(k, 2), bulk.buffers(q, 2), bulk.buffers(dout, 2),
            gl.allocate_shared_memory(gl.float32, [max(2 * c.TERMS, 1), c.STEP], _TERMS),
            gl.allocate_shared_memory(k.dtype, [2, KEYS, c.STEP], _SWIZZLED),
            roles.barriers(1, 2).index(0), bulk.buffers(total, 2),
        )  # fmt: skip
        hopper.fence_async_shared()
        given = _Inputs(
            Rows(q, q_sample), Rows(k, k_sample), Rows(v, v_sample), Rows(dout, dout_sample)
        )
        queue = Queue(records, tiles, units, heads, together)
        sizes = _Sizes(records, q_tiles, k_tiles, key_sums, group, dk_scale, dv_scale)
        WALK: gl.constexpr = walk
        WEIGH: gl.constexpr = weigh
        # The loader goes first, and gets the 24 registers that are left. With a consumer first,
        # ptxas 12.8 spills the other's softmax, which costs a tenth of the time.
        gl.warp_specialize([
            (_load, (pipes, queue, given, terms, sizes, WALK, c)),
            (_consume, (0, pipes, total, dk, dv, sizes, extra, WALK, WEIGH, c)),
            (_consume, (1, pipes, total, dk, dv, sizes, extra, WALK, WEIGH, c)),
        ], [4, 4], [240, 240])  # fmt: skip

    return backward

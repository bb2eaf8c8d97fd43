"""The sequence part's forward for Hopper, in Gluon. Slots can follow the keys, as further steps.

Each consumer holds 64 queries: HEADS heads of one group, one after the other. In its turn it starts
a step's logits and the last step's weighted values, and then takes the softmax while the next
consumer has its turn. So the tensor cores have work while the exponentials run.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from moda_backends.moda.kernels import masks, plan
from moda_backends.triton_common import bulk, roles, softmax, sums
from moda_backends.triton_common.bulk import Described, Rows, Shared, Slots
from moda_backends.triton_common.roles import ROWS, Mailbox, Queue, Ring
from moda_backends.triton_common.views import lse_index

KEYS = gl.constexpr(128)


class Config(NamedTuple):
    """Each is a `gl.constexpr`."""

    CONSUMERS: Any
    STAGES: Any  # of keys and of values, in turn
    HEADS: Any
    TOKENS: Any
    WIDTH: Any


class _Pipes(NamedTuple):
    box: Mailbox
    held: Ring
    walked: Ring
    queries: Shared
    tiles: Shared
    staged: Shared  # out, on its way


class _Sizes(NamedTuple):
    records: gl.tensor
    q_total: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    scale: gl.tensor  # to base-2 logits


@gluon.jit
def _steps(meets: plan.Meets) -> gl.tensor:
    """A tile that sees nothing takes one too, and so writes its zeros."""
    return gl.maximum(gl.cdiv(meets.stop - meets.start, KEYS), 1)


@gluon.jit
def _fetch(pipes: _Pipes, tiles: Described, corner: gl.tuple, used: gl.tensor) -> None:
    arrival = roles.to_fill(pipes.walked, used, tiles.block_type.nbytes)
    buffer = pipes.tiles.index(roles.stage(pipes.walked, used))
    bulk.copy_in(tiles, corner, arrival, buffer.reshape(tiles.block_type.shape))


@gluon.jit
def _load(
    pipes: _Pipes, queue: Queue, q: Rows, k: Rows, v: Rows, depth_k: Slots, depth_v: Slots,
    slots: gl.tensor, sizes: _Sizes, c: Config,
) -> None:  # fmt: skip
    jobs, held, used = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile, unit = roles.take(queue, pipes.box, jobs, True)
    while tile >= 0:
        place, meets = sums.place_of(sizes.records, tile), plan.read(sizes.records, tile)
        batch, head, kv_head = place.batch, unit * c.HEADS, unit * c.HEADS // sizes.group
        if place.first < place.own_end:
            arrival = roles.to_fill(pipes.held, held, c.CONSUMERS * q.tiles.block_type.nbytes)
            for each in gl.static_range(c.CONSUMERS):
                corner = bulk.corner(q, batch, head, place.first + each * c.TOKENS, meets.end)
                buffer = pipes.queries.index(roles.stage(pipes.held, held) * c.CONSUMERS + each)
                bulk.copy_in(q.tiles, corner, arrival, buffer)
            held += 1
            for step in range(_steps(meets)):
                keys = batch, kv_head, meets.start + step * KEYS, meets.stop
                _fetch(pipes, k.tiles, bulk.corner(k, *keys), used)
                _fetch(pipes, v.tiles, bulk.corner(v, *keys), used + 1)
                used += 2
            if slots is not None:
                for slot in range(0, slots, KEYS // c.TOKENS):
                    for turn in range(c.CONSUMERS):
                        own = batch, kv_head, slot, place.first + turn * c.TOKENS, meets.end
                        _fetch(pipes, depth_k.tiles, bulk.slot_corner(depth_k, *own), used)
                        _fetch(pipes, depth_v.tiles, bulk.slot_corner(depth_v, *own), used + 1)
                        used += 2
        jobs += 1
        tile, unit = roles.take(queue, pipes.box, jobs, True)


@gluon.jit
def _start_logits(pipes: _Pipes, queries: Shared, stage: gl.tensor) -> gl.tensor:
    keys = bulk.flat(pipes.tiles.index(stage)).permute([1, 0])
    return hopper.warpgroup_mma(queries, keys, roles.blank(KEYS), use_acc=False, is_async=True)


@gluon.jit
def _logits(pipes: _Pipes, queries: Shared, used: gl.tensor) -> gl.tensor:
    started = _start_logits(pipes, queries, roles.wait(pipes.walked, used))
    logits = hopper.warpgroup_mma_wait(0, [started])
    roles.free(pipes.walked, used)
    return logits


@gluon.jit
def _start_adding(pipes: _Pipes, acc: gl.tensor, weights: gl.tensor, used: gl.tensor) -> gl.tensor:
    values = bulk.flat(pipes.tiles.index(roles.wait(pipes.walked, used)))
    return hopper.warpgroup_mma(weights, values, acc, is_async=True)


@gluon.jit
def _added(pipes: _Pipes, acc: gl.tensor, weights: gl.tensor, used: gl.tensor) -> gl.tensor:
    acc = hopper.warpgroup_mma_wait(0, [_start_adding(pipes, acc, weights, used)])
    roles.free(pipes.walked, used)
    return acc


@gluon.jit
def _hide(
    logits: gl.tensor, token: gl.tensor, key: gl.tensor, batch: gl.tensor, meets: plan.Meets,
    q_total: gl.tensor, key_mask: gl.tensor, first_key: gl.tensor,
) -> gl.tensor:  # fmt: skip
    if (key < meets.clear_start) | (key + KEYS > meets.clear_stop):
        low, high = token + meets.lower, gl.minimum(token + meets.upper + 1, meets.stop)
        if first_key is not None:
            live = token < meets.end
            firsts = masks.first_keys(first_key, batch, token, live, q_total, meets.k_total)
            low = gl.maximum(low, firsts)
        if key_mask is not None:
            if meets.has_holes > 0:
                column = roles.columns(logits)
                is_key = column < meets.stop - key
                shown = masks.shown(key_mask + key, batch, column, is_key, meets.k_total)
                logits = masks.where(shown[None, :], logits)
        logits = roles.where_set(roles.bits_between(low - key, high - key), logits, float("-inf"))
    return logits


@gluon.jit
def _folded(tile: gl.tensor, WAYS: gl.constexpr) -> gl.tensor:
    """For a reduction over axis 1 that stays in each thread, as several short chains."""
    return tile.reshape([ROWS, KEYS // WAYS, WAYS])


@gluon.jit
def _weigh(logits: gl.tensor, row_max: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Returns the weights, their sums in parts, the new row max, and the old weights' decay."""
    largest = gl.max(gl.max(_folded(logits, 16), 1), 1)
    new_max = gl.maximum(row_max, gl.convert_layout(largest, row_max.type.layout, True) * scale)
    weights = gl.exp2(logits * scale - new_max[:, None])
    return weights, gl.sum(_folded(weights, 8), 1), new_max, gl.exp2(row_max - new_max)


@gluon.jit
def _times(tile: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factor, gl.SliceLayout(1, tile.type.layout), True)[:, None]


@gluon.jit
def _skip(pipes: _Pipes, used: gl.tensor, COUNT: gl.constexpr) -> None:
    for other in range(used, used + COUNT):
        roles.wait(pipes.walked, other)
        roles.free(pipes.walked, other)


@gluon.jit
def _over_slots(
    W: gl.constexpr, pipes: _Pipes, queries: Shared, state: gl.tuple, left: gl.tensor,
    used: gl.tensor, scale: gl.tensor, c: Config,
) -> gl.tuple:  # fmt: skip
    """Each consumer gets a tile of its tokens' slots, and a query sees `left` of its own."""
    row_max, total, acc = state
    _skip(pipes, used, 2 * W)
    logits = _logits(pipes, queries, used + 2 * W)
    token = gl.arange(0, ROWS, left.type.layout) % c.TOKENS
    bits = roles.bits_between(token, token + 1)
    for doubling in gl.static_range(4):  # Every TOKENS columns, the pattern repeats.
        if c.TOKENS << doubling < KEYS:
            bits |= bits << (c.TOKENS << doubling) // 4
    bits &= roles.bits_between(0 * left, gl.minimum(left, KEYS) * c.TOKENS)
    logits = roles.where_set(bits, logits, float("-inf"))
    weights, more, row_max, decay = _weigh(logits, row_max, scale)
    rounded = roles.operand(weights.to(queries.dtype), c.WIDTH)
    acc = _added(pipes, _times(acc, decay), rounded, used + 2 * W + 1)
    _skip(pipes, used + 2 * W + 2, 2 * (c.CONSUMERS - 1 - W))
    return row_max, _times(total, decay) + more, acc


@gluon.jit
def _consume(
    W: gl.constexpr, pipes: _Pipes, out: Rows, lse: gl.tensor, key_mask: gl.tensor,
    first_key: gl.tensor, slots: gl.tensor, sizes: _Sizes, c: Config,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = out.tiles.dtype
    row = gl.arange(0, ROWS, gl.SliceLayout(1, roles.product(KEYS)))
    jobs, held, used = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    if W == c.CONSUMERS - 1:
        roles.pass_turn(0)
    tile, unit = roles.receive(pipes.box, jobs)
    while tile >= 0:
        place, meets = sums.place_of(sizes.records, tile), plan.read(sizes.records, tile)
        if place.first < place.own_end:
            first, key, head = place.first + W * c.TOKENS, meets.start, unit * c.HEADS
            token, batch = first + row % c.TOKENS, place.batch
            queries = bulk.flat(pipes.queries.index(roles.wait(pipes.held, held) * c.CONSUMERS + W))
            logits = _logits(pipes, queries, used)
            logits = _hide(logits, token, key, batch, meets, sizes.q_total, key_mask, first_key)
            row_max = gl.full([ROWS], softmax.LOWEST_MAX, gl.float32, row.type.layout)
            weights, total, row_max, decay = _weigh(logits, row_max, sizes.scale)
            rounded, acc = roles.operand(weights.to(DTYPE), c.WIDTH), roles.blank(c.WIDTH)
            for _step in range(1, _steps(meets)):
                used += 2
                key += KEYS
                stage = roles.wait(pipes.walked, used)
                roles.take_turn(W)
                started = _start_logits(pipes, queries, stage)
                adding = _start_adding(pipes, acc, rounded, used - 1)
                roles.pass_turn((W + 1) % c.CONSUMERS)
                # Products end in order. A wait names how many of the latest may still run.
                logits = hopper.warpgroup_mma_wait(1, [started])
                roles.free(pipes.walked, used)
                logits = _hide(logits, token, key, batch, meets, sizes.q_total, key_mask, first_key)
                weights, more, row_max, decay = _weigh(logits, row_max, sizes.scale)
                total = _times(total, decay) + more
                acc, weights = hopper.warpgroup_mma_wait(0, [adding, weights])
                roles.free(pipes.walked, used - 1)
                rounded, acc = roles.operand(weights.to(DTYPE), c.WIDTH), _times(acc, decay)
            state = row_max, total, _added(pipes, acc, rounded, used + 1)
            used += 2
            if slots is not None:
                for slot in range(0, slots, KEYS // c.TOKENS):
                    left = gl.where(token < meets.end, slots - slot, 0)
                    state = _over_slots(W, pipes, queries, state, left, used, sizes.scale, c)
                    used += 2 * c.CONSUMERS
            roles.free(pipes.held, held)
            held += 1

            whole = gl.convert_layout(gl.sum(state[1], 1), row.type.layout, True)
            inverse, row_lse = softmax.last_terms(state[0], whole)
            index = lse_index(batch, token, head + row // c.TOKENS, sizes.q_total, sizes.heads)
            gl.store(lse + index, row_lse, token < place.own_end)
            tma.store_wait(0)
            bulk.barrier()
            bulk.flat(pipes.staged.index(W)).store(_times(state[2], inverse).to(DTYPE))
            hopper.fence_async_shared()
            bulk.barrier()
            corner = bulk.corner(out, batch, head, first, place.own_end)
            bulk.copy_out(out.tiles, corner, pipes.staged.index(W))
        jobs += 1
        tile, unit = roles.receive(pipes.box, jobs)
    if W == 0:
        roles.take_turn(W)
    tma.store_wait(0)


_SIZES = ["q_sample", "k_sample", "v_sample", "out_sample", "tiles", "units", "heads", "together"]
_SIZES += ["group", "q_total", "dk_sample", "dk_head", "dv_sample", "dv_head", "slots"]


@gluon.jit(do_not_specialize=_SIZES)
def forward(
    q: Described, q_sample: gl.tensor, k: Described, k_sample: gl.tensor, v: Described,
    v_sample: gl.tensor, out: Described, out_sample: gl.tensor, lse: gl.tensor, records: gl.tensor,
    tiles: gl.tensor, units: gl.tensor, heads: gl.tensor, together: gl.tensor, group: gl.tensor,
    q_total: gl.tensor, key_mask: gl.tensor, first_key: gl.tensor, depth_k: Described,
    dk_sample: gl.tensor, dk_head: gl.tensor, depth_v: Described, dv_sample: gl.tensor,
    dv_head: gl.tensor, slots: gl.tensor, scale: gl.tensor, c: Config,
) -> None:  # fmt: skip
    pipes = _Pipes(
        roles.mailbox(c.CONSUMERS), roles.ring(2, c.CONSUMERS), roles.ring(c.STAGES, c.CONSUMERS),
        bulk.buffers(q, 2 * c.CONSUMERS), bulk.buffers(k, c.STAGES), bulk.buffers(out, c.CONSUMERS),
    )  # fmt: skip
    hopper.fence_async_shared()
    sizes = _Sizes(records, q_total, heads * c.HEADS, group, scale * softmax.LOG2_E)
    queue, to = Queue(records, tiles, units, heads, together), Rows(out, out_sample)
    q_rows, k_rows, v_rows = Rows(q, q_sample), Rows(k, k_sample), Rows(v, v_sample)
    k_slots, v_slots = Slots(depth_k, dk_sample, dk_head), Slots(depth_v, dv_sample, dv_head)
    if c.CONSUMERS == 2:
        gl.warp_specialize([
            (_consume, (0, pipes, to, lse, key_mask, first_key, slots, sizes, c)),
            (_consume, (1, pipes, to, lse, key_mask, first_key, slots, sizes, c)),
            (_load, (pipes, queue, q_rows, k_rows, v_rows, k_slots, v_slots, slots, sizes, c)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (0, pipes, to, lse, key_mask, first_key, slots, sizes, c)),
            (_consume, (1, pipes, to, lse, key_mask, first_key, slots, sizes, c)),
            (_consume, (2, pipes, to, lse, key_mask, first_key, slots, sizes, c)),
            (_load, (pipes, queue, q_rows, k_rows, v_rows, k_slots, v_slots, slots, sizes, c)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip

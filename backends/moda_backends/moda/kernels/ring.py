"""Feeds one warp with tiles of slots, by Hopper's bulk copies (TMA), from a ring of buffers.

A job is one token's PACK neighbouring KV heads, and a tile SLOTS slots of each. The ring runs on
into the next job's first tiles, so it never drains. A copy fills whatever lies outside the live
slots or the head size with zeros, without reading it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from moda_backends.moda.kernels import overlap
from moda_backends.triton_common.bulk import Described, Shared, buffers, copy_in, flat


class Config(NamedTuple):
    """Each is a `gl.constexpr`."""

    DIM: Any
    WIDTH: Any
    KV_HEADS: Any
    GROUP: Any
    PACK: Any
    SLOTS: Any
    STAGES: Any
    EIGHT_BIT: Any


class Jobs(NamedTuple):
    queue: Any
    count: Any
    tokens: Any
    used: Any  # the tokens that are inside a sequence
    slots: Any
    steps: Any  # tiles in a job: at least STAGES, so that the ring looks only one job ahead


class Place(NamedTuple):
    exists: Any
    batch: Any
    token: Any
    kv_head: Any
    slots: Any  # 0 for a token outside every sequence
    start: Any  # the tile's first slot


class Ring(NamedTuple):
    """Slots in 8 bits have no `vals`."""

    keys: Any
    vals: Any
    key_tiles: Any
    value_tiles: Any
    barriers: Any


@gluon.jit
def claim(jobs: Jobs, c: Config) -> Place:
    job = overlap.next_job(jobs.queue)
    PACKS: gl.constexpr = c.KV_HEADS // c.PACK
    batch, token = job // PACKS // jobs.tokens, job // PACKS % jobs.tokens
    slots = gl.where(token < jobs.used, jobs.slots, 0)
    return Place(job < jobs.count, batch, token, job % PACKS * c.PACK, slots, job * 0)


@gluon.jit
def at(step: gl.tensor, job: Place, upcoming: Place, jobs: Jobs, c: Config) -> Place:
    """Steps count on from this job into the upcoming one."""
    own = step < jobs.steps
    return Place(
        gl.where(own, job.exists, upcoming.exists),
        gl.where(own, job.batch, upcoming.batch),
        gl.where(own, job.token, upcoming.token),
        gl.where(own, job.kv_head, upcoming.kv_head),
        gl.where(own, job.slots, upcoming.slots),
        gl.where(own, step, step - jobs.steps) * c.SLOTS,
    )


@gluon.jit
def fetch(ring: Ring, turn: gl.tensor, place: Place, jobs: Jobs, c: Config) -> None:
    """Into the buffer of this `turn`, whose last tile must be in registers by now."""
    stage = turn % c.STAGES
    barrier, start = ring.barriers.index(stage), gl.where(place.slots > 0, place.start, jobs.slots)
    corner = [place.batch, place.token, place.kv_head, start, 0]
    fence_async_shared()
    mbarrier.expect(barrier, ring.keys.block_type.nbytes * (1 if c.EIGHT_BIT else 2), place.exists)
    tile = ring.key_tiles.index(stage)
    copy_in(ring.keys, corner, barrier, tile, place.exists)
    if not c.EIGHT_BIT:
        tile = ring.value_tiles.index(stage)
        copy_in(ring.vals, corner, barrier, tile, place.exists)


@gluon.jit
def arrived(ring: Ring, turn: gl.tensor, c: Config) -> tuple[Shared, Shared]:
    """Waits for the turn's keys and values. In 8 bits, both are in the same words."""
    stage = turn % c.STAGES
    mbarrier.wait(ring.barriers.index(stage), turn // c.STAGES % 2)
    return flat(ring.key_tiles.index(stage)), flat(ring.value_tiles.index(stage))


@gluon.jit
def begin(keys: Described, vals: Described, jobs: Jobs, c: Config) -> tuple[Ring, Place]:
    """Claims a first job, and returns it with a ring that is fetching its first tiles."""
    key_tiles = buffers(keys, c.STAGES)
    value_tiles = key_tiles if c.EIGHT_BIT else buffers(vals, c.STAGES)
    barriers = gl.allocate_shared_memory(gl.int64, [c.STAGES, 1], mbarrier.MBarrierLayout())
    ring = Ring(keys, keys if c.EIGHT_BIT else vals, key_tiles, value_tiles, barriers)
    first = claim(jobs, c)
    for stage in gl.static_range(c.STAGES):
        mbarrier.init(barriers.index(stage), 1)
    for stage in gl.static_range(c.STAGES):
        fetch(ring, gl.to_tensor(stage), at(gl.to_tensor(stage), first, first, jobs, c), jobs, c)
    return ring, first

"""How the warps of a Hopper kernel with separate roles wait for each other.

The *loader* takes jobs from a queue and starts bulk copies. The *consumers*, of four warps each,
multiply. A program stays on its SM until the queue is empty, so one job's first copies run under
the last one's products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moda_backends.triton_common import bulk
from moda_backends.triton_common.bulk import Shared

ROWS = gl.constexpr(64)  # of one consumer's products
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_FIRST_BARRIER = 8  # of the hardware's sixteen. Triton takes one for each role, and two more.


class Ring(NamedTuple):
    """The barriers of a ring of buffers. Both sides count the buffers that they have `used`."""

    filled: Shared
    freed: Shared


class Queue(NamedTuple):
    """Each of `units`, such as a sample's head, has `tiles` jobs. `taken` counts up from 0."""

    taken: gl.tensor
    tiles: gl.tensor
    units: gl.tensor
    heads: gl.tensor  # units to a sample
    together: gl.tensor


class Mailbox(NamedTuple):
    ring: Ring
    cells: Shared


@gluon.constexpr_function
def product(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def blank(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product(COLUMNS))


@gluon.jit
def operand(tile: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """A product's result, as the left side of one with so many columns. No register moves."""
    return gl.convert_layout(tile, gl.DotOperandLayout(0, product(WIDTH), 2), True)


@gluon.jit
def columns(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))


@gluon.jit
def _bits_before(end: gl.tensor) -> gl.tensor:
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)
    span = gl.minimum(gl.maximum(end - 2 * (lane & 3), 0), 128)
    count = (span >> 3) * 2 + gl.minimum(span & 7, 2)
    ones: gl.constexpr = "bmsk.clamp.b32 $0, 0, $1;"
    return gl.inline_asm_elementwise(ones, "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def bits_between(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Of a product's columns, up to 128, a thread holds two neighbours in every eight.

    For each row, this has a bit for those of the thread's columns that are in [low, high). Testing
    bits is quicker than comparing columns, and needs no registers for their numbers.
    """
    return _bits_before(high) & ~_bits_before(low)


@gluon.jit
def where_set(bits: gl.tensor, tile: gl.tensor, OTHER: gl.constexpr) -> gl.tensor:
    bit = 1 << ((columns(tile) >> 3) * 2 + (columns(tile) & 1))
    return gl.where(bits[:, None] & bit[None, :] != 0, tile, OTHER)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(each.index(index), ARRIVALS)
    return each


@gluon.jit
def ring(STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    return Ring(barriers(STAGES, 1), barriers(STAGES, CONSUMERS))


@gluon.jit
def stage(ring: Ring, used: gl.tensor) -> gl.tensor:
    return (used.to(gl.uint32) % ring.filled.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, used: gl.tensor) -> gl.tensor:
    return (used.to(gl.uint32) // ring.filled.shape[0] & 1).to(gl.int32)


@gluon.jit
def to_fill(ring: Ring, used: gl.tensor, BYTES: gl.constexpr) -> Shared:
    """Waits until the next buffer is free. Returns the barrier for copies of so many bytes."""
    mbarrier.wait(ring.freed.index(stage(ring, used)), _lap(ring, used) ^ 1)
    arrival = ring.filled.index(stage(ring, used))
    if BYTES > 0:
        mbarrier.expect(arrival, BYTES)
    return arrival


@gluon.jit
def wait(ring: Ring, used: gl.tensor) -> gl.tensor:
    """Until the next buffer is filled. Returns its index."""
    mbarrier.wait(ring.filled.index(stage(ring, used)), _lap(ring, used))
    return stage(ring, used)


@gluon.jit
def free(ring: Ring, used: gl.tensor) -> None:
    mbarrier.arrive(ring.freed.index(stage(ring, used)))


@gluon.jit
def mailbox(CONSUMERS: gl.constexpr) -> Mailbox:
    return Mailbox(ring(2, CONSUMERS), gl.allocate_shared_memory(gl.int32, [4, 1], PLAIN))


@gluon.jit
def take(queue: Queue, box: Mailbox, jobs: gl.tensor, LAST_FIRST: gl.constexpr) -> gl.tuple:
    """The loader's next tile and head, which it tells the consumers. After the last, tile is -1.

    The longest tiles go first, among the few units that share the L2 cache `together`.
    """
    left = queue.tiles * queue.units - 1 - gl.atomic_add(queue.taken, 1, sem="relaxed")
    first = gl.maximum(left, 0) // (queue.together * queue.tiles) * queue.together
    size, place = gl.minimum(queue.together, queue.units - first), left - first * queue.tiles
    unit, tile = first + place % size, place // size
    tile = unit // queue.heads * queue.tiles + (tile if LAST_FIRST else queue.tiles - 1 - tile)
    tile, head = gl.where(left < 0, -1, tile), unit % queue.heads
    arrival, cell = to_fill(box.ring, jobs, 0), 2 * stage(box.ring, jobs)
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    box.cells.index(cell).store(gl.full([1], tile, gl.int32, ONE))
    box.cells.index(cell + 1).store(gl.full([1], head, gl.int32, ONE))
    bulk.barrier()
    mbarrier.arrive(arrival)
    return tile, head


@gluon.jit
def receive(box: Mailbox, jobs: gl.tensor) -> gl.tuple:
    cell = 2 * wait(box.ring, jobs)
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    tile, head = box.cells.index(cell).load(ONE).item(), box.cells.index(cell + 1).load(ONE).item()
    bulk.barrier()
    free(box.ring, jobs)
    return tile, head


@gluon.constexpr_function
def _named_barrier(kind: str, number: int) -> str:
    return f"bar.{kind} {_FIRST_BARRIER + number}, 256; mov.u32 $0, 0;"


@gluon.jit
def take_turn(CONSUMER: gl.constexpr) -> None:
    """Waits until another consumer has passed it on."""
    gl.inline_asm_elementwise(_named_barrier("sync", CONSUMER), "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(CONSUMER: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_named_barrier("arrive", CONSUMER), "=r", [], gl.int32, False, 1)

"""HSTU attention for Hopper, in Gluon: bulk copies feed products that run beside the SiLU.

A program holds a pair of tiles, and walks over the pairs that they meet. For out or dq it holds q
and dout, and walks over k and v. For dk and dv the pairs swap places, in the same products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moda_backends.hstu.kernels import mask, program
from moda_backends.hstu.kernels.program import HIDDEN, Tile
from moda_backends.triton_common import bulk
from moda_backends.triton_common.bulk import Described, Shared
from moda_backends.triton_common.views import View, cells_of, padded, row_pointers

_WARPS = 4
# Layouts say which thread holds which element: 16 bytes of a row each; all tokens in each warp.
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [_WARPS, 1], [1, 0]))
_LANES = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [_WARPS, 1], [1, 0])))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


class _Ring(NamedTuple):
    """Buffers for the walked pair, and where its sequence lies."""

    firsts: Any
    seconds: Any
    first_tiles: Any
    second_tiles: Any
    arrivals: Any
    end: Any
    length: Any
    head: Any


@gluon.constexpr_function
def _product(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [_WARPS, 1], [16, columns, 16])


@gluon.jit
def _cells(
    view: View, tile: Tile, zero: gl.tensor, end: gl.tensor, HELD: gl.constexpr, DIM: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    token = tile.first + gl.arange(0, HELD, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, padded(DIM), gl.SliceLayout(0, LAYOUT))[None, :]
    cells = cells_of(view, row_pointers(view, 0, zero + token, tile.head), column, DIM)
    return cells, (token < end)[:, None] & (column < DIM), token[:, None]


@gluon.jit
def _hold(
    view: View, tile: Tile, zero: gl.tensor, HELD: gl.constexpr, STEP: gl.constexpr,
    DIM: gl.constexpr, IN_REGISTERS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _product(STEP), 2) if IN_REGISTERS else _ROWS
    cells, live, token = _cells(view, tile, zero, tile.length, HELD, DIM, LAYOUT)
    rows = gl.load(cells, live & (token >= 0), 0.0)
    if IN_REGISTERS:
        return rows
    else:
        return gl.allocate_shared_memory(rows.dtype, rows.shape, _SHARED, rows)


@gluon.jit
def _rewrite(held: gl.tensor) -> None:
    """Writes a tile's registers with the values that they have: the grid's third index is 0.

    If a loop never writes a product's register operand, ptxas 12.8 to 13.0 may give those registers
    to another product of the same shape as well, and every step but the first is then wrong.
    """
    same: gl.constexpr = "mov.u32 $0, %ctaid.z; xor.b32 $1, $1, $0;"
    gl.inline_asm_elementwise(same, "=r,r", [held], held.dtype, False, 2)


@gluon.jit
def _store(view: View, tile: Tile, zero: gl.tensor, acc: gl.tensor, DIM: gl.constexpr) -> None:
    cells, owned, _ = _cells(view, tile, zero, tile.owned_end, acc.shape[0], DIM, _ROWS)
    gl.store(cells, gl.convert_layout(acc.to(view.base.dtype.element_ty), _ROWS), owned)


@gluon.jit
def _fetch(
    ring: _Ring, walk: mask.Walk, step: gl.tensor, STEP: gl.constexpr, STAGES: gl.constexpr
) -> None:
    stage, exists = step % STAGES, step < walk.steps
    token = ring.end - ring.length + mask.token_at(walk, step, STEP)
    arrival = ring.arrivals.index(stage)
    mbarrier.expect(arrival, ring.firsts.block_type.nbytes + ring.seconds.block_type.nbytes, exists)
    corner = bulk.corner(bulk.Rows(ring.firsts, 0 * step), 0, ring.head, token, ring.end)
    bulk.copy_in(ring.firsts, corner, arrival, ring.first_tiles.index(stage), exists)
    corner = bulk.corner(bulk.Rows(ring.seconds, 0 * step), 0, ring.head, token, ring.end)
    bulk.copy_in(ring.seconds, corner, arrival, ring.second_tiles.index(stage), exists)


@gluon.jit
def _start_pairs(held: gl.tensor, walked: Shared) -> gl.tensor:
    """Starts to multiply each held token by each walked one."""
    unused = gl.full([held.shape[0], walked.shape[0]], 0.0, gl.float32, _product(walked.shape[0]))
    return hopper.warpgroup_mma(held, walked.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_adding(acc: gl.tensor, weights: gl.tensor, walked: Shared) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    weights = gl.convert_layout(weights.to(walked.dtype), LAYOUT, True)
    return hopper.warpgroup_mma(weights, walked, acc, is_async=True)


@gluon.jit(do_not_specialize=program.SIZES)
def attend(
    first_result: View, second_result: View, first: View, second: View, firsts: Described,
    seconds: Described, plan: gl.tensor, offsets: gl.tensor, num_targets: gl.tensor,
    delta: gl.tensor, sequences: gl.tensor, total: gl.tensor, heads: gl.tensor, context: gl.tensor,
    window: gl.tensor, full_rows: gl.tensor, causal: gl.tensor, factor: gl.tensor, scale: gl.tensor,
    DIM: gl.constexpr, V_DIM: gl.constexpr, HELD: gl.constexpr, STEP: gl.constexpr,
    STAGES: gl.constexpr, IN_REGISTERS: gl.constexpr, BY_TANH: gl.constexpr,
) -> None:  # fmt: skip
    """The results are (None, out), (dq, None) or (dk, dv). For out there is no `second`."""
    OF_KEYS: gl.constexpr = first_result is not None and second_result is not None
    tile = program.tile(plan, offsets, num_targets, delta, sequences, total, heads, HELD, OF_KEYS)
    if tile.first >= tile.owned_end:
        return
    rule = mask.rule_for(tile.length, tile.targets, context, window, full_rows, causal)
    if OF_KEYS:
        zero, end = tile.k_zero, tile.q_zero + tile.length
        last = gl.minimum(tile.first + HELD, tile.length) - 1
        walk = mask.walk_over_queries(rule, tile.first, last, tile.first_query, STEP)
    else:
        zero, end = tile.q_zero, tile.k_zero + tile.length
        query = tile.first + gl.arange(0, HELD, _LANES)
        walk = mask.walk_over_keys(rule, query, (query >= 0) & (query < tile.length), STEP)
        clear_low, clear_high = mask.keys_seen_by_all(rule, tile.first, tile.first + HELD - 1)

    arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    first_tiles, second_tiles = bulk.buffers(firsts, STAGES), bulk.buffers(seconds, STAGES)
    ring = _Ring(firsts, seconds, first_tiles, second_tiles, arrivals, end, tile.length, tile.head)
    for each in gl.static_range(STAGES):
        mbarrier.init(arrivals.index(each), 1)
    hopper.fence_async_shared()
    for each in gl.static_range(STAGES - 1):
        _fetch(ring, walk, gl.to_tensor(each), STEP, STAGES)
    held = _hold(first, tile, zero, HELD, STEP, DIM, IN_REGISTERS)
    if second is not None:
        second_held = _hold(second, tile, zero, HELD, STEP, V_DIM, False)
    hopper.fence_async_shared()
    bulk.barrier()

    own = tile.first + gl.arange(0, HELD, gl.SliceLayout(1, _product(STEP)))[:, None]
    steps = gl.arange(0, STEP, gl.SliceLayout(0, _product(STEP)))[None, :]
    before, after = program.factors(factor, held)
    first_acc = gl.zeros([HELD, padded(DIM)], gl.float32, _product(padded(DIM)))
    second_acc = gl.zeros([HELD, padded(V_DIM)], gl.float32, _product(padded(V_DIM)))
    for step in range(walk.steps):
        stage, token = step % STAGES, mask.token_at(walk, step, STEP)
        mbarrier.wait(arrivals.index(stage), step // STAGES % 2)
        walked = bulk.flat(first_tiles.index(stage))
        second_walked = bulk.flat(second_tiles.index(stage))
        logits = _start_pairs(held, walked)
        if second is not None:
            dweights = _start_pairs(second_held, second_walked)
        bulk.barrier()  # Every warp is done with the last step's buffers.
        _fetch(ring, walk, step + STAGES - 1, STEP, STAGES)
        if OF_KEYS:
            clear_low, clear_high = mask.keys_seen_by_all(rule, token, token + STEP - 1)
            is_masked = (tile.first < clear_low) | (last >= clear_high)
        else:
            is_masked = (token < clear_low) | (token + STEP > clear_high)

        # Products end in order. A wait names how many of the latest may still run.
        half = hopper.warpgroup_mma_wait(0 if second is None else 1, [logits]) * (0.5 * scale)
        if is_masked:
            if IN_REGISTERS:
                _rewrite(held)  # Only here, because few steps are masked.
            if OF_KEYS:
                half = gl.where(mask.visible(rule, token + steps, 0, own), half, HIDDEN)
            else:
                half = gl.where(mask.visible(rule, own, token, steps), half, HIDDEN)
        weights, slopes = program.silu(half, BY_TANH)
        if second_result is not None:
            second_sum = _start_adding(second_acc, weights * before, second_walked)
        if first_result is not None:
            dlogits = hopper.warpgroup_mma_wait(1 if OF_KEYS else 0, [dweights]) * slopes
            first_sum = _start_adding(first_acc, dlogits * before, walked)
            first_acc = hopper.warpgroup_mma_wait(0, [first_sum])
        if second_result is not None:
            second_acc = hopper.warpgroup_mma_wait(0, [second_sum])

    bulk.barrier()
    first_tiles._keep_alive()
    second_tiles._keep_alive()
    for each in gl.static_range(STAGES):
        mbarrier.invalidate(arrivals.index(each))
    if first_result is not None:
        _store(first_result, tile, zero, first_acc * (0.5 * scale * after), DIM)
    if second_result is not None:
        _store(second_result, tile, zero, second_acc * after, V_DIM)

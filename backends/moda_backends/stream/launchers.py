"""Launches the stream's kernels. Slots and their gradients come as [B, T, L, 2, Hkv, D]."""

from typing import NamedTuple

from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.core.wiring import Grads
from moda_backends.moda.call import Entry, MoDACall, Upstream
from moda_backends.moda.eight_bit import shared_width
from moda_backends.norm_rope.launchers import transform, weight_grads, weight_parts
from moda_backends.norm_rope.operator import NormRopeCall
from moda_backends.stream.call import Ledger, Pair, Transform
from moda_backends.stream.kernels import decoding, few_slots
from moda_backends.stream.kernels import ledger as ledger_kernels
from moda_backends.stream.kernels import slots as kernels
from moda_backends.stream.tiles import (
    SETTLE_COLUMNS,
    SETTLE_HEADS,
    few_slots_rows,
    ledger_rows,
    slot_rows,
)
from moda_backends.triton_common.launch import dense, head_size, launch, precision, slot_view, view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.tiles import MIN_TILE, decode_tiles, head_rows
from moda_backends.triton_common.views import SlotView


def _in_turn(slots: Tensor | None) -> SlotView | None:
    """Keys and values as slots that take turns. Each key must be followed by its value."""
    if slots is None:
        return None
    batch, token, _, half, head, dim = slots.stride()
    return SlotView(slots, batch, token, half, head, dim)


def _views(pair: Pair) -> Pair:
    return Pair(*(None if x is None else view(x) for x in pair))


@cached
def write(slot: Pair, by: Transform, exact: Pair, rounded: Pair, raw_k: Tensor | None) -> None:
    batch, tokens, heads, dim = slot.k.shape
    count, rows = batch * tokens * heads, head_rows(dim)
    args = (*map(_views, (exact, rounded, slot)), raw_k if raw_k is None else view(raw_k))
    sizes = count, tokens, heads, dim // 2, rows
    start(kernels.write, ceil_div(count, rows), *args, *transform(by), *sizes)


@cached
def backward(
    to: Pair, base: Tensor | None, index: int, ledger: Ledger | None, ahead: bool, extra: Pair,
    x: Tensor | None, by: Transform,
) -> Grads:  # fmt: skip
    """Writes a slot's gradient. Returns any norm's weight's and, if `ahead`, that "below"."""
    dk = to.k
    batch, tokens, heads, dim = dk.shape
    width = shared_width(dim, v_dim := to.v.shape[3])
    count, (rows, warps) = batch * tokens * heads, slot_rows(width)
    programs = ceil_div(count, rows)
    parts = weight_parts(by.weight, programs)
    below = dk.new_empty((batch, tokens, 1, 2, heads, width)) if ahead else None
    factors: tuple[object, ...] = (kernels.Factors(None, None), None, None, None, None)
    if ledger is not None:
        views = kernels.Factors(slot_view(ledger.vectors), slot_view(ledger.coefficients))
        group = ledger.vectors.shape[3] // heads
        factors = (views, ledger.entries, ledger.width, group, ledger.scale)
    start(
        *(kernels.backward, programs, _views(to), parts),
        *(_in_turn(below), _in_turn(base), index, *factors),
        _views(extra),
        *(None if x is None else view(x), *transform(by), count, tokens, heads),
        *(dim // 2, v_dim // 2, rows),
        num_warps=warps,
    )
    grads = weight_grads(parts, by.weight)
    return grads if below is None else grads | {"below": below}


@cached
def few_slots_backward(
    call: MoDACall, upstream: Upstream, dq: Tensor, of_q: NormRopeCall, entry: Entry
) -> dict[str, Tensor]:
    """Adds depth's share to the sequence part's dq, and returns what `norm_rope.backward` would."""
    batch, tokens, heads, dim = dq.shape
    count, (rows, warps, stages) = batch * tokens * heads, few_slots_rows(dim)
    programs, dx, weight = ceil_div(count, rows), dq.new_empty(dq.shape), of_q.weight
    parts = weight_parts(weight, programs)
    start(
        *(few_slots.backward, programs, view(dx), parts),
        few_slots.Upstream(view(upstream.out), upstream.lse, view(upstream.dout), view(dq)),
        *(Pair(slot_view(call.depth_k), slot_view(call.depth_v)), call.current_depth),
        *(heads // call.v.shape[2], call.scale, kernels.Factors(*map(slot_view, entry[:2]))),
        *(entry.place, entry.width, view(call.q if weight is None else of_q.x), *transform(of_q)),
        *(count, tokens, heads, dim // 2, rows, stages),
        num_warps=warps,
    )
    return {"x": dx} | weight_grads(parts, weight)


@cached
def settle(total: Tensor, base: Tensor | None, ledger: Ledger, slots: int) -> None:
    """Writes `base` plus the ledger's gradients to the first `slots` of `total`."""
    batch, tokens, _, _, heads, dim = total.shape
    group, together = ledger.vectors.shape[3] // heads, min(heads & -heads, SETTLE_HEADS)
    programs = batch * tokens * heads // together * ceil_div(dim, SETTLE_COLUMNS)
    for first_row in range(0, ledger.entries * group, ledger_rows(group)):
        start(
            *(ledger_kernels.settle, programs, _in_turn(total)),
            _in_turn(total if first_row else base),
            *(slot_view(ledger.vectors), slot_view(ledger.coefficients), first_row),
            *(ledger.entries, ledger.width, group, ledger.scale, slots, tokens, heads, dim),
            *(precision(total.dtype, dim), together, ledger_rows(group), MIN_TILE, SETTLE_COLUMNS),
            slots <= MIN_TILE,
            num_warps=together,
            num_stages=1,
        )


class Step(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    depth_k: Tensor
    depth_v: Tensor
    newest: Tensor  # the keys of the last slot, or of the one to append
    kv_start: Tensor | None
    key_mask: Tensor | None
    depth_bias: Tensor | None
    depth_gate: Tensor | None
    first: int  # of the keys in the window
    scale: float
    appends: bool


@cached
def decode(step: Step) -> tuple[Tensor, Tensor | None]:
    """Returns out and, if it appends, the zeros of a new handle."""
    (batch, _, heads, _), (_, keys, kv_heads, v_dim) = step.q.shape, step.v.shape
    out = step.q.new_empty((batch, 1, heads, v_dim))
    capacity = step.depth_k.shape[2]
    zeros = out.new_empty((capacity, kv_heads, v_dim)) if step.appends else None
    tiles = decode_tiles(out.itemsize, head_size(step), describe(out.device))
    args = (view(out), zeros, *map(view, step[:3]), *map(slot_view, step[3:5]), step.newest)
    sizes = step.first, keys, capacity, kv_heads, heads // kv_heads
    launch(decoding.attend, batch * kv_heads, tiles, step, *args, *map(dense, step[6:10]), *sizes)
    return out, zeros

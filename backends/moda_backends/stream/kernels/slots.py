"""Writes a slot, and forms its gradient, each in one pass with its key's norm and rotation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.moda.kernels import eight_bit
from moda_backends.norm_rope import kernels as rows
from moda_backends.norm_rope.kernels import Halves, Place, Transform
from moda_backends.stream.call import Pair
from moda_backends.triton_common.views import SlotView, View, offset, padded, row_pointers

Parts = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]  # a key's halves, then a value's


class Factors(NamedTuple):
    vectors: Any
    coefficients: Any


@triton.jit
def rounded_to(x: "Halves", dtype: tl.constexpr) -> "Halves":
    return x[0].to(dtype).to(tl.float32), x[1].to(dtype).to(tl.float32)


@triton.jit(do_not_specialize=rows.SIZES)
def write(
    exact: Pair, rounded: Pair, given: Pair, raw_k: View, by: Transform, eps: tl.tensor,
    count: tl.tensor, tokens: tl.tensor, heads: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the slot as it is, as words and their scales, and the key as it came in.

    Any of the three may be None.
    """
    place = rows.place_of(count, tokens, heads, ROWS)
    if raw_k is not None:
        rows.store(raw_k, place, rows.load(given.k, place, HALF), HALF)
    k, v = rows.transformed(given.k, by, eps, place, HALF), rows.load(given.v, place, HALF)
    if exact.k is not None:
        rows.store(exact.k, place, k, HALF)
        rows.store(exact.v, place, v, HALF)
    if rounded.k is not None:
        k = rounded_to(k, given.k.base.dtype.element_ty)
        pair = eight_bit.scale_pair(k[0], k[1], v[0], v[1], given.k.base.dtype.element_ty)
        both = eight_bit.words(k[0], v[0], pair), eight_bit.words(k[1], v[1], pair)
        rows.store(rounded.k, place, both, HALF)
        tl.store(row_pointers(rounded.v, place.batch, place.token, place.head), pair, place.live)


@triton.jit
def _load(
    view: SlotView, slot: tl.tensor, place: Place, HALF: tl.constexpr, V_HALF: tl.constexpr,
    member: tl.tensor = 0,
) -> "Parts":  # fmt: skip
    """The view's slots are keys and values in turn. None stands for zeros."""
    if view is None:
        no_k = tl.zeros([place.live.shape[0], padded(HALF)], tl.float32)
        no_v = tl.zeros([place.live.shape[0], padded(V_HALF)], tl.float32)
        return no_k, no_k, no_v, no_v
    else:
        skip = offset(2 * slot, view.slot) + offset(member, view.head)
        k, v = rows.load(view, place, HALF, skip), rows.load(view, place, V_HALF, skip + view.slot)
        return k[0], k[1], v[0], v[1]


@triton.jit
def _plus(
    sums: "Parts", vectors: "Parts", cells: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> "Parts":
    pair = tl.load(cells[:, None] + tl.arange(0, 2)[None, :], mask=live[:, None], other=0.0)
    dlogit, weight = tl.split(pair.to(tl.float32))
    dlogit, weight = dlogit[:, None] * scale, weight[:, None]
    low, high = sums[0] + dlogit * vectors[0], sums[1] + dlogit * vectors[1]
    return low, high, sums[2] + weight * vectors[2], sums[3] + weight * vectors[3]


@triton.jit(do_not_specialize=[*rows.SIZES, "slot", "entries", "width", "group"])
def backward(
    to: Pair, dweight_parts: tl.tensor, ahead: SlotView, base: SlotView, slot: tl.tensor,
    ledger: Factors, entries: tl.tensor, width: tl.tensor, group: tl.tensor, scale: tl.tensor,
    extra: Pair, x: View, by: Transform, eps: tl.tensor, count: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, HALF: tl.constexpr, V_HALF: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a slot's gradient from `base`, the ledger and `extra`, and undoes the key's transform.

    The slot below needs the same vectors, so its sum can go to `ahead` in the same pass.
    """
    # Unless it is rebuilt, Triton 3.6 loses the constants inside a nested tuple in a loop.
    to, ledger, extra, by = Pair(*to), Factors(*ledger), Pair(*extra), Transform(*by)
    place = rows.place_of(count, tokens, heads, ROWS)
    sums = _load(base, slot, place, HALF, V_HALF)
    below = _load(base if ahead is not None else None, slot - 1, place, HALF, V_HALF)
    if ledger.vectors is not None:
        pairs = ledger.coefficients
        corner = row_pointers(pairs, place.batch, place.token, 0) + 2 * place.head * group
        first_heads = Place(place.batch, place.token, place.head * group, place.live)
        entry, member = 0, 0
        for _ in tl.range(entries * group, num_stages=1):
            vectors = _load(ledger.vectors, entry, first_heads, HALF, V_HALF, member)
            cells = corner + (offset(entry * width + slot, pairs.slot) + 2 * member)
            sums = _plus(sums, vectors, cells, place.live, scale)
            if ahead is not None:
                below = _plus(below, vectors, cells - pairs.slot, place.live, scale)
            entry, member = (
                entry + (member + 1 == group),
                tl.where(member + 1 == group, 0, member + 1),
            )
    if ahead is not None:
        rows.store(ahead, place, (below[0], below[1]), HALF)
        rows.store(ahead, place, (below[2], below[3]), V_HALF, ahead.slot)

    dk, dv = (sums[0], sums[1]), (sums[2], sums[3])
    if extra.k is not None:
        k, v = rows.load(extra.k, place, HALF), rows.load(extra.v, place, V_HALF)
        dk, dv = (dk[0] + k[0], dk[1] + k[1]), (dv[0] + v[0], dv[1] + v[1])
    rows.store(to.v, place, dv, V_HALF)
    rows.store(to.k, place, rows.input_gradient(dk, dweight_parts, x, by, eps, place, HALF), HALF)

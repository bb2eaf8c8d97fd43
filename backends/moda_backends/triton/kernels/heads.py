"""Each head's RMS norm and rotary embedding, in one pass. Either may be left out, as None.

A head is held as its two halves, since the rotation pairs channel i with channel i + D/2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.triton.kernels.memory import (
    Rows,
    load_tile,
    offset,
    padded,
    row_pointers,
    store_tile,
)

_SIZES = ["count", "tokens", "heads"]
Halves = tuple[tl.tensor, tl.tensor]


class _Place(NamedTuple):
    batch: Any
    token: Any
    head: Any
    live: Any


@triton.jit
def _place(count: tl.tensor, tokens: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr) -> _Place:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return _Place(row // heads // tokens, row // heads % tokens, row % heads, row < count)


@triton.jit
def _load(view: Rows, place: _Place, first: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    pointers = row_pointers(view, place.batch, place.token, place.head) + offset(first, view.dim)
    return load_tile(view, pointers, place.live, HALF).to(tl.float32)


@triton.jit
def _store(view: Rows, place: _Place, low: tl.tensor, high: tl.tensor, HALF: tl.constexpr) -> None:
    pointers = row_pointers(view, place.batch, place.token, place.head)
    store_tile(view, pointers, place.live, low, HALF)
    store_tile(view, pointers + offset(HALF, view.dim), place.live, high, HALF)


@triton.jit
def _weights(weight: tl.tensor, HALF: tl.constexpr) -> "Halves":
    column = tl.arange(0, padded(HALF))[None, :]
    low = tl.load(weight + column, mask=column < HALF, other=0.0)
    high = tl.load(weight + HALF + column, mask=column < HALF, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _mean(pair_sums: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.sum(pair_sums, 1)[:, None] * (0.5 / HALF)


@triton.jit
def _inverse_rms(
    low: tl.tensor, high: tl.tensor, place: _Place, eps: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    square = _mean(low * low + high * high, HALF) + eps
    return tl.rsqrt(tl.where(place.live[:, None], square, 1.0))


@triton.jit
def _turn(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> "Halves":
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=_SIZES)
def forward(
    out: Rows,
    x: Rows,
    weight: tl.tensor,
    cos: Rows,
    sin: Rows,
    eps: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place = _place(count, tokens, heads, ROWS)
    low, high = _load(x, place, 0, HALF), _load(x, place, HALF, HALF)
    if weight is not None:
        factor = _inverse_rms(low, high, place, eps, HALF)
        low_weight, high_weight = _weights(weight, HALF)
        low, high = low * factor * low_weight, high * factor * high_weight
    if cos is not None:
        low, high = _turn(low, high, _load(cos, place, 0, HALF), _load(sin, place, 0, HALF))
    _store(out, place, low, high, HALF)


@triton.jit(do_not_specialize=_SIZES)
def backward(
    dx: Rows,
    dweight_parts: tl.tensor,
    dout: Rows,
    x: Rows,
    weight: tl.tensor,
    cos: Rows,
    sin: Rows,
    eps: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program writes its rows' share of the weight's gradient to a row of `dweight_parts`."""
    place = _place(count, tokens, heads, ROWS)
    dlow, dhigh = _load(dout, place, 0, HALF), _load(dout, place, HALF, HALF)
    if cos is not None:
        dlow, dhigh = _turn(dlow, dhigh, _load(cos, place, 0, HALF), -_load(sin, place, 0, HALF))
    if weight is not None:
        low, high = _load(x, place, 0, HALF), _load(x, place, HALF, HALF)
        factor = _inverse_rms(low, high, place, eps, HALF)
        low, high = low * factor, high * factor
        column = tl.arange(0, padded(HALF))
        part = dweight_parts + offset(tl.program_id(0), 2 * HALF) + column
        tl.store(part, tl.sum(dlow * low, 0), mask=column < HALF)
        tl.store(part + HALF, tl.sum(dhigh * high, 0), mask=column < HALF)

        low_weight, high_weight = _weights(weight, HALF)
        dlow, dhigh = dlow * low_weight, dhigh * high_weight
        along = _mean(dlow * low + dhigh * high, HALF)
        dlow, dhigh = (dlow - low * along) * factor, (dhigh - high * along) * factor
    _store(dx, place, dlow, dhigh, HALF)

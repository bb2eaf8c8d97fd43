"""Turns a chunk's log gates into decays, exactly for gates of any size."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.gla.kernels.places import Rows
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import View, row_pointers

RESET = tl.constexpr(-8192.0)  # Lower gates forget as completely, and -inf would spoil the sums.


@triton.jit
def operand(tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """A tile as `tl.dot` will see it. Decays and states need more range than float16 has."""
    if PRECISION is None:
        return tile.to(tl.bfloat16)
    elif PRECISION == "tf32" and tile.dtype == tl.float32:
        # The tensor cores would cut the low bits off, which biases every product.
        bits = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        return tl.where(tile == tile, bits.to(tl.float32, bitcast=True), tile)
    else:
        return tile.to(tl.float32)


@triton.jit
def product(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    left, right = operand(left, PRECISION), operand(right, PRECISION)
    return tl.dot(left, right, acc, input_precision=PRECISION)


@triton.jit
def finite(gates: tl.tensor) -> tl.tensor:
    gates = gates if gates.dtype == tl.bfloat16 else gates.to(tl.float32)
    return tl.where(gates < RESET, RESET, gates).to(gates.dtype)


@triton.jit
def of_head(g: View, chunk: Rows) -> tl.tensor:
    if g is None:
        return tl.zeros(chunk.index.shape, tl.float32)
    else:
        return tl.load(row_pointers(g, chunk.batch, chunk.index, chunk.head), chunk.live, 0.0)


@triton.jit
def store_head_gradient(
    dg: View, chunk: Rows, gates: tl.tensor, from_here: tl.tensor, everywhere: tl.tensor
) -> None:
    """A token's term in `from_here` counts for its own gate and the earlier ones."""
    total = tl.where(gates < RESET, 0.0, tl.cumsum(from_here, 0, reverse=True) + everywhere)
    cells = row_pointers(dg, chunk.batch, chunk.index, chunk.head)
    tl.store(cells, total.to(dg.base.dtype.element_ty), chunk.owned)


class HeadDecays(NamedTuple):
    """Under one gate for each token."""

    into: Any  # from the state before the chunk to each token
    out_of: Any  # from each token to the state after the chunk
    across: Any
    high: Any  # the gates' running sum in base 2, as two floats so that differences are exact
    low: Any


@triton.jit
def head_decays(gates: tl.tensor) -> HeadDecays:
    logs = (finite(gates).to(tl.float32) * LOG2_E).to(tl.float64)
    running, total = tl.cumsum(logs, 0), tl.sum(logs, 0)
    high = running.to(tl.float32)
    low = (running - high).to(tl.float32)
    out_of = tl.exp2((total - running).to(tl.float32))
    return HeadDecays(tl.exp2(high), out_of, tl.exp2(total.to(tl.float32)), high, low)


@triton.jit
def decayed(pairs: tl.tensor, decays: HeadDecays, LATE_ROWS: tl.constexpr) -> tl.tensor:
    """Decays each pair of a token and itself or a later one, its row or column. The rest are 0."""
    high, low, token = decays.high, decays.low, tl.arange(0, decays.high.shape[0])
    logs = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    seen = token[:, None] >= token[None, :] if LATE_ROWS else token[:, None] <= token[None, :]
    return pairs * tl.exp2(tl.where(seen, logs if LATE_ROWS else -logs, float("-inf")))


@triton.jit
def sums(chosen: tl.tensor, tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Adds up the rows of a tile that each row of a mask chooses, on the tensor cores."""
    if PRECISION is None:
        ones, high = chosen.to(tl.bfloat16), tile.to(tl.bfloat16)
        total = tl.dot(ones, high)
        if tile.dtype != tl.bfloat16:
            total = tl.dot(ones, (tile - high).to(tl.bfloat16), total)
        return total
    else:
        EXACT: tl.constexpr = "ieee" if PRECISION == "ieee" else "tf32x3"
        return tl.dot(chosen.to(tl.float32), tile.to(tl.float32), input_precision=EXACT)


@triton.jit
def half_of_total(gates: tl.tensor) -> tl.tensor:
    """In base 2."""
    return tl.sum(gates.to(tl.float32), 0)[None, :] * (0.5 * LOG2_E)


@triton.jit
def centred(gates: tl.tensor, half: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The gates' running sum in base 2, less half of its total."""
    token = tl.arange(0, gates.shape[0])
    return sums(token[None, :] <= token[:, None], gates, PRECISION) * LOG2_E - half


@triton.jit
def are_mild(gates: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Whether a channel's decays, as quotients of `centred`'s exponentials, stay in range and
    precise. No sum in it is further from 0 than half of all the gates' sizes.
    """
    LIMIT: tl.constexpr = 60.0 if PRECISION is None or PRECISION == "tf32" else 6.0
    return half_of_total(tl.abs(gates.to(tl.float32))) < LIMIT

"""The online softmax and its gradient, in base 2, for sequence keys and depth slots alike."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# A finite starting row max keeps rows with no visible key clear of inf - inf.
LOWEST_MAX = tl.constexpr(-3.0e38)

State = tuple[tl.tensor, tl.tensor, tl.tensor]  # row max, total weight, weighted values


@triton.jit
def start(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> "State":
    row_max = tl.full([ROWS], LOWEST_MAX, tl.float32)
    return row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def resume(out: tl.tensor, lse: tl.tensor) -> "State":
    """The state that `finish` would turn into this result."""
    total = tl.where(lse == float("-inf"), 0.0, 1.0)
    return tl.maximum(lse * LOG2_E, LOWEST_MAX), total, out.to(tl.float32)


@triton.jit
def capped(logits: tl.tensor, cap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns cap * tanh(logits / cap), and its slope."""
    x = tl.abs(logits) * (1.0 / cap)
    decay = tl.exp2(x * (-2.0 * LOG2_E))
    inverse = 1.0 / (1.0 + decay)
    far = tl.where(logits < 0, -cap, cap) * ((1.0 - decay) * inverse)
    # Near zero that subtraction loses digits, and Taylor's series does not.
    square = tl.minimum(x, 0.25) * tl.minimum(x, 0.25)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    near = logits * (1.0 + square * series)
    return tl.where(x >= 0.25, far, near), 4.0 * decay * inverse * inverse


@triton.jit
def step(
    row_max: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
    logits: tl.tensor,
    factor: tl.tensor,
    values: tl.tensor,
    PRECISION: tl.constexpr,
    value_scale: tl.tensor = None,
) -> "State":
    """Adds a tile whose base-2 logits are `logits * factor`, for a positive factor."""
    new_max = tl.maximum(row_max, tl.max(logits, 1) * factor)
    weights = tl.exp2(logits * factor - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    total = total * decay + tl.sum(weights, 1)
    if value_scale is not None:
        weights *= value_scale
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision=PRECISION)
    return new_max, total, acc


@triton.jit
def last_terms(row_max: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor for the weighted values, and the natural-log lse: -inf if a row saw nothing."""
    empty = total == 0.0
    total = tl.where(empty, 1.0, total)
    return 1.0 / total, tl.where(empty, float("-inf"), (row_max + tl.log2(total)) * LN_2)


@triton.jit
def finish(row_max: tl.tensor, total: tl.tensor, acc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns (out, lse)."""
    inverse, lse = last_terms(row_max, total)
    return acc * inverse[:, None], lse


@triton.jit
def terms(lse: tl.tensor, delta: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An empty row gets a base-2 lse of +inf and a delta of 0, so that its gradients are zero."""
    empty = lse == float("-inf")
    return tl.where(empty, float("inf"), lse * LOG2_E), tl.where(empty, 0.0, delta)


@triton.jit
def row_terms(
    out: tl.tensor,
    dout: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """What the backward needs of each query row: its base-2 lse, and delta = dout.out - dlse."""
    natural = tl.load(lse + index, mask=live, other=float("-inf"))
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if dlse is not None:
        delta -= tl.load(dlse + index, mask=live, other=0.0)
    return terms(natural, delta)


@triton.jit
def gradient(
    logits: tl.tensor, lse: tl.tensor, dweights: tl.tensor, delta: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From base-2 logits and lse, returns the weights and the natural logits' gradient."""
    weights = tl.exp2(logits - lse)
    return weights, weights * (dweights - delta)

"""What every HSTU kernel's programs do alike: find their tile, and weigh its logits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.hstu.kernels import schedule
from moda_backends.triton_common.bounds import clamped, packed_rows
from moda_backends.triton_common.softmax import LOG2_E

SIZES = ["delta", "sequences", "total", "heads", "context", "window", "full_rows", "causal"]
HIDDEN = tl.constexpr(-1000.0)  # a logit at which SiLU and its derivative round to 0


class Tile(NamedTuple):
    """Tokens count from their sequence's first key. Token i is row `q_zero + i` or `k_zero + i`."""

    head: Any
    first: Any
    owned_end: Any
    first_query: Any
    q_zero: Any
    k_zero: Any
    length: Any
    targets: Any
    sequence: Any


@triton.jit
def tile(
    plan: tl.tensor,
    offsets: tl.tensor,
    num_targets: tl.tensor,
    delta: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    TOKENS: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> Tile:
    """Under a causal mask the first keys and the last queries take longest, so they go first.

    With no plan, each sequence has one tile of queries.
    """
    if plan is None:
        sequence, turn = tl.program_id(0) // heads, 0
        k_begin = tl.where(sequence > 0, clamped(offsets + sequence, total), 0)
        k_end = tl.maximum(k_begin, clamped(offsets + sequence + 1, total))
    else:
        sequence, turn = schedule.look_up(plan, sequences, tl.program_id(0) // heads)
        k_begin, k_end = packed_rows(plan, sequence, sequences)
    q_begin, q_end = k_begin, k_end
    if delta is not None:
        q_begin, q_end = sequence * delta, tl.minimum(sequence + 1, sequences) * delta
    length = k_end - k_begin
    targets = 0 * length  # Gluon has no zeros_like for a scalar.
    if num_targets is not None:
        if sequence < sequences:
            targets = clamped(num_targets + sequence, length)
    q_zero = q_end - length
    # Rows after the last offset belong to tiles that see nothing, and write zeros.
    owned_end = tl.where(sequence < sequences, length, total - k_begin)
    if delta is not None and not OF_KEYS:
        owned_end = length
    if OF_KEYS:
        first = turn * TOKENS
    else:
        last_turn = tl.cdiv(owned_end + q_zero - q_begin, TOKENS) - 1
        first = q_begin - q_zero + tl.where(turn > last_turn, turn, last_turn - turn) * TOKENS
    head, first_query = tl.program_id(0) % heads, tl.maximum(q_begin - q_zero, 0)
    return Tile(head, first, owned_end, first_query, q_zero, k_begin, length, targets, sequence)


@triton.jit
def silu(half: tl.tensor, BY_TANH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From x / 2, returns silu(x) and twice its derivative."""
    if BY_TANH:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1
        )
        value = half * tanh + half
        return value, (1.0 + tanh) + half * (1.0 - tanh * tanh)
    else:
        odds = tl.exp2(tl.abs(half) * (-2.0 * LOG2_E))
        root = tl.rsqrt(0.5 + 0.5 * odds)  # Triton has no bare reciprocal instruction.
        larger = root * root  # twice the sigmoid of |x|
        smaller = larger * odds
        doubled = tl.where(half < 0.0, smaller, larger)
        return half * doubled, doubled + half * larger * smaller


@triton.jit
def factors(factor: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The parts of `factor` to apply before and after a sum. float16 has little range to spare."""
    if like.dtype == tl.float16:
        return tl.sqrt(factor), tl.sqrt(factor)
    else:
        return 1.0, factor

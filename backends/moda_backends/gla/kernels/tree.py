"""A chunk's pairs of tokens under strong gates, by a binary tree with a product for each level.

A pair belongs to the level where its key is in one block and its query in the next, which are then
joined. The key decays to its block's end and the query from its block's start. Decays are only
ever multiplied, never divided, so none can overflow.
"""

import triton
import triton.language as tl

from moda_backends.gla.kernels.gates import RESET, operand, product, sums
from moda_backends.triton_common.softmax import LOG2_E


@triton.constexpr_function
def _levels(tokens: int) -> int:
    return tokens.bit_length() - 1


@triton.jit
def forward(
    pairs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    logs: tl.tensor,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds these channels' weights to `pairs`, and junk above its diagonal. Also returns q, scaled
    and decayed from the chunk's start, and k decayed to its end.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    own = product(queries, tl.trans(keys), None, PRECISION) * scale
    pairs = tl.where(row == column, pairs + own, pairs)
    across = tl.exp2(logs.to(tl.float32) * LOG2_E)  # each token's block
    reading, writing = queries * across * scale, keys.to(tl.float32)
    for level in tl.range(_levels(CHUNK), num_stages=1, disable_licm=True, loop_unroll_factor=1):
        other = tl.gather(across, tl.broadcast_to(row ^ (1 << level), logs.shape), 0)
        is_late = ((row >> level) & 1) != 0
        # At one level a token is either a query or a key, so one tile serves as both.
        decayed = operand(tl.where(is_late, reading, writing), PRECISION)
        more = product(decayed, tl.trans(decayed), None, PRECISION)
        pairs = tl.where(((row >> level) ^ 1) == (column >> level), pairs + more, pairs)
        reading = tl.where(is_late, reading * other, reading)
        writing, across = tl.where(is_late, writing, writing * other), across * other
    return pairs, reading, writing


@triton.jit
def _mask_cells(masks: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return masks + index * CHUNK * CHUNK + (token[:, None] * CHUNK + token[None, :])


@triton.jit
def write_masks(masks: tl.tensor, CHUNK: tl.constexpr) -> None:
    """The backward has no registers for running decays, and loads two masks for each level instead:
    the gates that each token decays by, and the tokens that it is paired with.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    for level in tl.range(_levels(CHUNK), loop_unroll_factor=1):
        apart, is_late = (row ^ column) >> level, (row >> level) % 2 == 1
        decays_by = (apart == 0) & ((column <= row) == is_late)
        tl.store(_mask_cells(masks, 2 * level, CHUNK), decays_by.to(masks.dtype.element_ty))
        tl.store(_mask_cells(masks, 2 * level + 1, CHUNK), (apart == 1).to(masks.dtype.element_ty))


@triton.jit
def _decays(by: tl.tensor, logs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.exp2(sums(by, logs, PRECISION) * LOG2_E)


@triton.jit
def backward(
    queries: tl.tensor,
    keys: tl.tensor,
    logs: tl.tensor,
    dpairs: tl.tensor,
    dreading: tl.tensor,
    dwriting: tl.tensor,
    masks: tl.tensor,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """dq, dk and dg, from the gradients of `forward`'s results. `dpairs` is symmetric."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    own = tl.sum(tl.where(row == column, dpairs.to(tl.float32), 0.0), 1)[:, None]
    dreading *= _decays(column <= row, logs, PRECISION)
    dwriting *= _decays(column > row, logs, PRECISION)
    dlogs = sums(column < row, keys * dwriting, PRECISION)
    # A pair adds its share at its query and takes it off at its key. Summed from the chunk's end,
    # that leaves it on the gates between them.
    shares = queries * dreading
    dqueries, dkeys = dreading + own * keys, dwriting + own * queries
    for level in tl.range(_levels(CHUNK), num_stages=2, disable_licm=True, loop_unroll_factor=1):
        is_late = (row >> level) % 2 == 1
        decay = _decays(tl.load(_mask_cells(masks, 2 * level, CHUNK)), logs, PRECISION)
        # Rounded once, so that a pair's two shares cancel.
        decayed = operand(tl.where(is_late, queries, keys) * decay, PRECISION)
        paired = tl.load(_mask_cells(masks, 2 * level + 1, CHUNK))
        more = product(dpairs * paired, decayed, None, PRECISION)
        shares += decayed * more * tl.where(is_late, 1.0, -1.0)
        dqueries = tl.where(is_late, dqueries + more * decay, dqueries)
        dkeys = tl.where(is_late, dkeys, dkeys + more * decay)
    dlogs += sums(column >= row, shares, PRECISION)
    return dqueries, dkeys, tl.where(logs <= RESET, 0.0, dlogs)

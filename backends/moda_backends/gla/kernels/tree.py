"""A chunk's pairs of tokens under strong gates, by a binary tree with a product for each level.

A pair belongs to the level where its key is in one block and its query in the next, which are then
joined. The key decays to its block's end and the query from its block's start. Decays are only
ever multiplied, never divided, so none can overflow.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.gla.kernels.gates import RESET, operand, product
from moda_backends.triton_common.softmax import LOG2_E


class _Blocks(NamedTuple):
    """Each token's decays within its block, for a tile of channels."""

    into: Any  # from the block's start through the token
    out_of: Any  # from after the token to the block's end
    across: Any


@triton.constexpr_function
def _levels(tokens: int) -> int:
    return tokens.bit_length() - 1


@triton.jit
def _single_tokens(logs: tl.tensor) -> _Blocks:
    decay = tl.exp2(logs.to(tl.float32) * LOG2_E)
    return _Blocks(decay, tl.full(logs.shape, 1.0, tl.float32), decay)


@triton.jit
def _rows(tile: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.gather(tile, tl.broadcast_to(row, tile.shape), 0)


@triton.jit
def _joined(blocks: _Blocks, row: tl.tensor, size: tl.tensor) -> _Blocks:
    other, is_late = _rows(blocks.across, row ^ size), (row & size) != 0
    into = tl.where(is_late, blocks.into * other, blocks.into)
    out_of = tl.where(is_late, blocks.out_of, blocks.out_of * other)
    return _Blocks(into, out_of, blocks.across * other)


@triton.jit
def forward(
    queries: tl.tensor,
    keys: tl.tensor,
    logs: tl.tensor,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pairs' weights, with junk above the diagonal; q decayed from the chunk's start; and k
    decayed to its end.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    pairs, blocks = product(queries, tl.trans(keys), None, PRECISION), _single_tokens(logs)
    for level in tl.range(_levels(CHUNK), num_stages=1, disable_licm=True, loop_unroll_factor=1):
        size = 1 << level
        more = product(queries * blocks.into, tl.trans(keys * blocks.out_of), None, PRECISION)
        pairs = tl.where((row ^ column) >= size, more, pairs)
        blocks = _joined(blocks, row, size)
    return pairs, queries * blocks.into, keys * blocks.out_of


@triton.jit
def backward(
    queries: tl.tensor,
    keys: tl.tensor,
    logs: tl.tensor,
    dpairs: tl.tensor,
    dreading: tl.tensor,
    dwriting: tl.tensor,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """dq, dk and dg, from the gradients of `forward`'s results. `dpairs` is lower triangular."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    own = tl.sum(tl.where(row == column, dpairs.to(tl.float32), 0.0), 1)[:, None]
    dqueries, dkeys = own * keys, own * queries
    # A token is a query or a key at each level, so one product serves both.
    both_ways, blocks = dpairs + tl.trans(dpairs), _single_tokens(logs)
    # A pair adds its share at its query and takes it off at its key. Summed from the chunk's end,
    # that leaves it on the gates between them.
    shares = tl.zeros(logs.shape, tl.float32)
    for level in tl.range(_levels(CHUNK), num_stages=1, disable_licm=True, loop_unroll_factor=1):
        size = 1 << level
        is_late, in_other_block = (row & size) != 0, ((row ^ column) >> level) == 1
        decay = tl.where(is_late, blocks.into, blocks.out_of)
        # Rounded once, so that a pair's two shares cancel.
        decayed = operand(tl.where(is_late, queries, keys) * decay, PRECISION)
        more = product(tl.where(in_other_block, both_ways, 0.0), decayed, None, PRECISION)
        shares += decayed * more * tl.where(is_late, 1.0, -1.0)
        dqueries = tl.where(is_late, dqueries + more * decay, dqueries)
        dkeys = tl.where(is_late, dkeys, dkeys + more * decay)
        blocks = _joined(blocks, row, size)
    dreading, dwriting = dreading * blocks.into, dwriting * blocks.out_of
    of_key_before = tl.where(row > 0, _rows(keys * dwriting, tl.maximum(row - 1, 0)), 0.0)
    dlogs = tl.cumsum(queries * dreading + shares, 0, reverse=True) + tl.cumsum(of_key_before, 0)
    return dqueries + dreading, dkeys + dwriting, tl.where(logs <= RESET, 0.0, dlogs)

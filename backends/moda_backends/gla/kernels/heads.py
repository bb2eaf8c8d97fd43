"""What comes before and after the scan for Hopper. Each program takes one head's chunk."""

import triton
import triton.language as tl

from moda_backends.gla.kernels import gates
from moda_backends.gla.kernels.places import SIZES, chunk_of_program
from moda_backends.triton_common.bounds import Limits
from moda_backends.triton_common.views import View, offset

# A chunk has a row of each, with a number for each token. They are those of `gates.HeadDecays`.
INTO, OUT_OF, ACROSS, HIGH, LOW, DECAYS = map(tl.constexpr, range(6))
# Likewise for each tile of K: q . dq, k . dk, the part of that which came through the state, and
# the gradient of the decay across the chunk, in parts.
OF_QUERIES, OF_KEYS, OF_WRITING, OF_STATE, SHARES = map(tl.constexpr, range(5))


@triton.jit(do_not_specialize=SIZES)
def write_decays(
    decays: tl.tensor, g: View, limits: Limits, sequences: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, scale: tl.tensor, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """INTO includes the scale."""
    chunk, _, is_empty = chunk_of_program(limits, sequences, tokens, heads, CHUNK)
    if is_empty:
        return
    each = gates.head_decays(gates.of_head(g, chunk))
    rows = each.into * scale, each.out_of, each.across, each.high, each.low
    cells = decays + offset(tl.program_id(0), DECAYS * CHUNK) + tl.arange(0, CHUNK)
    for row in tl.static_range(DECAYS):
        tl.store(cells + row * CHUNK, rows[row])


@triton.jit(do_not_specialize=SIZES)
def sum_shares(
    dg: View, g: View, shares: tl.tensor, limits: Limits, sequences: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, TILES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    chunk, _, is_empty = chunk_of_program(limits, sequences, tokens, heads, CHUNK)
    if is_empty:
        return
    cells = shares + offset(tl.program_id(0), TILES * SHARES * CHUNK) + tl.arange(0, CHUNK)
    from_here, everywhere = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for _tile in tl.static_range(TILES):
        from_here += tl.load(cells + OF_QUERIES * CHUNK) - tl.load(cells + OF_KEYS * CHUNK)
        everywhere += tl.load(cells + OF_WRITING * CHUNK) + tl.load(cells + OF_STATE * CHUNK)
        cells += SHARES * CHUNK
    gates.store_head_gradient(dg, chunk, gates.of_head(g, chunk), from_here, tl.sum(everywhere))

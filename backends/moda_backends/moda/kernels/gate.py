"""A gate makes out = sequence + gate * shift, where shift = MoDA - sequence.

With w the ungated share on depth, each key's weight is then its weight in the sequence's own
softmax times 1 - gate * w. So the sequence part's gradients are those of an ordinary flash backward
that is given its own lse, dout times that factor, and an out that makes its row sums right. The
depth part's are ungated MoDA's, from dout times the gate.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.moda.kernels.sinks import rows_of
from moda_backends.triton_common.views import View, load_tile, lse_index, row_pointers, store_tile


class Given(NamedTuple):
    out: View
    lse: Any
    dout: View
    shift: View
    sequence_lse: Any
    gate: Any


class Made(NamedTuple):
    sequence_out: View
    sequence_dout: View
    depth_dout: View
    depth_dlse: Any
    dgate_rows: Any


@triton.jit
def applied(
    result: tl.tensor, sequence: tl.tensor, gate: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From rows of MoDA's result and of the sequence part's, returns the gated ones and shift."""
    shift = result - sequence.to(tl.float32)
    row_gate = tl.load(gate + head, mask=live, other=0.0).to(tl.float32)
    return sequence.to(tl.float32) + row_gate[:, None] * shift, shift


@triton.jit(do_not_specialize=["count", "tokens", "heads"])
def backward(
    given: Given, to: Made, least: tl.tensor, count: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, V_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The factor is kept from falling below `least` in size, since out is divided by it."""
    batch, token, head, owned = rows_of(count, tokens, heads, ROWS)
    index = lse_index(batch, token, head, tokens, heads)
    lse = tl.load(given.lse + index, mask=owned, other=float("-inf"))
    live = lse != float("-inf")  # A row outside every sequence may hold NaN.
    out = load_tile(given.out, row_pointers(given.out, batch, token, head), live, V_DIM)
    dout = load_tile(given.dout, row_pointers(given.dout, batch, token, head), live, V_DIM)
    shift = load_tile(given.shift, row_pointers(given.shift, batch, token, head), live, V_DIM)
    out, dout, shift = out.to(tl.float32), dout.to(tl.float32), shift.to(tl.float32)
    gate = tl.load(given.gate + head).to(tl.float32)
    sequence_lse = tl.load(given.sequence_lse + index, mask=live, other=float("-inf"))
    on_keys = gate * tl.exp(sequence_lse - tl.where(live, lse, 0.0))  # gate * (1 - w)
    exact = 1.0 - gate + on_keys
    factor = tl.where(tl.abs(exact) < least, least, exact)
    sequence = out - gate[:, None] * shift
    for_sums = sequence * (exact / factor)[:, None] + shift * (on_keys / factor)[:, None]
    rows = row_pointers(to.sequence_out, batch, token, head)
    store_tile(to.sequence_out, rows, owned, for_sums, V_DIM)
    rows = row_pointers(to.sequence_dout, batch, token, head)
    store_tile(to.sequence_dout, rows, owned, dout * factor[:, None], V_DIM)
    tl.store(to.dgate_rows + index, tl.sum(dout * shift, 1), mask=owned)
    dout = (dout * gate[:, None]).to(to.depth_dout.base.dtype.element_ty)
    store_tile(to.depth_dout, row_pointers(to.depth_dout, batch, token, head), owned, dout, V_DIM)
    # The depth kernel's row sums are over the gated out, and this makes up the rest of MoDA's.
    rest = tl.sum(dout.to(tl.float32) * shift, 1) * (gate - 1.0)
    tl.store(to.depth_dlse + index, rest, mask=owned)

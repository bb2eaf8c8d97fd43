"""A sink is one more logit in each head's softmax, with a value of zero."""

import triton
import triton.language as tl

from moda_backends.triton_common import softmax
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import View, load_tile, lse_index, row_pointers, store_tile


@triton.jit
def rows_of(
    count: tl.tensor, tokens: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's sample, token and head, and whether it exists."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return row // heads // tokens, row // heads % tokens, row % heads, row < count


@triton.jit(do_not_specialize=["sequences", "count", "tokens", "heads"])
def forward(
    out: View, lse: tl.tensor, sinks: tl.tensor, offsets: tl.tensor, sequences: tl.tensor,
    count: tl.tensor, tokens: tl.tensor, heads: tl.tensor, V_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    batch, token, head, live = rows_of(count, tokens, heads, ROWS)
    if offsets is not None:  # Rows outside every sequence stay empty.
        live &= token < tl.load(offsets + sequences)
    index, rows = (
        lse_index(batch, token, head, tokens, heads),
        row_pointers(out, batch, token, head),
    )
    keys = tl.load(lse + index, mask=live, other=0.0) * LOG2_E
    sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
    row_max = tl.maximum(tl.maximum(keys, sink), softmax.LOWEST_MAX)
    keys, sink = tl.exp2(keys - row_max), tl.exp2(sink - row_max)
    acc = load_tile(out, rows, live, V_DIM) * keys[:, None]
    result, row_lse = softmax.finish(row_max, keys + sink, acc)
    store_tile(out, rows, live, result, V_DIM)
    # Several warps can hold a copy of one row's lse, and each must have read it by now.
    tl.debug_barrier()
    tl.store(lse + index, row_lse, mask=live)


@triton.jit(do_not_specialize=["count", "tokens", "heads"])
def backward(
    out: View, lse: tl.tensor, sinks: tl.tensor, dout: View, dlse: tl.tensor, shares: tl.tensor,
    count: tl.tensor, tokens: tl.tensor, heads: tl.tensor, V_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    batch, token, head, live = rows_of(count, tokens, heads, ROWS)
    index = lse_index(batch, token, head, tokens, heads)
    results = load_tile(out, row_pointers(out, batch, token, head), live, V_DIM)
    dresults = load_tile(dout, row_pointers(dout, batch, token, head), live, V_DIM)
    row_lse, delta = softmax.row_terms(results, dresults, lse, dlse, index, live)
    sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
    _, dsink = softmax.gradient(sink, row_lse, 0.0, delta)
    tl.store(shares + index, dsink, mask=live)

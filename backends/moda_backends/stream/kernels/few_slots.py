"""The backward of attention over a few slots, inside that of the queries' norm and rotation.

With a few slots, most of a separate pass's bytes are q, which this one has already, and dq, which
it would write only for the norm to read. Their arithmetic is too little to need tensor cores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.norm_rope import kernels as rows
from moda_backends.norm_rope.kernels import Halves, Place, Transform
from moda_backends.stream.call import Pair
from moda_backends.stream.kernels.slots import Factors, rounded_to
from moda_backends.triton_common import softmax
from moda_backends.triton_common.softmax import LOG2_E
from moda_backends.triton_common.views import View, lse_index, offset, row_pointers


class Upstream(NamedTuple):
    out: View
    lse: Any
    dout: View
    dq: View  # the sequence part's


@triton.jit
def _dot(x: "Halves", y: "Halves") -> tl.tensor:
    return tl.sum(x[0] * y[0] + x[1] * y[1], 1)


@triton.jit
def _only(live: tl.tensor, x: "Halves") -> "Halves":
    return tl.where(live[:, None], x[0], 0.0), tl.where(live[:, None], x[1], 0.0)


@triton.jit(do_not_specialize=[*rows.SIZES, "slots", "group", "entry", "width"])
def backward(
    dx: View, dweight_parts: tl.tensor, up: Upstream, depth: Pair, slots: tl.tensor,
    group: tl.tensor, scale: tl.tensor, ledger: Factors, entry: tl.tensor, width: tl.tensor,
    x: View, by: Transform, eps: tl.tensor, count: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    HALF: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Fills a ledger's entry too. x is q before its norm, or if it has none, after its rotation."""
    # Unless it is rebuilt, Triton 3.6 loses the constants inside a nested tuple in a loop.
    up, depth, ledger, by = Upstream(*up), Pair(*depth), Factors(*ledger), Transform(*by)
    place = rows.place_of(count, tokens, heads, ROWS)
    index = lse_index(place.batch, place.token, place.head, tokens, heads)
    natural = tl.load(up.lse + index, mask=place.live, other=float("-inf"))
    if by.weight is None:
        q = rows.load(x, place, HALF)
    else:
        q = rounded_to(rows.transformed(x, by, eps, place, HALF), x.base.dtype.element_ty)
    out, dout = rows.load(up.out, place, HALF), rows.load(up.dout, place, HALF)
    dq = rows.load(up.dq, place, HALF)
    # Rows after the last packed sequence see nothing, and may hold anything.
    sees = natural != float("-inf")
    q, dout = _only(sees, q), _only(sees, dout)
    lse, delta = softmax.terms(natural, _dot(out, dout))
    rows.store(ledger.vectors, place, q, HALF, offset(2 * entry, ledger.vectors.slot))
    rows.store(ledger.vectors, place, dout, HALF, offset(2 * entry + 1, ledger.vectors.slot))

    pairs, kv_heads = (
        ledger.coefficients,
        Place(place.batch, place.token, place.head // group, sees),
    )
    cells = row_pointers(pairs, place.batch, place.token, 0) + 2 * place.head
    cells = cells[:, None] + offset(entry * width, pairs.slot) + tl.arange(0, 2)[None, :]
    for slot in tl.range(slots, num_stages=STAGES):
        k = rows.load(depth.k, kv_heads, HALF, offset(slot, depth.k.slot))
        v = rows.load(depth.v, kv_heads, HALF, offset(slot, depth.v.slot))
        logit = _dot(q, k) * (scale * LOG2_E)
        weight, dlogit = softmax.gradient(logit, lse, _dot(dout, v), delta)
        pair = tl.join(dlogit, weight).to(pairs.base.dtype.element_ty)
        tl.store(cells + offset(slot, pairs.slot), pair, mask=place.live[:, None])
        factor = dlogit[:, None] * scale
        dq = dq[0] + factor * k[0], dq[1] + factor * k[1]
    rows.store(dx, place, rows.input_gradient(dq, dweight_parts, x, by, eps, place, HALF), HALF)

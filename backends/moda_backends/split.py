"""MoDA as two passes: any flash attention for the sequence, then our kernel for depth.

Forward, the depth kernel continues the softmax from the engine's (out, lse). Backward, an
unmodified flash backward that is given the merged out and lse yields exactly the sequence part's
gradients, and the depth kernel adds its share of dq. With enough depth, the two run at once.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from moda_backends import ops
from moda_backends.ops import DepthGrads, Upstream
from moda_backends.protocol import Backend, MoDABackend, MoDACall
from moda_backends.triton import support


class Engine(NamedTuple):
    """Attention over the sequence's keys alone. It never gets an empty q or k.

    `forward` returns (out, lse) and `backward` (dq, dk, dv), as fresh tensors in the call's shapes.
    """

    forward: Callable[[MoDACall], tuple[Tensor, Tensor]]
    backward: Callable[[MoDACall, Upstream], tuple[Tensor, Tensor, Tensor]]
    objections: Callable[[MoDACall], Iterable[str]]


def forward(engine: Engine, call: MoDACall) -> tuple[Tensor, Tensor]:
    def sequence_part() -> tuple[Tensor, Tensor]:
        out, lse = engine.forward(call)
        return out.contiguous(), lse.contiguous()

    has_keys = call.q.numel() and call.k.numel()
    if call.q.numel() and call.current_depth:
        from moda_backends.triton import depth, overlap

        if has_keys and overlap.pays(call):
            return overlap.forward(call, sequence_part)
        return depth.forward(call, sequence_part() if has_keys else None)
    if has_keys:
        return sequence_part()
    out, lse = ops.empty_results(call)
    return out.zero_(), lse.fill_(float("-inf"))


def backward(
    engine: Engine, call: MoDACall, upstream: Upstream, depth_grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    has_keys = q.numel() and k.numel()

    def sequence_part() -> tuple[Tensor, Tensor, Tensor]:
        if not has_keys:
            return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        dq, dk, dv = engine.backward(call, upstream)
        return dq.contiguous(), dk.contiguous(), dv.contiguous()

    if not (q.numel() and call.current_depth):
        return sequence_part()
    from moda_backends.triton import depth, overlap

    if not has_keys:
        dq = depth.backward(call, upstream, depth_grads, None)
        return dq, k.new_zeros(k.shape), v.new_zeros(v.shape)
    if overlap.pays(call):
        return overlap.backward(call, upstream, depth_grads, sequence_part)
    dq, dk, dv = sequence_part()
    return depth.backward(call, upstream, depth_grads, dq), dk, dv


def backend(
    name: str, engine: Engine, passes: tuple[ops.Forward, ops.Backward] | None = None
) -> MoDABackend:
    """`passes` are a forward and a backward to use in place of this module's."""

    def objections(call: MoDACall) -> Iterator[str]:
        reasons = list(engine.objections(call))
        yield from reasons
        # The depth kernel's own limits are wider than any engine's, but it needs Triton.
        if not reasons and call.depth_k is not None:
            yield from support.objections(call)

    first, second = passes or (partial(forward, engine), partial(backward, engine))
    return Backend(name, ops.define(name, first, second, takes_ledger=True), objections)

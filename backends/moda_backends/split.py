"""MoDA as two passes: any flash attention for the sequence, then our kernel for depth.

Forward, the depth kernel continues the softmax from the engine's (out, lse). Backward, an
unmodified flash backward that is given the merged out and lse yields exactly the sequence part's
gradients, and the depth kernel adds its share of dq.
"""

from collections.abc import Callable, Iterable, Iterator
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


def _forward(engine: Engine, call: MoDACall) -> tuple[Tensor, Tensor]:
    result = None
    if call.q.numel() and call.k.numel():
        out, lse = engine.forward(call)
        result = out.contiguous(), lse.contiguous()
    if call.q.numel() and call.current_depth:
        from moda_backends.triton import depth

        result = depth.forward(call, result)
    if result is None:
        out, lse = ops.empty_results(call)
        result = out.zero_(), lse.fill_(float("-inf"))
    return result


def _backward(
    engine: Engine, call: MoDACall, upstream: Upstream, depth_grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    if q.numel() and k.numel():
        dq, dk, dv = (grad.contiguous() for grad in engine.backward(call, upstream))
    else:
        dq, dk, dv = None, k.new_zeros(k.shape), v.new_zeros(v.shape)
    if q.numel() and call.current_depth:
        from moda_backends.triton import depth

        dq = depth.backward(call, upstream, depth_grads, dq)
    return q.new_zeros(q.shape) if dq is None else dq, dk, dv


def backend(name: str, engine: Engine) -> MoDABackend:
    def objections(call: MoDACall) -> Iterator[str]:
        reasons = list(engine.objections(call))
        yield from reasons
        # The depth kernel's own limits are wider than any engine's, but it needs Triton.
        if not reasons and call.depth_k is not None:
            yield from support.objections(call)

    run = ops.define(
        name,
        lambda call: _forward(engine, call),
        lambda call, upstream, grads: _backward(engine, call, upstream, grads),
        takes_ledger=True,
    )
    return Backend(name, run, objections)

"""MoDA as two passes: any flash attention for the sequence, then our kernel for depth.

Forward, the depth kernel continues the softmax from the engine's (out, lse). Backward, an
unmodified flash backward that is given the merged out and lse yields exactly the sequence part's
gradients, and the depth kernel adds its share of dq. With enough depth, the two run at once.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from moda_backends.core.backend import Backend
from moda_backends.moda.call import (
    DepthGrads,
    MoDABackend,
    MoDACall,
    Passes,
    Upstream,
    empty_results,
)
from moda_backends.moda.operator import MoDA
from moda_backends.triton_common.launch_cache import cached
from moda_backends.triton_common.support import MAX_QUERY_ROWS, MAX_TOKENS, tensor_objections


class Engine(NamedTuple):
    """Attention over the sequence's keys alone. It never gets an empty q or k.

    `forward` returns (out, lse) and `backward` (dq, dk, dv), as fresh tensors in the call's shapes.
    """

    forward: Callable[[MoDACall], tuple[Tensor, Tensor]]
    backward: Callable[[MoDACall, Upstream], tuple[Tensor, Tensor, Tensor]]
    objections: Callable[[MoDACall], Iterable[str]]
    fuses: bool = False  # whether it is our sequence kernels, which can take the slots too
    supports: tuple[str, ...] = ()


def triton_objections(call: MoDACall) -> Iterator[str]:
    batch, tokens, heads, _ = call.q.shape
    yield from tensor_objections(call.q, call.v)
    too_long = tokens > MAX_TOKENS or call.k_total > MAX_TOKENS
    if too_long or batch * tokens * heads > MAX_QUERY_ROWS:
        yield "needs at most 2^28 tokens in a row of the batch, and under 2^31 query rows in all"


def forward(engine: Engine, call: MoDACall) -> tuple[Tensor, ...]:
    has_keys = call.q.numel() and call.k_total

    def sequence_part() -> tuple[Tensor, Tensor]:
        if has_keys:
            out, lse = engine.forward(call)
            return _with_sinks(call, out.contiguous(), lse.contiguous())
        out, lse = empty_results(call)
        return _with_sinks(call, out.zero_(), lse.fill_(float("-inf")))

    if not (call.q.numel() and (call.current_depth or call.partial_out is not None)):
        return *sequence_part(), *(empty_results(call) if call.keeps_gated else ())
    from moda_backends.moda import depth

    if has_keys and call.q.shape[1] > 1:  # One query has no arithmetic to hide depth under.
        from moda_backends.moda import fused, overlap

        if engine.fuses and fused.suits_forward(call):
            return _with_sinks(call, *fused.forward(call))
        if overlap.pays(call):
            return overlap.forward(call, sequence_part)
    is_depth_alone = not has_keys and call.sinks is None and call.depth_gate is None
    starts_afresh = is_depth_alone or call.partial_out is not None
    return depth.forward(call, None if starts_afresh else sequence_part())


def _with_sinks(call: MoDACall, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    if call.sinks is not None:
        from moda_backends.moda import sinks

        sinks.add(out, lse, call.sinks, call.cu_seqlens_q)
    return out, lse


def backward(
    engine: Engine, call: MoDACall, upstream: Upstream, depth_grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    has_keys, of_sequence = q.numel() and k.numel(), upstream
    if call.depth_gate is not None and call.current_depth:
        from moda_backends.moda import gate

        of_sequence, upstream = gate.upstreams(upstream, call.depth_gate, depth_grads.gate)
    if call.sinks is not None and depth_grads.sinks is not None:
        from moda_backends.moda import sinks

        depth_grads.sinks.copy_(sinks.gradient_rows(of_sequence, call.sinks).sum((0, 2)))

    def sequence_part() -> tuple[Tensor, Tensor, Tensor]:
        if not has_keys:
            return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        dq, dk, dv = engine.backward(call, of_sequence)
        return dq.contiguous(), dk.contiguous(), dv.contiguous()

    if not (q.numel() and call.current_depth):
        return sequence_part()
    from moda_backends.moda import depth, fused, overlap

    if engine.fuses and fused.suits_backward(call, depth_grads):
        return fused.backward(call, upstream, depth_grads)
    if not has_keys:
        dq = depth.backward(call, upstream, depth_grads, None)
        return dq, k.new_zeros(k.shape), v.new_zeros(v.shape)
    if overlap.pays(call, True, depth_grads.keys is not None):
        return overlap.backward(call, upstream, depth_grads, sequence_part)
    dq, dk, dv = sequence_part()
    return depth.backward(call, upstream, depth_grads, dq), dk, dv


def backend(name: str, engine: Engine) -> MoDABackend:
    def objections(call: MoDACall) -> Iterator[str]:
        reasons = list(engine.objections(call))
        yield from reasons
        # Our kernels' own limits are wider than any engine's, but they need Triton.
        if not reasons and (call.depth_k is not None or call.sinks is not None):
            yield from triton_objections(call)

    passes = Passes(partial(forward, engine), partial(backward, engine), True, engine.fuses)
    run = MoDA(name, passes, cached if passes.all_ours else None).run
    # Sinks and a gate are applied around the engine.
    return Backend(name, run, objections, (*engine.supports, "sinks", "depth_gate"), _passes=passes)

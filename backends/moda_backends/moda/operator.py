"""Makes a differentiable operator of MoDA from its two passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moda_backends.core.wiring import Backprop, Grads, Operator
from moda_backends.moda import growing
from moda_backends.moda.call import (
    MoDACall,
    MoDAResult,
    Passes,
    Upstream,
    all_results,
    depth_grads,
    per_head_grads,
    refuse_backward,
)


def _wants_slots(backprop: Backprop) -> bool:
    return "depth_k" in backprop.wanted or "depth_v" in backprop.wanted


def _depth_grads(call: MoDACall, of_slots: bool) -> Grads:
    grads = per_head_grads(call)
    if of_slots:
        assert call.depth_k is not None and call.depth_v is not None
        # The input's own layout spares autograd a copy of the largest tensors.
        grads.update(depth_k=torch.empty_like(call.depth_k), depth_v=torch.empty_like(call.depth_v))
    return grads


def partial_grads(call: MoDACall, upstream: Upstream) -> Grads:
    """A partial result acts as one more key, whose logit is its lse and whose value is its out."""
    if call.partial is None:
        return {}
    out, lse = call.partial
    empty = lse.isinf()
    weight = (lse - upstream.lse).exp_().masked_fill_(empty, 0)
    dout = upstream.dout.to(lse.dtype)
    if call.depth_gate is None or upstream.shift is None:
        gain = (dout * (out.to(lse.dtype) - upstream.out)).sum(-1).mT
        dlse = weight * (gain if upstream.dlse is None else gain + upstream.dlse)
    else:
        gate = call.depth_gate.to(lse.dtype)[:, None]
        dlse = -gate * weight * (dout * upstream.shift).sum(-1).mT
        weight = (1 - gate + gate * weight).masked_fill_(empty, 0)
    grads = {"partial_out": (dout * weight.mT[..., None]).to(out.dtype)}
    grads["partial_lse"] = dlse.masked_fill_(empty, 0)
    return {name: x.contiguous() for name, x in grads.items()}


def _backward(passes: Passes, call: MoDACall, upstream: Upstream, of_slots: bool) -> Grads:
    refuse_backward(call)
    grads = _depth_grads(call, of_slots)
    depth = depth_grads(grads, grads.get("depth_k"), grads.get("depth_v"))
    for grad in (depth.keys, depth.values):
        if grad is not None and call.current_depth < grad.shape[2]:
            grad[:, :, call.current_depth :].zero_()
    grads["q"], grads["k"], grads["v"] = passes.backward(call, upstream, depth)
    return grads | partial_grads(call, upstream)


class MoDA(Operator):
    records = (MoDACall,)
    kept_results = slice(None)

    def __init__(
        self, backend: str, passes: Passes, cached: Callable[..., Any] | None = None
    ) -> None:
        """`cached` is the launch cache, for passes that it can repeat whole."""
        backward = functools.partial(_backward, passes)
        self.passes = passes
        self._whole_forward: Callable[[MoDACall], tuple[Tensor, ...]] = (
            cached(passes.forward) if cached else passes.forward
        )
        self._whole_backward: Callable[..., Grads] = cached(backward) if cached else backward
        super().__init__(f"moda_in_{backend}")

    def forward(self, call: MoDACall) -> tuple[Tensor, ...]:
        # In decoding, keys grow and slots differ by layer, so only a pass's parts ever repeat.
        return (self.passes.forward if call.q.shape[1] == 1 else self._whole_forward)(call)

    def empty_results(self, call: MoDACall) -> tuple[Tensor, ...]:
        return all_results(call)

    def run(self, call: MoDACall) -> MoDAResult:
        out, lse, *_ = self(call)
        return out, lse

    def backward(self, backprop: Backprop, call: MoDACall) -> Grads:
        out, lse, *gated = backprop.results
        upstream = Upstream(out, lse, backprop.dresults[0], backprop.dresults[1], *gated)
        return self._whole_backward(call, upstream, _wants_slots(backprop))

    def empty_grads(self, backprop: Backprop, call: MoDACall) -> Grads:
        return super().empty_grads(backprop, call) | _depth_grads(call, _wants_slots(backprop))

    def flops(self, backprop: Backprop | None, call: MoDACall) -> int:
        return call.flops(backprop is not None)

    def keep(self, ctx: Any, call: MoDACall) -> tuple[MoDACall]:
        call, ctx.versions = growing.unwatch(call) if ctx.eager else (call, [])
        return (call,)

    def differentiate(self, ctx: Any, backprop: Backprop, call: MoDACall) -> Grads:
        if ctx.versions:
            backprop = growing.verified(ctx.versions, call, backprop, self)
        return super().differentiate(ctx, backprop, call)

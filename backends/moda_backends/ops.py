"""Turns a forward and a backward pass into differentiable `torch.library` operators."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends import autocast, growing
from moda_backends.ledger import Ledger
from moda_backends.protocol import MoDACall, MoDAResult

CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? depth_k, Tensor? depth_v, Tensor? depth_bias, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? kv_start, Tensor? kv_end, "
    "SymInt current_depth, float scale, bool causal, SymInt? window, SymInt depth_chunk, "
    "bool return_lse"
)
_FORWARD_SCHEMA = f"({CALL_SCHEMA}) -> (Tensor, Tensor)"
_BACKWARD_SCHEMA = (
    f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool want_slots, {CALL_SCHEMA}) "
    "-> Tensor[]"
)
CALL_TENSORS = CALL_SCHEMA.count("Tensor")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, str, type(None)})


class Upstream(NamedTuple):
    """The forward's results and the gradients that arrived for them."""

    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None


class DepthGrads(NamedTuple):
    """Buffers for the backward to fill, None where no gradient is wanted.

    Only the live slots are the backward's to write: the rest, and `bias`, start at zero.
    `addends`, if given, are other layers' gradients to add in. They may be the buffers themselves.
    A `ledger` takes the gradients of its slots instead, which stay as they are in the buffers.
    """

    keys: Tensor | None
    values: Tensor | None
    bias: Tensor | None
    addends: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)
    ledger: Ledger | None = None


# Both return fresh contiguous tensors: (out, lse) and (dq, dk, dv).
Forward = Callable[[MoDACall], tuple[Tensor, Tensor]]
Backward = Callable[[MoDACall, Upstream, DepthGrads], tuple[Tensor, Tensor, Tensor]]


class Passes(NamedTuple):
    forward: Forward
    backward: Backward
    takes_ledger: bool


# By backend name, outside autograd, for callers that supply their own gradient buffers.
PASSES: dict[str, Passes] = {}


def empty_results(call: MoDACall) -> tuple[Tensor, Tensor]:
    return call.q.new_empty(call.out_shape), call.q.new_empty(call.lse_shape, dtype=call.lse_dtype)


def empty_grads(call: MoDACall) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _empty_depth_grads(call: MoDACall, want_slots: bool) -> DepthGrads:
    # The input's own layout spares autograd a copy of the largest tensors.
    keys, values = (
        torch.empty_like(depth) if want_slots and depth is not None else None
        for depth in (call.depth_k, call.depth_v)
    )
    bias = None if call.depth_bias is None else torch.zeros_like(call.depth_bias)
    return DepthGrads(keys, values, bias)


def _is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch._C._cuda_getDevice()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Kernels launch on the current GPU, which need not be the inputs'."""
    return contextlib.nullcontext() if _is_current(device) else torch.cuda.device(device)


def guarded(run: Callable[..., Any]) -> Callable[..., Any]:
    def on_its_device(call: Any, *args: Any) -> Any:
        device = call.q.device
        if _is_current(device) and autocast.dtype(device) is None:
            return run(call, *args)
        with on_device(device), autocast.off(device):
            return run(call, *args)

    return on_its_device


def is_plain(args: tuple[Any, ...]) -> bool:
    """Whether there is no tensor subclass or `torch.func` transform about."""
    return (
        _PLAIN_TYPES.issuperset(map(type, args)) and not torch._C._are_functorch_transforms_active()
    )


def is_eager(args: tuple[Any, ...]) -> bool:
    """Whether no compiler, tracer or tensor subclass needs to see the call as one operator.

    Then it skips `torch.library`'s wrappers, which cost the host more than the launches do.
    """
    if torch.compiler.is_compiling() or args[0].is_meta:
        return False
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("moda_dispatch does not support torch.func transforms")
    if torch._C._len_torch_dispatch_stack() or not _PLAIN_TYPES.issuperset(map(type, args)):
        return False
    # Until the dispatcher resolves them, a lazily negated view's memory has the wrong sign, and
    # autograd's lazy zeros have no memory.
    lazy = [x.is_neg() or x._is_zerotensor() for x in args if type(x) is Tensor]
    return not any(lazy)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`, which `is_eager` rules out."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def _gradients(backward: Backward, args: tuple[Any, ...]) -> list[Tensor]:
    out, lse, dout, dlse, want_slots, *fields = args
    call = MoDACall(*fields)
    depth = _empty_depth_grads(call, want_slots)
    sequence = backward(call, Upstream(out, lse, dout, dlse), depth)
    return [grad for grad in (*sequence, *depth[:3]) if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:CALL_TENSORS])
    ctx.options, ctx.versions = inputs[CALL_TENSORS:], []
    ctx.set_materialize_grads(False)


def define(
    name: str, forward: Forward, backward: Backward, takes_ledger: bool = False
) -> Callable[[MoDACall], MoDAResult]:
    """Registers `moda_dispatch::{name}_forward` and `_backward`; returns a backend's `run`."""

    passes = PASSES[name] = Passes(guarded(forward), guarded(backward), takes_ledger)

    def run_forward(*fields: Any) -> tuple[Tensor, Tensor]:
        return passes.forward(MoDACall(*fields))

    def zero_unused_slots_and_run(
        call: MoDACall, upstream: Upstream, grads: DepthGrads
    ) -> tuple[Tensor, Tensor, Tensor]:
        for grad in (grads.keys, grads.values):
            if grad is not None and call.current_depth < grad.shape[2]:
                grad[:, :, call.current_depth :].zero_()
        return passes.backward(call, upstream, grads)

    def run_backward(*args: Any) -> list[Tensor]:
        return _gradients(zero_unused_slots_and_run, args)

    def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        out, lse, *tensors = ctx.saved_tensors
        call = MoDACall(*tensors, *ctx.options)
        if ctx.versions:
            growing.verify(ctx.versions, call, out, lse, forward_op)
        dout = torch.zeros_like(out) if dout is None else dout
        args = (out, lse, dout, dlse, any(ctx.needs_input_grad[3:5]), *call)
        # Under create_graph, the operator is what refuses a second derivative.
        direct = is_eager(args) and not torch.is_grad_enabled()
        dq, dk, dv, *depth = run_backward(*args) if direct else backward_op(*args)
        dbias = None if call.depth_bias is None else depth.pop()
        grads = (dq, dk, dv, *(depth or (None, None)), dbias)
        return grads + (None,) * (len(call) - len(grads))

    forward_op = torch.library.custom_op(
        f"moda_dispatch::{name}_forward", run_forward, mutates_args=(), schema=_FORWARD_SCHEMA
    )
    backward_op = torch.library.custom_op(
        f"moda_dispatch::{name}_backward", run_backward, mutates_args=(), schema=_BACKWARD_SCHEMA
    )
    forward_op.register_fake(lambda *fields: empty_results(MoDACall(*fields)))
    backward_op.register_fake(lambda *args: _gradients(lambda call, *_: empty_grads(call), args))
    forward_op.register_autograd(differentiate, setup_context=_save)

    class MoDA(torch.autograd.Function):
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor]:
            results = passes.forward(call := MoDACall._make(fields))
            call, versions = growing.unwatch(call)
            _save(ctx, call, results)
            ctx.versions = versions
            return results

    apply = bare_apply(MoDA)
    return lambda call: apply(*call) if is_eager(call) else forward_op(*call)

"""Differentiable operators on a `DepthStream`'s handles.

A handle's gradient is the real gradient of the stacked slots. Every operator returns a new handle,
so one gradient tensor travels back down the chain: each attention's kernel adds to it, and each
append reads its own slot from it. Only its live slots mean anything.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from moda_backends import ops
from moda_backends.ops import CALL_SCHEMA, CALL_TENSORS, Upstream
from moda_backends.protocol import MoDACall
from moda_dispatch.nn import slot_store, stream_gradients
from moda_dispatch.nn.pending_gradient import PendingGradient

Function = Callable[..., Any]
_MODES = "bool grad_enabled, bool requires_grad"
_WHERE = "Tensor handle, str backend, SymInt first_token"


def _operator(name: str, schema: str, run: Function, fake: Function) -> Any:
    operator = torch.library.custom_op(
        f"moda_dispatch::stream_{name}",
        run,
        mutates_args=(),
        schema=schema,
        tags=(torch.Tag.cudagraph_unsafe,),  # The compiler's CUDA graphs copy their inputs.
    )
    operator.register_fake(fake)
    return operator


def _differentiable(operator: Any, run: Function, save: Function, backward: Function) -> Function:
    """Returns `apply(handle, ...)`, which appends the two `_MODES` arguments."""
    operator.register_autograd(backward, setup_context=save)

    class Stream(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            result = run(*args)
            save(ctx, args, result)
            ctx.count = slot_store.count(args[0])
            return result

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            return backward(ctx, *grads)

    tracked = ops.bare_apply(Stream)

    def apply(*args: Any) -> Any:
        args = (*args, torch.is_grad_enabled(), args[0].requires_grad)
        if not ops.is_eager(args):
            return operator(*args)
        # The Function is also what refuses forward-mode differentiation.
        watched = torch.is_grad_enabled() or forward_ad._current_level >= 0
        return tracked(*args) if watched else run(*args)

    return apply


def _save_handle(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0])


def _next_slot(total: Tensor, handle: Tensor) -> Tensor:
    return total[:, :, slot_store.count(handle)]


_next_slot_op = _operator(
    "next_slot",
    "(Tensor total, Tensor handle) -> Tensor",
    lambda *args: _next_slot(*args).clone(memory_format=torch.contiguous_format),
    lambda total, handle: total.new_empty(total.shape[:2] + total.shape[3:]),
)


def _append_backward(ctx: Any, total: Tensor) -> tuple[Tensor | None, ...]:
    (handle,) = ctx.saved_tensors
    args = (total, handle)
    if isinstance(total, PendingGradient):
        args = (total.complete_from(slot_store.count(handle)), handle)
    # A view that autograd.grad returned would keep a whole buffer alive for each layer.
    may_view = ops.is_eager(args) and torch.autograd._is_checkpoint_valid()
    dk, dv = (_next_slot if may_view else _next_slot_op)(*args).unbind(2)
    return total if ctx.needs_input_grad[0] else None, dk, dv, None, None


def _fake_append(handle: Tensor, k: Tensor, *_: Any) -> Tensor:
    return slot_store.fake_handle(k, slot_store.shape_for(handle, k))


_APPEND_SCHEMA = f"(Tensor handle, Tensor k, Tensor v, {_MODES}) -> Tensor"
append = _differentiable(
    _operator("append", _APPEND_SCHEMA, slot_store.append, _fake_append),
    slot_store.append,
    _save_handle,
    _append_backward,
)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor) -> Tensor:
        ctx.shape = handle.shape
        return slot_store.contents(handle).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = grad.new_zeros(ctx.shape)
        total[:, :, : grad.shape[2]] = grad
        return total


@_disable_dynamo  # Its shape is not known to the compiler.
def read(handle: Tensor) -> Tensor:
    slot_store.renew(handle, torch.is_grad_enabled(), handle.requires_grad)
    copy: Tensor = _Read.apply(handle)
    return copy


def _with_slots(handle: Tensor, first_token: int, fields: tuple[Any, ...]) -> MoDACall:
    return slot_store.with_slots(MoDACall(*fields), slot_store.contents(handle), first_token)


def _attend(handle: Tensor, backend: str, first_token: int, *rest: Any) -> tuple[Tensor, ...]:
    call = _with_slots(handle, first_token, rest[:-2])
    renewed = slot_store.renew(handle, *rest[-2:])
    return *ops.PASSES[backend].forward(call), renewed


def _fake_attend(handle: Tensor, backend: str, first_token: int, *rest: Any) -> tuple[Tensor, ...]:
    return *ops.empty_results(MoDACall(*rest[:-2])), slot_store.fake_handle(handle, handle.shape)


def _attention(
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    handle: Tensor,
    backend: str,
    first_token: int,
    *fields: Any,
) -> stream_gradients.Attention:
    call, upstream = _with_slots(handle, first_token, fields), Upstream(out, lse, dout, None)
    return stream_gradients.Attention(call, upstream, ops.PASSES[backend], first_token)


def _fake_gradients(addend: Tensor | None, *args: Any) -> list[Tensor]:
    call = MoDACall(*args[6:])
    optional = (torch.empty_like(x) for x in (call.depth_bias, addend) if x is not None)
    return [*ops.empty_grads(call), *optional]


_gradients_op = _operator(
    "attend_backward",
    f"(Tensor? addend, Tensor out, Tensor lse, Tensor dout, {_WHERE}, {CALL_SCHEMA}) -> Tensor[]",
    lambda addend, *args: stream_gradients.out_of_place(_attention(*args), addend),
    _fake_gradients,
)


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, backend, first_token, *fields = inputs[:-2]
    ctx.save_for_backward(*output[:2], handle, *fields[:CALL_TENSORS])
    ctx.from_leaf = handle.is_leaf
    ctx.where, ctx.options = (backend, first_token), fields[CALL_TENSORS:]
    ctx.set_materialize_grads(False)


def _attend_backward(
    ctx: Any, dout: Tensor | None, _: Tensor | None, total: Tensor | None
) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError("a DepthStream has no second derivative: drop create_graph=True")
    out, lse, handle, *tensors = ctx.saved_tensors
    if hasattr(ctx, "count") and ctx.count != slot_store.count(handle):  # in eager mode
        raise RuntimeError(slot_store.REPLACED)
    if not ctx.needs_input_grad[0]:
        total = None
    elif total is None:
        total = stream_gradients.zeros(out, handle.shape)
    elif not isinstance(total, PendingGradient):
        total = total.contiguous()
    dout = torch.zeros_like(out) if dout is None else dout
    args: tuple[Any, ...] = (out, lse, dout, handle, *ctx.where, *tensors, *ctx.options)
    if ops.is_eager(args):
        # A leaf, which is how a reentrant checkpoint holds the stream, needs its gradient at once.
        dq, dk, dv, *rest = stream_gradients.eager(_attention(*args), total, not ctx.from_leaf)
    else:
        dq, dk, dv, *rest = _gradients_op(total, *args)
    if total is not None and not isinstance(total := rest.pop(), PendingGradient):
        total = total.detach()  # A reentrant checkpoint copies one that others still refer to.
    grads = (total, None, None, dq, dk, dv, None, None, *rest)
    return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


_ATTEND_SCHEMA = f"({_WHERE}, {CALL_SCHEMA}, {_MODES}) -> (Tensor, Tensor, Tensor)"
attend = _differentiable(
    _operator("attend", _ATTEND_SCHEMA, _attend, _fake_attend),
    _attend,
    _save_attend,
    _attend_backward,
)

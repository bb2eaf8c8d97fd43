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
from moda_backends.ops import CALL_SCHEMA, CALL_TENSORS, DepthGrads, Upstream
from moda_backends.protocol import MoDACall
from moda_dispatch.nn import slot_store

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

    def apply(*args: Any) -> Any:
        args = (*args, torch.is_grad_enabled(), args[0].requires_grad)
        if not ops.is_eager(args):
            return operator(*args)
        # The Function is also what refuses forward-mode differentiation.
        watched = torch.is_grad_enabled() or forward_ad._current_level >= 0
        return Stream.apply(*args) if watched else run(*args)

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
    args = (total, *ctx.saved_tensors)
    dk, dv = (_next_slot if ops.is_eager(args) else _next_slot_op)(*args).unbind(2)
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


def _views(stacked: Tensor, first_token: int, call: MoDACall) -> tuple[Tensor, Tensor]:
    if call.q.shape[1] != stacked.shape[1]:
        stacked = stacked.narrow(1, first_token, call.q.shape[1])
    return slot_store.keys_and_values(stacked)


def _with_slots(handle: Tensor, first_token: int, fields: tuple[Any, ...]) -> MoDACall:
    call = MoDACall(*fields)
    keys, values = _views(slot_store.contents(handle), first_token, call)
    return call._replace(depth_k=keys, depth_v=values, current_depth=keys.shape[2])


def _attend(handle: Tensor, backend: str, first_token: int, *rest: Any) -> tuple[Tensor, ...]:
    call = _with_slots(handle, first_token, rest[:-2])
    renewed = slot_store.renew(handle, *rest[-2:])
    return *ops.PASSES[backend].forward(call), renewed


def _fake_attend(handle: Tensor, backend: str, first_token: int, *rest: Any) -> tuple[Tensor, ...]:
    return *ops.empty_results(MoDACall(*rest[:-2])), slot_store.fake_handle(handle, handle.shape)


def _gradients(
    total: Tensor | None,
    addend: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    handle: Tensor,
    backend: str,
    first_token: int,
    *fields: Any,
) -> list[Tensor]:
    """Writes `addend` plus the slots' gradients to `total`. Returns the gradients that exist."""
    call = _with_slots(handle, first_token, fields)
    dbias = None if call.depth_bias is None else torch.zeros_like(call.depth_bias)
    grads = DepthGrads(None, None, dbias)
    if total is not None and addend is not None:
        targets = _views(total, first_token, call)
        addends = targets if addend is total else _views(addend, first_token, call)
        grads = DepthGrads(*targets, dbias, addends)
    sequence = ops.PASSES[backend].backward(call, Upstream(out, lse, dout, None), grads)
    return [grad for grad in (*sequence, dbias, total) if grad is not None]


def _gradients_out_of_place(addend: Tensor | None, out: Tensor, *args: Any) -> list[Tensor]:
    """Moves no more bytes than in place. A compiled graph would copy a gradient to change it."""
    total = None
    if addend is not None:
        unwritten_may_matter = out.shape[1] != addend.shape[1] or torch.is_anomaly_enabled()
        total = addend.clone() if unwritten_may_matter else torch.empty_like(addend)
    return _gradients(total, addend, out, *args)


def _claim(total: Tensor) -> None:
    total.untyped_storage().moda_backward = torch._C._current_graph_task_id()  # type: ignore[attr-defined]


def _eager_gradients(addend: Tensor | None, *args: Any) -> list[Tensor]:
    """In place if no caller can hold the gradient: this backward made it, and returns none."""
    if addend is None:
        return _gradients(None, None, *args)
    maker = getattr(addend.untyped_storage(), "moda_backward", None)
    if maker == torch._C._current_graph_task_id() and torch.autograd._is_checkpoint_valid():
        return _gradients(addend, addend, *args)
    grads = _gradients_out_of_place(addend, *args)
    _claim(grads[-1])
    return grads


def _fake_gradients(addend: Tensor | None, *args: Any) -> list[Tensor]:
    call = MoDACall(*args[6:])
    optional = (torch.empty_like(x) for x in (call.depth_bias, addend) if x is not None)
    return [*ops.empty_grads(call), *optional]


_gradients_op = _operator(
    "attend_backward",
    f"(Tensor? addend, Tensor out, Tensor lse, Tensor dout, {_WHERE}, {CALL_SCHEMA}) -> Tensor[]",
    _gradients_out_of_place,
    _fake_gradients,
)


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, backend, first_token, *fields = inputs[:-2]
    ctx.save_for_backward(*output[:2], handle, *fields[:CALL_TENSORS])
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
        total = out.new_zeros(handle.shape)
        if ops.is_eager((out,)):
            _claim(total)
    else:
        total = total.contiguous()
    dout = torch.zeros_like(out) if dout is None else dout
    args: tuple[Any, ...] = (total, out, lse, dout, handle, *ctx.where, *tensors, *ctx.options)
    dq, dk, dv, *rest = (_eager_gradients if ops.is_eager(args[1:]) else _gradients_op)(*args)
    # Detached, because a reentrant checkpoint copies a gradient that others still refer to.
    total = None if total is None else rest.pop().detach()
    grads = (total, None, None, dq, dk, dv, None, None, *rest)
    return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


_ATTEND_SCHEMA = f"({_WHERE}, {CALL_SCHEMA}, {_MODES}) -> (Tensor, Tensor, Tensor)"
attend = _differentiable(
    _operator("attend", _ATTEND_SCHEMA, _attend, _fake_attend),
    _attend,
    _save_attend,
    _attend_backward,
)

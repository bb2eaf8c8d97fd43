"""Backends as `torch.library` operators, whose backward needs nothing but the call itself."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends import ops
from moda_backends.protocol import Backend

_PACKAGES = {"torch": "pytorch", "triton": "triton"}


class Signature(NamedTuple):
    call: Callable[..., Any]  # a NamedTuple, with its tensors first
    schema: str  # of its fields
    differentiable: int  # how many of the leading fields get a gradient, unless they are None
    results: int
    empty_results: Callable[[Any], Sequence[Tensor]]


@functools.cache
def _passes(operator: str, name: str) -> Any:
    """Imported at the first call, since it may need Triton."""
    return importlib.import_module(f"moda_backends.{_PACKAGES[name]}.{operator}")


def backend(
    operator: str, name: str, signature: Signature, objections: Callable[[Any], Iterable[str]]
) -> Backend[Any, Any]:
    """Registers `moda_dispatch::{operator}_{name}_forward` and `_backward`.

    The operator's module in the backend's package has `forward(call)` and
    `backward(call, *dresults)`, which return sequences of fresh contiguous tensors. The first
    result always has a gradient; the others' may be None.
    """
    make_call, schema, differentiable, results, empty_results = signature
    tensors = schema.count("Tensor")
    forward = ops.guarded(lambda *args: _passes(operator, name).forward(*args))
    backward = ops.guarded(lambda *args: _passes(operator, name).backward(*args))

    def run_forward(*fields: Any) -> list[Tensor]:
        return list(forward(make_call(*fields)))

    def run_backward(*args: Any) -> list[Tensor]:
        return list(backward(make_call(*args[results:]), *args[:results]))

    def empty_grads(*args: Any) -> list[Tensor]:
        inputs = args[results : results + differentiable]
        return [x.new_empty(x.shape) for x in inputs if x is not None]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.options = inputs[tensors:]
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, dout: Tensor | None, *more: Tensor | None) -> tuple[Any, ...]:
        call = make_call(*ctx.saved_tensors, *ctx.options)
        dresults = (empty_results(call)[0].zero_() if dout is None else dout, *more)
        # Under create_graph, the operator is what refuses a second derivative.
        if ops.is_eager((*dresults, *call)) and not torch.is_grad_enabled():
            grads = iter(backward(call, *dresults))
        else:
            grads = iter(backward_op(*dresults, *call))
        wanted = [None if x is None else next(grads) for x in call[:differentiable]]
        return (*wanted, *[None] * (len(call) - differentiable))

    dresults = "".join(f"Tensor? dresult{index}, " for index in range(results))
    forward_op, backward_op = (
        torch.library.custom_op(
            f"moda_dispatch::{operator}_{name}_{which}",
            function,
            mutates_args=(),
            schema=f"({args}) -> Tensor[]",
        )
        for which, function, args in (
            ("forward", run_forward, schema),
            ("backward", run_backward, dresults + schema),
        )
    )
    forward_op.register_fake(lambda *fields: list(empty_results(make_call(*fields))))
    backward_op.register_fake(empty_grads)
    forward_op.register_autograd(lambda ctx, grads: differentiate(ctx, *grads), setup_context=save)

    class Eager(torch.autograd.Function):
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, *fields: Any) -> tuple[Tensor, ...]:
            save(ctx, fields, None)
            return tuple(run_forward(*fields))

    apply = ops.bare_apply(Eager)

    def run(call: Any) -> Any:
        outputs = apply(*call) if ops.is_eager(call) else forward_op(*call)
        return outputs[0] if results == 1 else tuple(outputs)

    return Backend(name, run, objections)

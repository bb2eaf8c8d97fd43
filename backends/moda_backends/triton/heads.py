"""Launches the fused norm and rotation of heads, and makes it differentiable."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends import ops
from moda_backends.triton.kernels import heads as kernels
from moda_backends.triton.kernels.memory import Rows
from moda_backends.triton.launch import dense
from moda_backends.triton.tiles import ceil_div, head_rows


class Transform(NamedTuple):
    """For x of [B, T, H, D] or [T, H, D]. The angles broadcast to [B, T, D/2]."""

    weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    eps: float


def _heads(x: Tensor | None) -> Rows | None:
    return None if x is None else Rows(x, *(0, *x.stride())[-4:])


def _angles(part: Tensor | None) -> Rows | None:
    if part is None:
        return None
    batch = part.stride(0) if part.ndim == 3 and part.shape[0] > 1 else 0
    return Rows(part, batch, part.stride(-2), 0, part.stride(-1))


def _programs(like: Tensor) -> int:
    return ceil_div(like.shape[:-1].numel(), head_rows(like.shape[-1]))


def _launch(kernel: Any, result: Tensor, transform: Transform, *tensors: Any) -> None:
    weight, cos, sin, eps = transform
    *_, tokens, heads, dim = result.shape
    if programs := _programs(result):
        args = (_heads(result), *tensors, dense(weight), _angles(cos), _angles(sin), float(eps))
        sizes = (result.numel() // dim, tokens, heads, dim // 2, head_rows(dim))
        with ops.on_device(result.device):
            kernel[(programs,)](*args, *sizes, enable_fp_fusion=True)


def forward(x: Tensor, transform: Transform) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(kernels.forward, out, transform, _heads(x))
    return out


def backward(dout: Tensor, x: Tensor | None, transform: Transform) -> list[Tensor]:
    """Returns x's gradient, and the weight's if there is one. Only then is x needed."""
    dx, parts = dout.new_empty(dout.shape), None
    if transform.weight is not None:
        parts = dout.new_empty((_programs(dx), dx.shape[-1]), dtype=torch.float32)
    _launch(kernels.backward, dx, transform, parts, _heads(dout), _heads(x))
    return [dx] if parts is None else [dx, parts.sum(0)]


def _fake_backward(dout: Tensor, x: Tensor | None, weight: Tensor | None, *_: Any) -> list[Tensor]:
    dx = dout.new_empty(dout.shape)
    return [dx] if weight is None else [dx, dout.new_empty(weight.shape, dtype=torch.float32)]


_TRANSFORM_SCHEMA = "Tensor? weight, Tensor? cos, Tensor? sin, float eps"
_forward_op = torch.library.custom_op(
    "moda_dispatch::heads_forward",
    lambda x, *fields: forward(x, Transform(*fields)),
    mutates_args=(),
    schema=f"(Tensor x, {_TRANSFORM_SCHEMA}) -> Tensor",
)
_backward_op = torch.library.custom_op(
    "moda_dispatch::heads_backward",
    lambda dout, x, *fields: backward(dout, x, Transform(*fields)),
    mutates_args=(),
    schema=f"(Tensor dout, Tensor? x, {_TRANSFORM_SCHEMA}) -> Tensor[]",
)
_forward_op.register_fake(lambda x, *_: x.new_empty(x.shape))
_backward_op.register_fake(_fake_backward)


class NormAndRotate(torch.autograd.Function):
    """`apply(x, *transform)`. The angles get no gradient.

    It saves the same tensors with and without a dispatch mode, as a checkpoint's replay needs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *fields: Any) -> Tensor:
        transform = Transform(*fields)
        ctx.save_for_backward(None if transform.weight is None else x, *transform[:3])
        ctx.eps = transform.eps
        return forward(x, transform) if ops.is_eager((x, *fields)) else _forward_op(x, *fields)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        transform = Transform(weight, cos, sin, ctx.eps)
        # Under create_graph, the operator is what refuses a second derivative.
        if ops.is_eager((dout, x, *transform)) and not torch.is_grad_enabled():
            grads = backward(dout, x, transform)
        else:
            grads = _backward_op(dout, x, *transform)
        return (*grads, None, None, None, None)[:5]

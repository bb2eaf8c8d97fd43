"""Launches the fused norm and rotation of heads, and makes it differentiable."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends import ops
from moda_backends.copying import copy_rows
from moda_backends.triton.kernels import heads as kernels
from moda_backends.triton.kernels.memory import Rows
from moda_backends.triton.launch import dense, rows
from moda_backends.triton.replay import replayed, start
from moda_backends.triton.tiles import ceil_div, head_rows


class Transform(NamedTuple):
    """For x of [B, T, H, D] or [T, H, D]. The angles broadcast to [B, T, D/2]."""

    weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    eps: float


def _heads(x: Tensor | None) -> Rows | None:
    return None if x is None else rows(x)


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
    args = (rows(result), *tensors, dense(weight), _angles(cos), _angles(sin), float(eps))
    sizes = (result.numel() // dim, tokens, heads, dim // 2, head_rows(dim))
    start(kernel, _programs(result), *args, *sizes)


@replayed
def _forward(x: Tensor, transform: Transform) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(kernels.forward, out, transform, _heads(x))
    return out


def forward(x: Tensor, transform: Transform) -> Tensor:
    with ops.on_device(x.device):
        return _forward(x, transform)


@replayed
def _backward(
    dout: Tensor, x: Tensor | None, transform: Transform, dx: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    dx, parts = dout.new_empty(dout.shape) if dx is None else dx, None
    if transform.weight is not None:
        parts = dout.new_empty((_programs(dx), dx.shape[-1]), dtype=torch.float32)
    _launch(kernels.backward, dx, transform, parts, _heads(dout), _heads(x))
    return dx, parts


def backward(
    dout: Tensor, x: Tensor | None, transform: Transform, dx: Tensor | None = None
) -> list[Tensor]:
    """Returns x's gradient, and the weight's if there is one. Only then is x needed."""
    with ops.on_device(dout.device):
        dx, parts = _backward(dout, x, transform, dx)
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


def _save_and_run(ctx: Any, source: Tensor, x: Tensor, transform: Transform) -> Tensor:
    """Saves the same tensors with and without a dispatch mode, as a checkpoint's replay needs."""
    ctx.save_for_backward(None if transform.weight is None else source, *transform[:3])
    ctx.eps = transform.eps
    return forward(x, transform) if ops.is_eager((x, *transform)) else _forward_op(x, *transform)


def _gradients(ctx: Any, dout: Tensor, dvalues: Tensor | None = None) -> tuple[Tensor | None, ...]:
    x, weight, cos, sin = ctx.saved_tensors
    transform = Transform(weight, cos, sin, ctx.eps)
    if x is not None and dvalues is not None:
        x = x.select(-3, 0)
    # Under create_graph, the operator is what refuses a second derivative.
    if torch.is_grad_enabled() or not ops.is_eager((dout, dvalues, x, *transform)):
        dx, *dweight = _backward_op(dout, x, *transform)
        dx = dx if dvalues is None else torch.stack((dx, dvalues), -3)
    elif dvalues is None:
        dx, *dweight = backward(dout, x, transform)
    else:
        dx = dout.new_empty(*dout.shape[:-2], 2, *dout.shape[-2:])
        keys_half, values_half = dx.unbind(-3)
        _, *dweight = backward(dout, x, transform, keys_half)
        copy_rows(values_half, dvalues)
    return (dx, *dweight, None, None, None, None)[:5]


class NormAndRotate(torch.autograd.Function):
    """`apply(x, *transform)`. The angles get no gradient."""

    backward = staticmethod(_gradients)

    @staticmethod
    def forward(ctx: Any, x: Tensor, *fields: Any) -> Tensor:
        return _save_and_run(ctx, x, x, Transform(*fields))


class NormAndRotateKeys(torch.autograd.Function):
    """Splits [..., 2, H, D] into transformed keys and values. Their gradients need no stacking."""

    backward = staticmethod(_gradients)

    @staticmethod
    def forward(ctx: Any, stacked: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
        keys, values = stacked.unbind(-3)
        return _save_and_run(ctx, stacked, keys, Transform(*fields)), values

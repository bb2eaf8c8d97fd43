"""Launches the fused norm and rotation of heads, in eager mode."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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


def backward(dout: Tensor, x: Tensor | None, transform: Transform) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of x and of the weight. x is needed only if there is a weight."""
    dx, parts = dout.new_empty(dout.shape), None
    if transform.weight is not None:
        parts = dout.new_empty((_programs(dx), dx.shape[-1]), dtype=torch.float32)
    _launch(kernels.backward, dx, transform, parts, _heads(dout), _heads(x))
    return dx, None if parts is None else parts.sum(0)


class NormAndRotate(torch.autograd.Function):
    """`apply(x, *transform)`. The angles get no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *fields: Any) -> Tensor:
        transform = Transform(*fields)
        ctx.save_for_backward(None if transform.weight is None else x, *transform[:3])
        ctx.eps = transform.eps
        return forward(x, transform)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        grads = backward(dout.resolve_neg(), x, Transform(weight, cos, sin, ctx.eps))
        return *grads, None, None, None

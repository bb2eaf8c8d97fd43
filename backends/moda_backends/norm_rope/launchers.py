"""Launches the norm and rotation of heads."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.norm_rope import kernels
from moda_backends.norm_rope.operator import NormRopeCall
from moda_backends.triton_common.launch import dense, view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.tiles import head_rows
from moda_backends.triton_common.views import View

_SUM_WIDTH = 4096


def _angles(part: Tensor | None) -> View | None:
    if part is None:
        return None
    batch = part.stride(0) if part.ndim == 3 and part.shape[0] > 1 else 0
    return View(part, batch, part.stride(-2), 0, part.stride(-1))


def transform(by: Any) -> tuple[kernels.Transform, float]:
    """The kernels' arguments, from a record with a weight, cos, sin and eps."""
    return kernels.Transform(dense(by.weight), _angles(by.cos), _angles(by.sin)), float(by.eps)


def _programs(like: Tensor) -> int:
    return ceil_div(like.shape[:-1].numel(), head_rows(like.shape[-1]))


def _launch(kernel: Any, result: Tensor, call: NormRopeCall, *tensors: Any) -> None:
    *_, tokens, heads, dim = result.shape
    x = None if call.x is None else view(call.x)
    sizes = (result.numel() // dim, tokens, heads, dim // 2, head_rows(dim))
    start(kernel, _programs(result), view(result), *tensors, x, *transform(call), *sizes)


@cached
def forward(call: NormRopeCall) -> tuple[Tensor]:
    (out,) = call.empty_results()
    _launch(kernels.forward, out, call)
    return (out,)


def weight_parts(weight: Tensor | None, programs: int) -> Tensor | None:
    """Room for each program's share of a norm's weight's gradient."""
    if weight is None:
        return None
    return weight.new_empty((weight.shape[0], programs), dtype=torch.float32)


def weight_grads(parts: Tensor | None, weight: Tensor | None) -> dict[str, Tensor]:
    """Adds up the programs' shares. As a kernel of ours, it can be in a cached launcher."""
    if parts is None or weight is None:
        return {}
    total = weight.new_empty(weight.shape)
    start(kernels.sum_parts, len(parts), total, parts, parts.shape[1], _SUM_WIDTH, num_warps=8)
    return {"weight": total}


@cached
def backward(call: NormRopeCall, dout: Tensor, more: Tensor | None = None) -> dict[str, Tensor]:
    dx, parts = dout.new_empty(dout.shape), weight_parts(call.weight, _programs(dout))
    _launch(kernels.backward, dx, call, parts, view(dout), None if more is None else view(more))
    return {"x": dx} | weight_grads(parts, call.weight)

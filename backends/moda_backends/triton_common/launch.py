"""What every launcher shares: tensors as kernel arguments, and the launch itself."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.support import has_known_gluon, suits_role_sizes
from moda_backends.triton_common.tiles import Tiles
from moda_backends.triton_common.views import SlotView, View


def _aligned(tensor: Tensor) -> tuple[float, ...]:
    if tensor.shape[-1] % 16 == 0 or tensor.stride(-1) != 1:
        return ()
    step = math.gcd(16, tensor.shape[-1] * tensor.itemsize)
    found = math.gcd(tensor.data_ptr(), math.gcd(*tensor.stride()[:-1]) * tensor.itemsize)
    return () if found % step else (1.0,)


def view(tensor: Tensor) -> View:
    """[B, T, H, D], or [T, H, D] as a batch of one."""
    return View._make((tensor, *(0, *tensor.stride())[-4:], _aligned(tensor)))


def slot_view(tensor: Tensor | None) -> SlotView | None:
    return None if tensor is None else SlotView._make((tensor, *tensor.stride(), _aligned(tensor)))


def suits_bulk_copies(tensor: Tensor) -> bool:
    """They need rows that are aligned to 16 bytes."""
    *outer, inner = tensor.stride()
    whole = all(0 < x < 2**34 and x * tensor.itemsize % 16 == 0 for x in outer)
    span = sum(size * stride for size, stride in zip(tensor.shape, outer, strict=False))
    fits = tensor.numel() > 0 and span < 2**34  # A coordinate counts 16 bytes, in 31 bits.
    return whole and inner == 1 and tensor.data_ptr() % 16 == 0 and fits


def suits_roles(*tensors: Tensor) -> bool:
    """Whether the kernels that are built on `roles` can copy all of these."""
    q, sizes = tensors[0], [x.shape[-1] for x in tensors]
    on_hopper = describe(q.device).capability == 90 and has_known_gluon()
    return (
        on_hopper and suits_role_sizes(q.itemsize, sizes) and all(map(suits_bulk_copies, tensors))
    )


def constants(*values: Any) -> list[Any]:
    """Marks the members of a tuple argument that a kernel is compiled for."""
    return [tl.constexpr(x) for x in values]


def dense(tensor: Tensor | None) -> Tensor | None:
    """For the small tensors that kernels index without strides."""
    return None if tensor is None else tensor.contiguous()


def partials(like: Tensor, parts: int) -> Tensor:
    """Where `parts` programs write their shares of a result, stacked on the batch axis."""
    dtype = like.dtype if parts == 1 else torch.float32
    return like.new_empty((parts * like.shape[0], *like.shape[1:]), dtype=dtype)


def summed(parts: Tensor, like: Tensor) -> Tensor:
    """Adds up `partials`. Call it outside a cached launcher, which cannot repeat PyTorch's work."""
    return parts if parts.shape == like.shape else parts.view(-1, *like.shape).sum(0).to(like.dtype)


def head_size(call: Any) -> int:
    return int(max(call.q.shape[-1], call.v.shape[-1]))


def cap(softcap: float | None, unit: float) -> float | None:
    """For logits that are `unit` times the natural ones. Its inverse fits float32 too."""
    return None if softcap is None else min(max(softcap * unit, 1e-30), 1e30)


def precision(dtype: torch.dtype, head_size: int) -> str | None:
    """float32 products follow PyTorch's matmul setting; Triton alone would round to TF32."""
    if dtype != torch.float32:
        return None
    if torch.version.hip:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    # Three TF32 products give fp32's accuracy on the tensor cores, in twice the shared memory.
    return "tf32x3" if head_size <= 128 else "ieee"


def launch(kernel: Any, programs: int, tiles: Tiles, call: Any, *args: Any, **options: Any) -> None:
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    start(
        kernel,
        programs,
        *args,
        scale=call.scale,
        DIM=call.q.shape[-1],
        V_DIM=call.v.shape[-1],
        PRECISION=precision(call.q.dtype, head_size(call)),
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **options,
    )

"""Normalises and rotates queries and keys: in one kernel where it can, or else in PyTorch."""

from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moda_backends import autocast, ops
from moda_backends.triton import support
from moda_dispatch import dispatch, moda
from moda_dispatch.nn.rotary import Rotation, check_rotation, rotate


class HeadNorm(nn.RMSNorm):
    """Stays in its input's dtype under autocast, which would otherwise widen q and k."""

    def forward(self, x: Tensor) -> Tensor:
        with autocast.off(x.device):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def _is_stock(norm: nn.Module, x: Tensor) -> TypeGuard[HeadNorm]:
    """Whether calling the module would run `HeadNorm.forward` and nothing else."""
    if type(norm) is not HeadNorm or "forward" in vars(norm):
        return False
    hooked = norm._forward_pre_hooks or norm._forward_hooks
    hooked = hooked or norm._backward_pre_hooks or norm._backward_hooks
    return not hooked and norm.eps is not None and norm.weight.shape == x.shape[-1:]


def _can_fuse(x: Tensor, others: tuple[Tensor, ...], backend: str) -> bool:
    first = moda.REGISTRY.requested(backend)[0]
    return (
        (first != dispatch.FALLBACK if x.is_cuda else first == "triton")
        and ops.is_plain((x, *others))
        and support.can_transform_heads(x)
        and all(each.device == x.device for each in others)
    )


def norm_and_rotate(
    x: Tensor, norm: nn.Module | None, rotation: Rotation | None, backend: str
) -> Tensor:
    """x is [..., T, H, D]."""
    if rotation is not None:
        check_rotation(x, rotation)
    angles = () if rotation is None else tuple(rotation)
    # A compiler fuses them by itself.
    fusing = not torch.compiler.is_compiling() and not any(part.requires_grad for part in angles)
    if norm is not None:
        if fusing and _is_stock(norm, x) and _can_fuse(x, (norm.weight, *angles), backend):
            return _fused(x, norm.weight, norm.eps, angles)
        x = norm(x)
    if rotation is None:
        return x
    if fusing and _can_fuse(x, angles, backend):
        return _fused(x, None, 0.0, angles)
    return rotate(x, rotation)


def _fused(
    x: Tensor, weight: Tensor | None, eps: float | None, angles: tuple[Tensor, ...]
) -> Tensor:
    from moda_backends.triton.heads import NormAndRotate

    if torch.is_grad_enabled():  # Autograd cannot save angles that were made in inference mode.
        angles = tuple(part.clone() if part.is_inference() else part for part in angles)
    out: Tensor = NormAndRotate.apply(x, weight, *(angles or (None, None)), eps)
    return out

"""Normalises and rotates queries and keys: in one kernel where it can, or else in PyTorch."""

from typing import Any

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


def _is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run `kind.forward` and nothing else."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    hooked = module._forward_pre_hooks or module._forward_hooks
    return not (hooked or module._backward_pre_hooks or module._backward_hooks)


def _can_fuse(x: Tensor, others: tuple[Tensor, ...], backend: str) -> bool:
    first = moda.REGISTRY.requested(backend)[0]
    return (
        (first != dispatch.FALLBACK if x.is_cuda else first == "triton")
        and ops.is_plain((x, *others))
        and support.can_transform_heads(x)
        and all(each.device == x.device for each in others)
    )


def _fused_transform(
    x: Tensor, norm: Any, rotation: Rotation | None, backend: str
) -> tuple[Any, ...] | None:
    """The kernel's arguments, if it can do both steps."""
    weight, eps, angles = None, 0.0, tuple(rotation or ())
    # A compiler fuses them by itself.
    if torch.compiler.is_compiling() or any(part.requires_grad for part in angles):
        return None
    if norm is not None and not _is_stock(norm, nn.Identity):
        if not _is_stock(norm, HeadNorm) or norm.eps is None or norm.weight.shape != x.shape[-1:]:
            return None
        weight, eps = norm.weight, norm.eps
    operands = angles if weight is None else (weight, *angles)
    if not operands or not _can_fuse(x, operands, backend):
        return None
    if torch.is_grad_enabled():  # Autograd cannot save angles that were made in inference mode.
        angles = tuple(part.clone() if part.is_inference() else part for part in angles)
    return weight, *(angles or (None, None)), eps


def norm_and_rotate(
    x: Tensor, norm: nn.Module | None, rotation: Rotation | None, backend: str
) -> Tensor:
    """x is [..., T, H, D]."""
    if rotation is not None:
        check_rotation(x, rotation)
    if transform := _fused_transform(x, norm, rotation, backend):
        from moda_backends.triton.heads import NormAndRotate

        out: Tensor = NormAndRotate.apply(x, *transform)
        return out
    if norm is not None:
        return norm_and_rotate(norm(x), None, rotation, backend)
    return x if rotation is None else rotate(x, rotation)


def split_slot(
    stacked: Tensor, norm: nn.Module, rotation: Rotation | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Turns [..., T, 2, H, D] into normalised and rotated keys, and values."""
    keys, values = stacked.unbind(-3)
    if transform := _fused_transform(keys, norm, rotation, backend):
        from moda_backends.triton.heads import NormAndRotateKeys

        if rotation is not None:
            check_rotation(keys, rotation)
        slot: tuple[Tensor, Tensor] = NormAndRotateKeys.apply(stacked, *transform)
        return slot
    return norm_and_rotate(keys, norm, rotation, backend), values

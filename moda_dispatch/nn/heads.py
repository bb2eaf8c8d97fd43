"""Normalises and rotates queries and keys: in one kernel where it can, or else in PyTorch."""

import torch.nn.functional as F
from torch import Tensor, nn

from moda_backends import autocast, ops
from moda_backends.triton import support
from moda_dispatch import dispatch, moda
from moda_dispatch.nn.rotary import Rotation, check_rotation, rotate


class HeadNorm(nn.RMSNorm):
    """Stays in its input's dtype under autocast, which would otherwise widen q and k."""

    def forward(
        self, x: Tensor, rotation: Rotation | None = None, backend: str = dispatch.FALLBACK
    ) -> Tensor:
        return _transform(x, self, rotation, backend)


def norm_and_rotate(x: Tensor, norm: nn.Module, rotation: Rotation | None, backend: str) -> Tensor:
    """The norm is called as a module, since its hooks may be what fetches its weight."""
    if isinstance(norm, HeadNorm):
        out: Tensor = norm(x, rotation, backend)
        return out
    return rotated(norm(x), rotation, backend)


def rotated(x: Tensor, rotation: Rotation | None, backend: str) -> Tensor:
    return x if rotation is None else _transform(x, None, rotation, backend)


def _can_fuse(x: Tensor, weight: Tensor | None, angles: tuple[Tensor, ...], backend: str) -> bool:
    others = angles if weight is None else (weight, *angles)
    if not ops.is_eager((x, *others)):  # A compiler fuses them by itself.
        return False
    first = moda.REGISTRY.requested(backend)[0]
    return (
        (first != dispatch.FALLBACK if x.is_cuda else first == "triton")
        and support.can_transform_heads(x)
        and (weight is None or weight.shape == x.shape[-1:])
        and all(each.device == x.device for each in others)
        and not any(part.requires_grad for part in angles)
    )


def _transform(x: Tensor, norm: HeadNorm | None, rotation: Rotation | None, backend: str) -> Tensor:
    weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    if rotation is not None:
        check_rotation(x, rotation)
    if eps is not None and _can_fuse(x, weight, rotation or (), backend):
        from moda_backends.triton.heads import NormAndRotate

        out: Tensor = NormAndRotate.apply(x, weight, *(rotation or (None, None)), eps)
        return out
    if weight is not None:
        with autocast.off(x.device):
            x = F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)
    return x if rotation is None else rotate(x, rotation)

"""Normalises and rotates queries and keys: in one kernel where it can, or else in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moda_backends.core import autocast, private, wiring
from moda_backends.norm_rope import operator
from moda_backends.stream.call import Transform
from moda_dispatch import dispatch, moda
from moda_dispatch.nn import sharding
from moda_dispatch.nn.rotary import Rotation, check_rotation, rotate


class HeadNorm(nn.RMSNorm):
    """An RMS norm of each head, which a `DepthStream` can apply as it writes a slot.

    It stays in its input's dtype under autocast, which would otherwise widen q and k.
    """

    def forward(self, x: Tensor) -> Tensor:
        with autocast.off(x.device):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class _LocalNorm(NamedTuple):
    """A `HeadNorm`, as one of the ranks that share the heads applies it."""

    weight: Tensor
    eps: float | None

    def __call__(self, x: Tensor) -> Tensor:
        with autocast.off(x.device):
            return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def on_own_heads(norm: Any, mesh: Any) -> Any:
    """The norm to call, such that its weight gets the gradient of every rank's heads."""
    if mesh is None or next(norm.parameters(), None) is None:
        return norm
    if not _is_stock(norm, HeadNorm):
        raise ValueError(
            "with its heads sharded, a layer's QK norms cannot be replaced, hooked or sharded "
            "themselves: it sums their gradients over the ranks"
        )
    return _LocalNorm(sharding.shared(norm.weight, mesh), norm.eps)


def _is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run `kind.forward` and nothing else."""
    return type(module) is kind and "forward" not in vars(module) and not private.has_hooks(module)


def _in_kernel(norm: Any, dim: int) -> tuple[Tensor | None, float] | None:
    """The weight and eps with which a kernel can stand in for the norm, if it can."""
    if norm is None or _is_stock(norm, nn.Identity):
        return None, 0.0
    if isinstance(norm, _LocalNorm) or _is_stock(norm, HeadNorm):
        weight = norm.weight
        return None if norm.eps is None or weight.shape != (dim,) else (weight, norm.eps)
    return None


def fused_transforms(
    tensors: Sequence[Tensor], norms: Sequence[Any], rotation: Rotation | None, backend: str
) -> list[Transform] | None:
    """The kernels' arguments for some tokens' queries or keys, if they can do all the steps."""
    x = tensors[0]
    angles: tuple[Tensor, ...] = rotation or ()
    if rotation is not None:
        check_rotation(x, rotation)
    steps: Any = [_in_kernel(norm, x.shape[-1]) for norm in norms]
    if any(step is None for step in steps) or any(part.requires_grad for part in angles):
        return None
    if operands := [*angles, *(weight for weight, _ in steps if weight is not None)]:
        first, device = moda.REGISTRY.requested(backend)[0], x.device
        if first == dispatch.FALLBACK if x.is_cuda else first != "triton":
            return None
        is_plain = wiring.is_plain((*tensors, *operands)) and all(map(operator.takes, tensors))
        if not is_plain or any(each.device != device for each in operands):
            return None
    # Autograd cannot save angles that were made in inference mode.
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        angles = tuple(part.clone() if part.is_inference() else part for part in angles)
    cos, sin = angles or (None, None)
    return [Transform(weight, cos, sin, eps) for weight, eps in steps]


def transformed(x: Tensor, by: Transform) -> Tensor:
    out: Tensor = x if by.does_nothing else operator.NORM_ROPE(operator.NormRopeCall(x, *by))[0]
    return out


def norm_and_rotate(x: Tensor, norm: Any, rotation: Rotation | None, backend: str) -> Tensor:
    """x is [..., T, H, D]."""
    if norm is None and rotation is None:
        return x
    # A compiler fuses them by itself.
    if not torch.compiler.is_compiling() and (
        by := fused_transforms([x], [norm], rotation, backend)
    ):
        return transformed(x, by[0])
    if norm is not None:
        return norm_and_rotate(norm(x), None, rotation, backend)
    return x if rotation is None else rotate(x, rotation)


def norm_and_rotate_each(
    tensors: Sequence[Tensor], norms: Sequence[Any], rotation: Rotation | None, backend: str
) -> list[Tensor]:
    """`norm_and_rotate` for the same tokens' queries and keys, which share its checks."""
    if not torch.compiler.is_compiling() and (
        by := fused_transforms(tensors, norms, rotation, backend)
    ):
        return [*map(transformed, tensors, by)]
    return [norm_and_rotate(*each, rotation, backend) for each in zip(tensors, norms, strict=True)]

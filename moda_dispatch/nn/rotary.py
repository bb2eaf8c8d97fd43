"""Rotary position embeddings, pairing channel i with channel i + D/2 as Llama does."""

from typing import NamedTuple

import torch
from torch import Tensor

from moda_dispatch import arguments

_LEAST_THETA = 1e-20  # Angles reach position / theta, which float32 must hold.


def checked_theta(name: str, value: float) -> float:
    if (theta := arguments.positive(name, value)) < _LEAST_THETA:
        raise ValueError(f"{name} must be at least {_LEAST_THETA}, got {theta}")
    return theta


class Rotation(NamedTuple):
    """Cosines and sines of [..., T, D/2] angles. Make one per forward pass, for all the layers."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, head_dim: int, theta: float) -> "Rotation":
        """`positions` is [T], [B, T], or [total] if packed. `theta` is the layers' `rope_theta`."""
        batched = isinstance(positions, Tensor) and positions.ndim > 1
        arguments.tensor("positions", positions, ("B", "T") if batched else ("T",))
        if (head_dim := arguments.integer("head_dim", head_dim, 2)) % 2:
            raise ValueError(f"a rotary embedding needs an even head_dim, got {head_dim}")
        theta = checked_theta("theta", theta)
        # Dividing integers would give PyTorch's default dtype, which may have only 16 bits.
        channels = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device)
        angles = positions[..., None].float() * theta ** (channels / -head_dim)
        return Rotation(angles.cos(), angles.sin())


def check_rotation(x: Tensor, rotation: Rotation) -> None:
    """x is [..., T, H, D]."""
    fits = (*x.shape[:-2], x.shape[-1] // 2)
    for part in rotation:
        if (given := tuple(part.shape)) not in (fits, fits[-2:], (1, *fits[-2:])[-len(fits) :]):
            raise ValueError(f"rotation must be [..., T, D/2] = {list(fits)}, got {list(given)}")


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    check_rotation(x, rotation)
    cos, sin = (part.to(x.dtype).unsqueeze(-2) for part in rotation)
    first, second = x.chunk(2, -1)
    halves = (first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)
    return torch.cat(halves, -1)


def packed_positions(cu_seqlens: Tensor, total: int) -> Tensor:
    """Each token's position within its own sequence."""
    token = torch.arange(total, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens, token, right=True) - 1
    return token - cu_seqlens[sequence]

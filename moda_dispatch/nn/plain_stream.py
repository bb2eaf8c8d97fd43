"""A depth stream that is simply its slots, for graphs that run with no Python.

A handle keeps its slots in Python objects, which neither an exported program nor the compiler's
CUDA graphs can carry. This kind is an ordinary tensor, [B, T, L, 2, Hkv, D], and is copied to add a
slot. With no slots yet it is [capacity, 1] integers. As in a handle, 8-bit integers or one more
axis of 1 say that the slots are rounded to 8 bits.
"""

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.moda import eight_bit
from moda_backends.stream import handles
from moda_backends.stream.tiles import FEW_SLOTS


def suits(capacity: int) -> bool:
    """For a stream that starts now. The copies' cost is quadratic in the slots."""
    if not torch.compiler.is_compiling():
        return False
    return private.is_exporting() or (capacity <= FEW_SLOTS and private.compiles_cuda_graphs())


def instead_of(empty: Tensor) -> Tensor:
    return empty[:, None]


def is_one(stream: Tensor) -> bool:
    return stream.ndim in (6, 7) or (stream.ndim == 2 and handles.may_be(stream.squeeze(1)))


def slots(stream: Tensor) -> tuple[Tensor, ...]:
    return stream.flatten(5).unbind(3)


def with_slot(stream: Tensor, k: Tensor, v: Tensor) -> Tensor:
    in_eight_bits = stream.ndim == 7 or stream.dtype == torch.int8
    slot = torch.stack((k, v), 2)[:, :, None]
    if in_eight_bits:  # Gradients pass straight through the rounding.
        rounded = torch.stack(eight_bit.rounded(k.detach(), v.detach()), 2)[:, :, None]
        slot = (rounded + (slot - slot.detach()))[..., None]
    if stream.ndim == 2:
        return slot
    held = stream.shape[:2] + stream.shape[4:6]
    if (held, stream.dtype) != (k.shape, k.dtype):
        raise ValueError(
            f"this DepthStream's slots are {list(held)} in {stream.dtype}, "
            f"but the new one is {list(k.shape)} in {k.dtype}"
        )
    return torch.cat([stream, slot], 2)

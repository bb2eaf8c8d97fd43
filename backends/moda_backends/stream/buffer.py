"""The memory that holds a stream's slots, in their own dtype or in 8 bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from moda_backends.moda import eight_bit
from moda_backends.norm_rope.operator import takes
from moda_backends.stream.call import NEITHER, Pair, SlotShape, Transform


class Memory(NamedTuple):
    """[B, T, L, Hkv, ...] each. A slot is contiguous, so that an engine can read it in place."""

    depth_k: Tensor  # or in 8 bits, the words
    depth_v: Tensor  # and their scales

    @staticmethod
    def empty(like: Tensor, shape: SlotShape, capacity: int, in_eight_bits: bool) -> "Memory":
        parts = (shape.dim, like.dtype), (shape.v_dim, like.dtype)
        if in_eight_bits:
            parts = (shape.width, torch.int16), (1, torch.int32)
        # In inference mode they would be tensors that no later layer outside it could write to.
        with torch.inference_mode(False):
            slots = (like.new_empty((capacity, *shape[:3], n), dtype=x) for n, x in parts)
            return Memory(*(x.movedim(0, 2) for x in slots))

    def slot(self, index: int) -> Pair:
        return Pair(self.depth_k.select(2, index), self.depth_v.select(2, index))

    def places(self, index: int) -> tuple[Pair | None, Pair | None]:
        """For `write`: a slot's place if that holds it as it is, and its place if that rounds."""
        return (None, self.slot(index)) if eight_bit.holds(self) else (self.slot(index), None)

    def decoded(self, count: int, shape: SlotShape, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The first slots' keys and values: views, or from 8 bits a copy."""
        keys, values = (x[:, :, :count] for x in self)
        if not eight_bit.holds(self):
            return keys, values
        return eight_bit.decode(keys, values, dtype, shape.dim, shape.v_dim)


def write(
    slot: Pair, by: Transform, exact: Pair | None, rounded: Pair | None, raw_k: Tensor | None = None
) -> None:
    """Stores the transformed slot as it is, in 8 bits, or both; and its key as it came."""
    k, v = slot
    # In decoding, two copies cost the host less than one launch, whose strides are new each step.
    is_worth_it = k.is_cuda and (k.shape[1] > 1 or rounded is not None)
    if not by.does_nothing or (is_worth_it and k.shape == v.shape and takes(k)):
        from moda_backends.stream import launchers

        return launchers.write(slot, by, exact or NEITHER, rounded or NEITHER, raw_k)
    for target, source in zip(exact or (), slot, strict=False):
        target.copy_(source)
    for target, source in zip(rounded, eight_bit.encode(k, v), strict=True) if rounded else ():
        target.copy_(source)

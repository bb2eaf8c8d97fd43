"""A depth stream for a compiled step of generation."""

from typing import NamedTuple

import torch
from torch import Tensor

from moda_backends.moda import eight_bit


class PlainStream(NamedTuple):
    """Holds its slots in ordinary tensors, which it copies to add one.

    For a few tokens and no gradient that costs little. In return the compiler sees every step, so
    it can fuse the writes and capture the whole model in one CUDA graph.
    """

    in_eight_bits: bool
    keys: Tensor | None = None  # [B, T, L, Hkv, D]
    values: Tensor | None = None

    def with_slot(self, k: Tensor, v: Tensor) -> "PlainStream":
        k, v = (x[:, :, None] for x in (eight_bit.rounded(k, v) if self.in_eight_bits else (k, v)))
        if self.keys is not None and self.values is not None:
            k, v = torch.cat([self.keys, k], 2), torch.cat([self.values, v], 2)
        return PlainStream(self.in_eight_bits, k, v)

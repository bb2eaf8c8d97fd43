"""Attention dropout, whose mask is never stored: the backward makes it again.

A weight is dropped by a hash of the call's seed, its row's place in [B, H, T], and its column.
Key j is column j, and the slots that a row may see are columns -1, -2 and so on.
"""

import torch
from torch import Tensor

_BITS = 24  # of the hash that count. A float32 holds any threshold for that many.


def terms(chance: float) -> tuple[float, float]:
    """The least hash of a weight that is kept, and what such a weight is multiplied by."""
    return float(round(chance * 2**_BITS)), 1 / (1 - chance) if chance < 1 else 0.0


def _shifted(x: Tensor, places: int) -> Tensor:
    """As if the int32 were unsigned."""
    return (x >> places).bitwise_and_((1 << 32 - places) - 1)


def _mixed(x: Tensor) -> Tensor:
    """In place. The constants are those of Chris Wellons's hash "lowbias32"."""
    x.bitwise_xor_(_shifted(x, 16)).mul_(0x7FEB352D)
    x.bitwise_xor_(_shifted(x, 15)).mul_(0x846CA68B - 2**32)
    return x.bitwise_xor_(_shifted(x, 16))


def factors(chance: float, seed: Tensor, row: Tensor, column: Tensor, dtype: torch.dtype) -> Tensor:
    threshold, gain = terms(chance)
    row_key = _mixed(_mixed(row.int() ^ seed[0]) + seed[1])
    bits = _mixed(row_key + column.int() * (0x9E3779B9 - 2**32))
    return (_shifted(bits, 32 - _BITS) >= int(threshold)).to(dtype).mul_(gain)

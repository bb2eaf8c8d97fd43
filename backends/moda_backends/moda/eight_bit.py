"""Slots in 8 bits: each key and each value is a scale times integers from -127 to 127, over 127.

A channel's key and value share an int16 *word*, as sign and magnitude. The key has bit 15 and bits
0 to 6, where a 16-bit float keeps its sign and its last digits, so masking the word gives a
subnormal float that tensor cores multiply exactly. The value has the same bits of the word with
its bytes swapped. A head's two scales are bfloat16, the key's in the low half of an int32.

A `DepthStream` passes the words as a call's `depth_k`, and the scales as its `depth_v`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST = 127


def holds(call: Any) -> bool:
    return call.depth_k is not None and call.depth_k.dtype == torch.int16


def shared_width(dim: int, v_dim: int) -> int:
    """Of a tensor that holds both keys and values. Its rows are as well aligned as either's."""
    return dim if dim == v_dim else -(-max(dim, v_dim) // 16) * 16


def encode(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """From [..., D] and [..., Dv], returns words of [..., shared width] and scales of [..., 1]."""
    width = shared_width(k.shape[-1], v.shape[-1])
    both = torch.stack([F.pad(x, (0, width - x.shape[-1])) for x in (k, v)], -1).float()
    largest = both.abs().amax(-2)
    # Rounding moves a scale by under half a step, so nothing clips. It must stay finite in k's
    # dtype, so the limit is the last bfloat16 that is.
    limit = 65280.0 if k.dtype == torch.float16 else torch.finfo(torch.bfloat16).max
    scales = torch.where(largest.isinf(), largest, largest.clamp(max=limit)).bfloat16()
    steps = (both / scales[..., None, :] * LARGEST).round_().nan_to_num_(0, 0, 0)
    key, value = steps.clamp_(-LARGEST, LARGEST).short().unbind(-1)
    words = key.abs() | key & -0x8000 | value.abs() << 8 | value >> 8 & 0x80
    return words, scales.view(torch.int32)


def decode(
    words: Tensor, scales: Tensor, dtype: torch.dtype, dim: int, v_dim: int
) -> tuple[Tensor, Tensor]:
    steps = scales.view(torch.bfloat16).float() / LARGEST
    key, value = (words & 0x7F) * steps[..., :1], (words >> 8 & 0x7F) * steps[..., 1:]
    key, value = torch.where(words < 0, -key, key), torch.where(words & 0x80 > 0, -value, value)
    return key[..., :dim].to(dtype), value[..., :v_dim].to(dtype)


def rounded(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """What 8 bits would hold, in the inputs' own dtype."""
    return decode(*encode(k, v), k.dtype, k.shape[-1], v.shape[-1])

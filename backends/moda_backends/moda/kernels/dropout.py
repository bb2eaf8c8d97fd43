"""Attention dropout. `pytorch/dropout.py` describes the mask, and makes the same one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Dropout(NamedTuple):
    seed: Any
    threshold: Any  # a float, so that Triton does not compile anew for its value
    gain: Any


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x7FEB352D, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full([], 0x846CA68B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def row_keys(dropout: Dropout, index: tl.tensor) -> tl.tensor:
    """`index` is each row's place in [B, H, T]."""
    low, high = tl.load(dropout.seed).to(tl.uint32), tl.load(dropout.seed + 1).to(tl.uint32)
    return _mixed(_mixed(index.to(tl.uint32) ^ low) + high)


@triton.jit
def factors(dropout: Dropout, row_key: tl.tensor, column: tl.tensor) -> tl.tensor:
    bits = _mixed(row_key + column.to(tl.uint32) * tl.full([], 0x9E3779B9, tl.uint32))
    return tl.where(bits >> 8 >= tl.cast(dropout.threshold, tl.uint32), dropout.gain, 0.0)

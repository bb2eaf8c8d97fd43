"""The named shapes, and random inputs for them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    batch: int
    tokens: int
    kv_heads: int
    group: int
    dim: int
    slots: int
    causal: bool = True


SHAPES = {
    "paper-4k": Shape(1, 4096, 8, 8, 64, 64),
    "paper-16k": Shape(1, 16384, 8, 8, 64, 64),
    "paper-64k": Shape(1, 65536, 8, 8, 64, 64),
    "paper-g2": Shape(1, 16384, 8, 2, 64, 64),
    "paper-g32": Shape(1, 16384, 8, 32, 64, 64),
    "paper-l256": Shape(1, 16384, 8, 8, 64, 256),
    "llm-d128": Shape(2, 4096, 8, 4, 128, 32),
    "vit": Shape(256, 197, 1, 4, 64, 12, causal=False),
}
SEVEN_SHAPES = tuple(SHAPES)[:7]
DEPTH_HEAVY_SHAPES = ("paper-4k", "paper-g2", "paper-l256", "llm-d128")


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    depth_k: Tensor
    depth_v: Tensor


def random_inputs(
    shape: Shape, keys: int | None = None, device: str = "cuda", dtype: torch.dtype = torch.bfloat16
) -> tuple[Inputs, Tensor]:
    """Returns inputs that need gradients, and a gradient for the output."""
    batch, tokens, kv_heads, group, dim, slots, _ = shape
    generator = torch.Generator(device).manual_seed(0)

    def randn(*middle: int) -> Tensor:
        return torch.randn(batch, *middle, dim, generator=generator, device=device, dtype=dtype)

    q, kv = (tokens, kv_heads * group), (keys or tokens, kv_heads)
    depth = (tokens, slots, kv_heads)
    return Inputs(*(randn(*x).requires_grad_() for x in (q, kv, kv, depth, depth))), randn(*q)

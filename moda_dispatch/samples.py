"""A small call of each operator with its result by definition, for `python -m moda_dispatch`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_dispatch import gla_attention, hstu_attention, moda_attention, moda_weights

HEADS, KV_HEADS, HEAD_SIZE, SLOTS = 8, 2, 64, 8


class Sample(NamedTuple):
    operator: Callable[..., Tensor]
    description: str
    inputs: list[Tensor]
    options: dict[str, Any]
    dout: Tensor
    by_definition: Callable[..., Tensor]


def _moda(q: Tensor, k: Tensor, v: Tensor, depth_k: Tensor, depth_v: Tensor) -> Tensor:
    weights, depth_weights = moda_weights(q, k, depth_k)
    v, depth_v = (x.repeat_interleave(HEADS // KV_HEADS, -2) for x in (v, depth_v))
    out = torch.einsum("bhij,bjhd->bihd", weights, v)
    return out + torch.einsum("bhil,bilhd->bihd", depth_weights, depth_v)


def _gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """The closed form, which holds in float64 for mild gates."""
    decay = g.cumsum(1).exp()
    weights = torch.einsum("bihd,bjhd->bhij", q * decay, k / decay).tril()
    return torch.einsum("bhij,bjhd->bihd", weights * q.shape[-1] ** -0.5, v)


def _hstu(second: int, alpha: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Two causal sequences, the second from this token on."""
    weights = F.silu(torch.einsum("ihd,jhd->hij", q, k) * alpha).tril()
    weights[:, second:, :second] = 0
    return torch.einsum("hij,jhd->ihd", weights, v) / len(q)


def samples(tokens: int, device: str, dtype: torch.dtype) -> Iterator[Sample]:
    generator = torch.Generator(device).manual_seed(0)

    def randn(*axes: int) -> Tensor:
        shape = (1, tokens, *axes, HEAD_SIZE)
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    inputs = [randn(*axes) for axes in ((HEADS,), *[(KV_HEADS,)] * 2, *[(SLOTS, KV_HEADS)] * 2)]
    sizes = f"T={tokens}, Hq={HEADS}, Hkv={KV_HEADS}, D={HEAD_SIZE}, L={SLOTS}"
    yield Sample(moda_attention, sizes, inputs, {}, randn(HEADS), _moda)

    dout, q, k, v, gates = (randn(KV_HEADS) for _ in range(5))
    sizes = f"T={tokens}, H={KV_HEADS}, D={HEAD_SIZE}"
    yield Sample(gla_attention, sizes, [q, k, v, F.logsigmoid(gates) / 16], {}, dout, _gla)

    dout, *inputs = (randn(KV_HEADS)[0] for _ in range(4))
    second, alpha = tokens // 3, HEAD_SIZE**-0.5
    offsets = torch.tensor([0, second, tokens], device=device)
    options = {"seq_offsets": offsets, "max_seq_len": tokens, "alpha": alpha}
    yield Sample(hstu_attention, sizes, inputs, options, dout, partial(_hstu, second, alpha))

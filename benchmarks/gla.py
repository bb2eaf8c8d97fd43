"""Gated linear attention beside flash-linear-attention."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.timing import progress
from moda_dispatch import gla_attention

SHAPE = (4, 4096, 16, 128)  # B, T, H, K = V
KEY_HEADS = 2  # of q and k, where heads are grouped
MILD = 1 / 16  # multiplies logsigmoid(randn), as GLA models do
STRONG = 10.0
Strength = float | Tensor  # of every channel, or of each


def random_inputs(
    per_channel: bool, strength: Strength = MILD, device: str = "cuda"
) -> tuple[list[Tensor], Tensor]:
    """Returns [q, k, v, g] and dout."""
    dout, q, k, v, g = (torch.randn(SHAPE, device=device, dtype=torch.bfloat16) for _ in range(5))
    g = F.logsigmoid(g if per_channel else g[..., 0]) * strength
    return [x.requires_grad_() for x in (q, k, v, g.contiguous())], dout


def ours(per_channel: bool, strength: Strength = MILD) -> Contender:
    return Contender(gla_attention, *random_inputs(per_channel, strength))


def _grouped() -> Contender:
    (q, k, *rest), dout = random_inputs(per_channel=False)
    shared = [x.detach()[:, :, :KEY_HEADS].contiguous().requires_grad_() for x in (q, k)]
    return Contender(gla_attention, [*shared, *rest], dout)


def _in_fla(function: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
    """It has no grouped heads, so its users repeat q and k."""
    if (group := v.shape[2] // q.shape[2]) > 1:
        q, k = (x.repeat_interleave(group, 2) for x in (q, k))
    return function(q, k, v, g)[0]


def _field(contender: Contender) -> dict[str, Contender]:
    field, per_channel = {"auto": contender}, contender.inputs[3].ndim == 4
    names = ("chunk_gla",) if per_channel else ("parallel_simple_gla", "chunk_simple_gla")
    if module := contenders.peer("fla.ops.gla" if per_channel else "fla.ops.simple_gla"):
        for name in names:
            attend = functools.partial(_in_fla, getattr(module, name))
            field[name] = field["auto"]._replace(attend=attend)
    return field


def _compare(contender: Contender) -> dict[str, Any]:
    field = _field(contender)
    exact = contenders.in_float32(field["auto"]).train()
    forward_only = []
    for name, each in field.items():
        try:
            results = each.train()
        except RuntimeError as error:  # chunk_simple_gla's, for older Tritons on Hopper
            if name == "auto":
                raise
            progress(f"the backward of {name} is left out: {error}")
            results = [each.forward()]
            forward_only.append(name)
        # A peer's dg is left out: it is a long sum that cancels.
        contenders.require_close(name, results if name == "auto" else results[:4], exact)
    del exact
    return contenders.race(field, forward_only)


def _a_tenth_strong() -> Tensor:
    """Scattered, and other channels in each head."""
    ranks = torch.rand(SHAPE[2:], generator=torch.Generator().manual_seed(0)).argsort()
    return torch.where(ranks < SHAPE[3] / 10, STRONG, MILD).to("cuda", torch.bfloat16)


def run() -> dict[str, Any]:
    return {
        "per channel": _compare(ours(True)),
        "per channel, strong gates": _compare(ours(True, STRONG)),
        "per channel, a tenth strong": _compare(ours(True, _a_tenth_strong())),
        "per head": _compare(ours(False)),
        "per head, grouped": _compare(_grouped()),
    }

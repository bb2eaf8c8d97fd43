"""Plain PyTorch helpers around the attention softmax: merging two results, and its weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.core import autocast
from moda_backends.core.tensors import wide_dtype
from moda_backends.moda.pytorch.visibility import visibility
from moda_dispatch import arguments, checks


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and lse over the last axis: zeros and -inf, with no gradient, for an empty row."""
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(empty, -math.inf)
    return logits.softmax(-1).masked_fill(empty, 0), lse.squeeze(-1)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Joins the same queries' results over two disjoint sets of keys into one (out, lse).

    Takes out [B, Tq, Hq, Dv] with lse [B, Hq, Tq], or their packed forms. Where one side's lse is
    infinite, which is how kernels say that a query saw no key, the result is the other side's.
    """
    batch = () if isinstance(out_a, Tensor) and out_a.ndim == 3 else ("B",)
    out_layout, lse_layout = (*batch, "Tq", "Hq", "Dv"), (*batch, "Hq", "Tq")
    arguments.tensor("out_a", out_a, out_layout)
    arguments.tensor("out_b", out_b, out_layout)
    arguments.shape("out_b", out_b, out_layout, out_a.shape)
    dtype = arguments.common_dtype({"out_a": out_a, "out_b": out_b}) or out_a.dtype
    for name, lse, out in (("lse_a", lse_a, out_a), ("lse_b", lse_b, out_b)):
        arguments.tensor(name, lse, lse_layout)
        arguments.shape(name, lse, lse_layout, out_a.transpose(-2, -3).shape[:-1])
        arguments.floating(name, lse)
        arguments.same_device(name, lse, out_a.device)
        arguments.differentiable_lse(name, lse, out)

    wide = wide_dtype(dtype)
    sides = torch.stack([lse_a.to(wide), lse_b.to(wide)], -1)
    sides = sides.masked_fill(sides.isposinf(), -math.inf)  # as flash-attn 2 gives
    weights, lse = _softmax(sides)
    weights, empty = weights.transpose(-2, -3), sides.isneginf().transpose(-2, -3)
    out = out_a.masked_fill(empty[..., :1], 0) * weights[..., :1]
    out = out + out_b.masked_fill(empty[..., 1:], 0) * weights[..., 1:]
    return out.to(dtype), lse


def moda_weights(
    q: Tensor,
    k: Tensor,
    depth_k: Tensor | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    current_depth: int | None = None,
    depth_bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights of `moda_attention`'s softmax: ([B, Hq, Tq, Tk], [B, Hq, Tq, L]).

    They are float32, or float64 for float64 inputs, and take memory quadratic in length. What a
    row lacks of 1 is its sink's.
    """
    options: Any = {"causal": causal, "scale": scale, "current_depth": current_depth}
    options |= {"depth_bias": depth_bias, "softcap": softcap, "sinks": sinks}
    call = checks.dense_call(q, k, k, depth_k, depth_k, **options)
    dtype, keys = call.lse_dtype, k.shape[1]
    with autocast.off(q.device):
        queries = call.q.to(dtype).unflatten(2, (k.shape[2], call.group)) * call.scale
        logits = torch.einsum("bihgd,bjhd->bhgij", queries, call.k.to(dtype)).flatten(1, 2)
        hidden = torch.arange(keys, device=q.device) >= visibility(call, q.device).high.mT
        logits = _capped(logits, call.softcap).masked_fill(hidden, -math.inf)
        if call.depth_k is not None:
            live = call.depth_k[:, :, : call.current_depth].to(dtype)
            depth_logits = torch.einsum("bihgd,bilhd->bhgil", queries, live).flatten(1, 2)
            depth_logits = _capped(depth_logits, call.softcap)
            if depth_bias is not None:
                depth_logits = depth_logits + depth_bias.to(dtype)[:, None, None]
            logits = torch.cat([logits, depth_logits], -1)
    columns = logits.shape[3]
    if sinks is not None:
        logits = torch.cat(
            [logits, sinks.to(dtype)[:, None, None].expand(*logits.shape[:3], 1)], -1
        )
    weights = _softmax(logits)[0][..., :columns]
    unused_slots = 0 if depth_k is None else depth_k.shape[2] - call.current_depth
    return weights[..., :keys], F.pad(weights[..., keys:], (0, unused_slots))

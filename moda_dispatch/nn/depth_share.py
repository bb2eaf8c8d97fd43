"""Measures how much of a model's attention goes to depth."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from moda_dispatch.moda import depth_attention, moda_attention, moda_attention_varlen
from moda_dispatch.nn import slot_store
from moda_dispatch.nn.attention import MoDAttention


@_disable_dynamo
@torch.no_grad()
def _observe(
    shares: list[Tensor], stream: Tensor | None, q: Tensor, k: Tensor, v: Tensor, options: Any
) -> None:
    if slot_store.in_backward():  # a checkpoint's replay
        return
    if stream is None or slot_store.is_empty(stream):
        shares.append(q.new_zeros(q.shape[:-1], dtype=torch.float32))
        return
    mask = {"causal": options["causal"], "window": options["window"], "return_lse": True}
    if (offsets := options["cu_seqlens"]) is None:
        mask |= {name: options[name] for name in ("kv_start", "kv_end")}
        _, sequence_lse = moda_attention(q, k, v, **mask)
    else:
        _, sequence_lse = moda_attention_varlen(q, k, v, cu_seqlens_q=offsets, **mask)
    slots = slot_store.keys_and_values(slot_store.contents(stream), 0, stream.shape[1])
    _, depth_lse = depth_attention(q if offsets is None else q[None], *slots, return_lse=True)
    log_odds = (depth_lse.view_as(sequence_lse) - sequence_lse).mT
    bias = options["depth_bias"]
    shares.append((log_odds if bias is None else log_odds + bias).sigmoid())


@contextlib.contextmanager
def record_depth_share(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that gains a tensor for each call of a `MoDAttention` in the model.

    Each is [B, T, Hq], or [total, Hq] if packed: the softmax weight on all depth slots together.
    """
    shares: list[Tensor] = []
    layers = [module for module in model.modules() if isinstance(module, MoDAttention)]
    before = [layer._observer for layer in layers]
    for layer in layers:
        layer._observer = functools.partial(_observe, shares)
    try:
        yield shares
    finally:
        for layer, observer in zip(layers, before, strict=True):
            layer._observer = observer

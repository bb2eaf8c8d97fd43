"""vLLM's attention layer, with depth."""

import os
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import Attention, _encode_layer_name
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.platforms import current_platform

from moda_backends.triton_common.support import MAX_HEAD_SIZE
from moda_dispatch.dispatch import AUTO, ENVIRONMENT_VARIABLE
from moda_vllm import paged


def choose_backend(head_size: int, dtype: torch.dtype) -> Any:
    is_ours_to_choose = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower() in ("", AUTO)
    if is_ours_to_choose and current_platform.is_cuda() and head_size <= MAX_HEAD_SIZE:
        from moda_vllm.flash import Backend

        fits = Backend.supports_dtype(dtype) and Backend.supports_head_size(head_size)
        if fits and Backend.supports_compute_capability(current_platform.get_device_capability()):
            return Backend
    return paged.Backend


class DepthAttention(Attention):
    """Calls the stock layer's two operators, so that vLLM splits and captures graphs as usual.

    The first writes k and v to the cache. The second then has no use for them, so it carries the
    buffer of slots in their place.
    """

    def __init__(
        self, heads: int, kv_heads: int, head_size: int, window: int | None, live_slots: int,
        per_head: Collection[str], prefix: str,
    ) -> None:  # fmt: skip
        backend = choose_backend(head_size, torch.get_default_dtype())
        # With the cache's settings, a layer that has no window would take the model's.
        super().__init__(
            heads, head_size, head_size**-0.5, kv_heads, per_layer_sliding_window=window,
            prefix=prefix, attn_backend=backend,
        )  # fmt: skip
        self.live_slots = live_slots
        self.depth_bias = self.depth_gate = None
        for name in per_head:
            setattr(self, name, x := torch.nn.Parameter(torch.empty(heads).float(), False))
            vars(x)["weight_loader"] = sharded_weight_loader(0)

    def depth(self, slots: Tensor, tokens: int) -> tuple[Tensor, ...]:
        """This layer's depth_k and depth_v."""
        return slots[:tokens, : self.live_slots].unbind(2)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> Tensor:
        """q, k and v are [tokens, heads, D], and slots [tokens, capacity, 2, Hkv, D]."""
        out, name = q.new_empty(q.shape), _encode_layer_name(self.layer_name)
        written = torch.ops.vllm.unified_kv_cache_update(k, v, name)
        torch.ops.vllm.unified_attention_with_output(
            q, slots, slots, out, name, kv_cache_dummy_dep=written
        )
        return out.flatten(1)

"""An attention backend on `moda_attention_varlen`, for where vLLM's FlashAttention cannot run."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from moda_dispatch import moda_attention_varlen
from moda_vllm import internals


@dataclass
class Metadata:
    tokens: int
    cu_seqlens: Tensor
    kv_end: Tensor
    block_table: Tensor


class Builder(internals.AttentionMetadataBuilder):
    _cudagraph_support = internals.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM declares it abstract.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        bounds = step.query_start_loc, step.seq_lens, step.block_table_tensor
        return Metadata(step.num_actual_tokens, *bounds)


class Impl(internals.AttentionImpl):
    """The cache is [all pages, Hkv, page size, 2 * D], with each key before its value."""

    def __init__(
        self, heads: int, head_size: int, scale: float, kv_heads: int, _alibi: None,
        window: int | None, cache_dtype: str, softcap: float | None, *_: Any,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        if cache_dtype.startswith("fp8"):
            raise ValueError("a MoDA model's cache can be in fp8 only on FlashAttention 3")
        self.logits: dict[str, Any] = {"scale": scale, "softcap": softcap or None}
        self.sinks = sinks
        self.num_heads, self.num_kv_heads, self.head_size = heads, kv_heads, head_size
        self.scale, self.window, self.kv_cache_dtype = scale, window, cache_dtype

    def do_kv_cache_update(
        self, layer: Any, k: Tensor, v: Tensor, cache: Tensor, places: Tensor
    ) -> None:
        if cache.numel():
            # Padding has -1. It goes to the first page, which vLLM gives to no request.
            places, size = places.clamp(min=0), cache.shape[2]
            cache[places // size, :, places % size] = torch.cat([k, v], -1)[: len(places)]

    def forward(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor,
        step: Metadata | None, output: Tensor, **_scales: None,
    ) -> Tensor:  # fmt: skip
        if step is None:  # vLLM is measuring memory.
            return output.zero_()
        q, k, v = (x[: step.tokens] for x in (q, k, v))
        out, lse = moda_attention_varlen(
            q, *cache.transpose(1, 2).chunk(2, -1), cu_seqlens_q=step.cu_seqlens, return_lse=True,
            block_table=step.block_table, kv_end=step.kv_end, window=self.window, sinks=self.sinks,
            **self.logits,
        )  # fmt: skip
        output[: step.tokens] = layer.depth.on_any_backend(q, k, v, out, lse, **self.logits)
        return output


class Backend(internals.AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

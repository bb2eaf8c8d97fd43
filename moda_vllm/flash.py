"""vLLM's own FlashAttention over the sequence, then our kernel over the depth slots."""

from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from moda_backends.moda import depth
from moda_dispatch import checks


class Impl(FlashAttentionImpl):
    def forward(
        self, layer: Any, q: Tensor, slots: Tensor, _: Tensor, cache: Tensor, step: Any,
        output: Tensor, **_scales: None,
    ) -> Tensor:  # fmt: skip
        if step is None:  # vLLM is measuring memory.
            return output.zero_()
        tokens = step.num_actual_tokens
        q, out = q[:tokens], output[:tokens]
        k, v = map(canonicalize_singleton_dim_strides, cache.transpose(1, 2).chunk(2, -1))
        lengths = step.seq_lens
        if self.vllm_flash_attn_version == 2 and step.max_query_len == 1:
            # Rows that pad a decode batch have no keys, and FlashAttention-2 writes their lse of
            # +inf over real rows' (vllm-project/flash-attention#139). Their pages are all page 0.
            lengths = lengths.clamp(min=1)
        # The stock forward makes this call too, but does not return the lse.
        lse = fa_utils.flash_attn_varlen_func(
            q=q, k=k, v=v, out=out, cu_seqlens_q=step.query_start_loc, seqused_k=lengths,
            max_seqlen_q=step.max_query_len, max_seqlen_k=step.max_seq_len, causal=True,
            block_table=step.block_table, softmax_scale=self.scale, return_softmax_lse=True,
            window_size=list(self.sliding_window), scheduler_metadata=step.scheduler_metadata,
            num_splits=step.max_num_splits, fa_version=self.vllm_flash_attn_version,
        )[1]  # fmt: skip
        if layer.live_slots:
            options = {"scale": self.scale, "depth_bias": layer.depth_bias}
            options["depth_gate"] = layer.depth_gate
            call = checks.depth_call(q, *layer.depth(slots, tokens), partial=(out, lse), **options)
            # This is `depth_attention`, but in place, which spares a copy into vLLM's output.
            merged_lse = torch.empty(call.lse_shape, dtype=lse.dtype, device=lse.device)
            depth.launch_forward(depth.DepthCall.of(call), out[None], merged_lse, None, None, None)
        return output


class Backend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

"""vLLM's own FlashAttention over the sequence, then our kernel over the depth slots."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.moda import serving
from moda_vllm import internals

FP8 = torch.float8_e4m3fn


def _in_fp8(layer: Any, q: Tensor, sequences: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The queries for an fp8 cache, and all three scales, which may differ by KV head."""
    scales = {"q_descale": layer._q_scale, "k_descale": layer._k_scale, "v_descale": layer._v_scale}
    grouped = q.unflatten(1, (layer.num_kv_heads, -1)) / layer._q_scale.reshape(-1, 1, 1)
    most = torch.finfo(FP8).max
    scales = {name: x.expand(sequences, layer.num_kv_heads) for name, x in scales.items()}
    return grouped.clamp_(-most, most).to(FP8).flatten(1, 2), scales


class Impl(internals.FlashAttentionImpl):
    def __init__(self, *args: Any, sinks: Tensor | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.own_sinks = sinks  # We add them, since FlashAttention-2 cannot.
        self.supports_quant_query_input = False  # Depth needs the queries unrounded.

    def do_kv_cache_update(
        self, layer: Any, k: Tensor, v: Tensor, cache: Tensor, places: Tensor
    ) -> None:
        """In prefill, vLLM's own kernel takes three times as long as copying the bytes does."""
        if self.kv_cache_dtype.startswith("fp8"):
            super().do_kv_cache_update(layer, k, v, cache, places)
        elif cache.numel():
            keys, values = cache.transpose(1, 2).chunk(2, -1)
            serving.write_cache(keys, values, k, v, places)

    def _sequence(self, layer: Any, q: Tensor, cache: Tensor, step: Any, out: Tensor) -> Any:
        """The stock forward makes this call too, but does not return the lse."""
        k, v = map(internals.canonicalize_singleton_dim_strides, cache.transpose(1, 2).chunk(2, -1))
        lengths = step.seq_lens
        scales: dict[str, Tensor] = {}
        if self.kv_cache_dtype.startswith("fp8"):
            q, scales = _in_fp8(layer, q, len(step.query_start_loc) - 1)
            k, v = k.view(FP8), v.view(FP8)
        if self.vllm_flash_attn_version == 2 and step.max_query_len == 1:
            # Rows that pad a decode batch have no keys, and FlashAttention-2 writes their lse of
            # +inf over real rows' (vllm-project/flash-attention#139). Their pages are all page 0.
            lengths = lengths.clamp(min=1)
        return internals.fa_utils.flash_attn_varlen_func(
            q=q, k=k, v=v, out=out, cu_seqlens_q=step.query_start_loc, seqused_k=lengths,
            max_seqlen_q=step.max_query_len, max_seqlen_k=step.max_seq_len, causal=True,
            block_table=step.block_table, softmax_scale=self.scale, return_softmax_lse=True,
            window_size=list(self.sliding_window), softcap=self.logits_soft_cap,
            scheduler_metadata=step.scheduler_metadata, num_splits=step.max_num_splits,
            fa_version=self.vllm_flash_attn_version, **scales,
        )[1]  # fmt: skip

    def _rest(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> None:
        softcap = self.logits_soft_cap or None
        layer.depth.in_one_launch(q, k, v, out, lse, self.scale, softcap, self.own_sinks)

    def forward(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, step: Any, output: Tensor,
        **_scales: None,
    ) -> Tensor:  # fmt: skip
        if step is not None:
            q, k, v, out = (x[: step.num_actual_tokens] for x in (q, k, v, output))
            self._rest(layer, q, k, v, out, self._sequence(layer, q, cache, step, out))
            return output
        # vLLM is measuring memory, as it starts. Our kernels for every length of step compile now.
        for tokens in (len(q), *(2**n for n in range(len(q).bit_length()))) if q.is_cuda else ():
            lse = q.new_zeros((q.shape[1], tokens), dtype=torch.float32)
            self._rest(layer, q[:tokens], k[:tokens], v[:tokens], output[:tokens].zero_(), lse)
        if q.is_cuda:
            keys, values = k.new_empty(1, 16, k.shape[1], 2 * k.shape[2]).chunk(2, -1)
            serving.write_cache(keys, values, k, v, k.new_zeros(1, dtype=torch.long))
        return output.zero_()


class Backend(internals.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

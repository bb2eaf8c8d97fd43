"""OLMo-core's attention and block, reading and writing a depth stream."""

import dataclasses
from typing import Any

import torch
from olmo_core.distributed.parallel.context_parallel import (
    all_to_all_single_cp2hp,
    all_to_all_single_hp2cp,
)
from olmo_core.distributed.parallel.tensor_parallel import SequenceParallel
from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.nn.attention import Attention, AttentionConfig
from olmo_core.nn.transformer import ReorderedNormTransformerBlock, TransformerBlock
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from moda_dispatch.nn import ContextParallel, DepthStream

_ANGLES = ("pos_sin", "pos_cos", "freqs_cis")


class MoDAttention(Attention):
    writes = True  # a slot
    ring: ContextParallel | None = None
    ulysses: Any = None  # the ranks that trade their tokens for heads

    @property
    def cp_enabled(self) -> bool:
        return self.ring is not None or self.ulysses is not None

    def apply_cp(self, cp_mesh: Any, ring: Any = None, uly: Any = None) -> None:
        if self.scalable_softmax or self.sinks is not None:
            raise OLMoConfigurationError("context parallelism takes no sinks or scalable softmax")
        if ring is None:
            self.ulysses = cp_mesh.get_group()
        elif ring.load_balancer == "zig_zag":  # which is `ContextParallel`'s order of tokens
            self.ring = ContextParallel(cp_mesh.get_group())
        else:
            raise OLMoConfigurationError("with depth, context parallelism is zig_zag or ulysses")

    def rotation(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of RoPE, from a block's.

        Only the distance between two tokens matters, so a sharded document need not start at 0.
        """
        documents = None if self.cp_enabled else given.get("cu_doc_lens")
        return {x: given.get(x) for x in _ANGLES} | {"start_pos": None, "cu_doc_lens": documents}

    def laid_out(self, x: Tensor, given: dict[str, Any]) -> Tensor:
        """From this rank's [B, T, H, D] to what it attends with, which a slot must match."""
        x = x if self.ulysses is None else all_to_all_single_cp2hp(x.contiguous(), self.ulysses)
        return x if given.get("cu_doc_lens") is None else x.flatten(0, 1)

    def forward(self, x: Tensor, *, stream: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
        documents = given.get("cu_doc_lens")
        if self.ring is not None and documents is not None:
            raise OLMoConfigurationError("with depth and document masks, use ulysses, not zig_zag")
        q, k, v = (self.laid_out(t, given) for t in self._prepare_qkv(x, **self.rotation(given)))
        attend: Any = DepthStream.attend if self.ring is None else self.ring.attend
        out, stream = attend(
            stream, q, k, v, append=self.writes, cu_seqlens=documents, window=self.window_size,
            sinks=self.sinks, dropout_p=self.backend.dropout_p if self.training else 0.0,
        )  # fmt: skip
        out = out if documents is None else out.unflatten(0, (x.shape[0], -1))
        out = out if self.ulysses is None else all_to_all_single_hp2cp(out, self.ulysses)
        return self.w_out(out.flatten(2)), stream

    def init_kv_cache_manager(self, batch_size: int, max_seq_len: int) -> None:
        raise OLMoConfigurationError("to generate with depth, convert the model to transformers")


class FFNSlot(nn.Module):
    """A block's second slot: keys and values that are projected from its FFN's input."""

    def __init__(self, attention: Any, config: AttentionConfig, device: str) -> None:
        super().__init__()
        self.head_dim = attention.head_dim
        sizes = attention.d_model, attention.n_kv_heads * self.head_dim
        like = {"bias": False, "dtype": config.dtype.as_pt(), "device": device}
        self.w_k, self.w_v = (nn.Linear(*sizes, **like) for _ in range(2))
        norm = config.qk_norm
        self.k_norm = None if norm is None else norm.build(self.head_dim, init_device=device)

    def apply_tp(self, mesh: Any) -> None:
        plan: dict[str, Any] = {"w_k": ColwiseParallel(), "w_v": ColwiseParallel()}
        if self.k_norm is not None:  # Each rank has its own heads, on axis 2.
            plan["k_norm"] = SequenceParallel(sequence_dim=2, use_local_output=True)
        parallelize_module(self, mesh, plan)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (w(x).unflatten(-1, (-1, self.head_dim)) for w in (self.w_k, self.w_v))
        return k if self.k_norm is None else self.k_norm(k), v


class MoDABlock(TransformerBlock):
    """The stream comes by keyword, since tensor parallelism shards all other arguments."""

    ffn_slot: FFNSlot | None

    @property
    def slots(self) -> int:
        return int(self.attention.writes) + (self.ffn_slot is not None)

    def with_ffn_slot(self, stream: Tensor, x: Tensor, given: dict[str, Any]) -> Tensor:
        if self.ffn_slot is None:
            return stream
        attention, (k, v) = self.attention, self.ffn_slot(x)
        if attention.rope is not None:  # There are no queries to rotate.
            _, k = attention._apply_rope(k[:, :, :0], k, **attention.rotation(given))
        return DepthStream.append(stream, *(attention.laid_out(t, given) for t in (k, v)))

    def forward(self, x: Tensor, *, stream: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
        out, stream = self.attention(self.attention_norm(x), stream=stream, **given)
        normed = self.feed_forward_norm(x := self.attention_residual_stream(x, out))
        stream = self.with_ffn_slot(stream, normed, given)
        return self.feed_forward_residual_stream(x, self.feed_forward(normed)), stream

    def apply_tp(self, tp_mesh: Any, **options: Any) -> None:
        super().apply_tp(tp_mesh, **options)
        if self.ffn_slot is not None:
            self.ffn_slot.apply_tp(tp_mesh)

    def apply_fsdp(self, *args: Any, mp_policy: Any, **options: Any) -> None:
        # Under autocast the stream's dtype is not the weights', and a cast would lose its slots.
        mp_policy = dataclasses.replace(mp_policy, cast_forward_inputs=False)
        super().apply_fsdp(*args, mp_policy=mp_policy, **options)

    def num_flops_per_token(self, seq_len: int) -> int:
        weights = () if self.ffn_slot is None else self.ffn_slot.parameters()
        return int(super().num_flops_per_token(seq_len)) + 6 * sum(map(torch.numel, weights))


class ReorderedNormMoDABlock(MoDABlock, ReorderedNormTransformerBlock):
    """OLMo2's and the paper's, which normalise what a branch returns."""

    def forward(self, x: Tensor, *, stream: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
        out, stream = self.attention(x, stream=stream, **given)
        x = self.attention_residual_stream(x, self.attention_norm(out))
        stream, out = self.with_ffn_slot(stream, x, given), self.feed_forward(x)
        return self.feed_forward_residual_stream(x, self.feed_forward_norm(out)), stream

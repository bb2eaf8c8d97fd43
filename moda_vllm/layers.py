"""A block with depth, made of vLLM's layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from vllm import distributed
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from moda_backends.moda import eight_bit
from moda_vllm.attention import DepthAttention
from moda_vllm.families import Design, window_of, writers


def head_size(config: Any) -> int:
    even_share = config.hidden_size // config.num_attention_heads
    return int(getattr(config, "head_dim", None) or even_share)


class Rope(RotaryEmbedding):
    """Takes its angles from transformers, so that every scaling is the one that was trained."""

    def __init__(self, config: Any, length: int) -> None:
        self._config, size = config, head_size(config)
        base = config.rope_parameters["rope_theta"]
        super().__init__(size, size, length, base, True, torch.get_default_dtype())

    def _compute_cos_sin_cache(self) -> Tensor:
        positions = torch.arange(self.max_position_embeddings, dtype=torch.float32)[None]
        parts = LlamaRotaryEmbedding(self._config)(positions, positions)
        return torch.cat([part[0].chunk(2, -1)[0] for part in parts], -1)


class AllHeadsNorm(nn.Module):
    """An RMS norm over every rank's heads together. Ranks may hold copies of a KV head."""

    def __init__(self, heads: int, size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.ranks = eps, distributed.get_tensor_model_parallel_world_size()
        self.weight = nn.Parameter(torch.empty(heads, size), False)
        vars(self.weight)["weight_loader"] = self._load

    def _load(self, weight: Tensor, saved: Tensor) -> None:
        shards = saved.view(-1, *weight.shape)
        own = distributed.get_tensor_model_parallel_rank() * len(shards) // self.ranks
        weight.data.copy_(shards[own])

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        total: Tensor = distributed.tensor_model_parallel_all_reduce(wide.square().mean((1, 2)))
        scale = (total / self.ranks + self.eps).rsqrt()[:, None, None]
        return torch.mul(self.weight, wide * scale).to(x.dtype)


def _qk_norm(config: Any, design: Design, heads: int) -> Any:
    if design.qk_norm == "all heads":
        return AllHeadsNorm(heads, head_size(config), config.rms_norm_eps)
    return RMSNorm(head_size(config), config.rms_norm_eps) if design.qk_norm else nn.Identity()


class SlotWriter(nn.Module):
    def __init__(self, index: int, config: Any) -> None:
        super().__init__()
        self.in_eight_bits = config.slot_bits is not None
        # With a plain number for an index, Inductor would rewrite all of the buffer.
        self.index = nn.Buffer(torch.tensor([index]), persistent=False)

    def forward(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        pair = torch.stack(eight_bit.rounded(k, v) if self.in_eight_bits else (k, v), 1)
        slots.index_copy_(1, self.index, pair[:, None])


class SelfAttention(nn.Module):
    def __init__(self, config: Any, design: Design, index: int, prefix: str) -> None:
        super().__init__()
        dim, size, heads = config.hidden_size, head_size(config), config.num_attention_heads
        options = {"bias": config.attention_bias, "return_bias": False}
        sizes = dim, size, heads, config.num_key_value_heads
        self.qkv_proj = QKVParallelLinear(*sizes, **options)
        self.o_proj = RowParallelLinear(heads * size, dim, **options)
        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.q_norm = _qk_norm(config, design, heads)
        self.k_norm = _qk_norm(config, design, kv_heads)
        self.size, self.heads = size, [heads, kv_heads, kv_heads]
        listed = writers(config)
        self.slot = sum(layer < index for layer in listed) * (1 + design.ffn_slot)
        self.rotate_depth = design.rotate_depth
        self.write = SlotWriter(self.slot, config) if index in listed else None
        self.attn = DepthAttention(
            heads, kv_heads, size, window_of(config, index), self.slot, design.per_head,
            f"{prefix}.attn",
        )  # fmt: skip

    def forward(self, x: Tensor, slots: Tensor, rope: Rope, positions: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(1, (-1, self.size)).split(self.heads, 1)
        q, k = self.q_norm(q), self.k_norm(k)
        if self.write is not None and not self.rotate_depth:  # The rotation may be in place.
            self.write(slots, k, v)
        q, k = rope(positions, q, k)
        if self.write is not None and self.rotate_depth:
            self.write(slots, k, v)
        out: Tensor = self.o_proj(self.attn(q, k, v, slots))
        return out


class GatedFFN(nn.Module):
    def __init__(self, config: Any, design: Design) -> None:
        super().__init__()
        dim, hidden = config.hidden_size, config.intermediate_size
        options = {"bias": design.ffn_bias, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(dim, [hidden] * 2, **options)
        self.activation = get_act_and_mul_fn(config.hidden_act)
        self.down_proj = RowParallelLinear(hidden, dim, **options)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.activation(self.gate_up_proj(x)))
        return out


class Block(nn.Module):
    def __init__(self, config: Any, design: Design, index: int, prefix: str) -> None:
        super().__init__()
        self.norm = design.norm
        self.attention = SelfAttention(config, design, index, f"{prefix}.attention")
        self.ffn = GatedFFN(config, design)
        self.attention_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.slot_proj = None
        if design.ffn_slot and self.attention.write is not None:
            # With no query heads it is keys, then values, sharded just as the attention's are.
            sizes = config.hidden_size, head_size(config), 0, config.num_key_value_heads
            self.slot_proj = QKVParallelLinear(
                *sizes, bias=config.attention_bias, return_bias=False
            )
            self.slot_k_norm = _qk_norm(config, design, self.slot_proj.num_kv_heads)
            self.write = SlotWriter(self.attention.slot + 1, config)

    def _input(self, x: Tensor, norm: Any) -> Tensor:
        return norm(x) if self.norm == "before branch" else x

    def _sum(self, x: Tensor, branch: Tensor, norm: Any) -> Tensor:
        x = x + (norm(branch) if self.norm == "after branch" else branch)
        return norm(x) if self.norm == "after sum" else x

    def forward(self, x: Tensor, slots: Tensor, rope: Rope, positions: Tensor) -> Tensor:
        attention = self.attention
        out = attention(self._input(x, self.attention_norm), slots, rope, positions)
        x = self._sum(x, out, self.attention_norm)
        ffn_input = self._input(x, self.ffn_norm)
        if self.slot_proj is not None:
            k, v = self.slot_proj(ffn_input).unflatten(1, (2, -1, attention.size)).unbind(1)
            k = self.slot_k_norm(k)
            k = rope(positions, k)[0] if attention.rotate_depth else k
            self.write(slots, k, v)
        return self._sum(x, self.ffn(ffn_input), self.ffn_norm)

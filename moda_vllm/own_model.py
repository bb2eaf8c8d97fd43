"""`MoDAModel` in the form that vLLM's transformers back end takes: a Llama with other layers."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from moda_vllm.depth import write_slot


def _head_norm(config: Any) -> nn.Module:
    return (
        llama.LlamaRMSNorm(config.head_dim, config.rms_norm_eps)
        if config.qk_norm
        else nn.Identity()
    )


class Attention(llama.LlamaAttention):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.q_norm, self.k_norm = _head_norm(config), _head_norm(config)
        self.rotate_depth = config.rotate_depth

    def forward(self, x: Tensor, rotation: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns the unrotated keys, and the values."""
        heads = (*x.shape[:-1], -1, self.head_dim)
        q = self.q_norm(self.q_proj(x).view(heads))
        k = self.k_norm(self.k_proj(x).view(heads))
        v = self.v_proj(x).view(heads)
        queries, keys = llama.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *rotation)
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        out, _ = attend(self, queries, keys, v.transpose(1, 2), None, scaling=self.scaling)
        return self.o_proj(out.reshape(*x.shape[:-1], -1)), k, v


class Block(nn.Module):
    """Its parts are named as a `MoDABlock`'s."""

    first_kv_head = 0  # of this rank's

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.attention, self.ffn = Attention(config, index), llama.LlamaMLP(config)
        self.attention_norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_norm, self.slot_proj = config.post_norm, None
        writes = config.slot_layers is None or index in config.slot_layers
        if config.ffn_slot and writes and index < config.num_hidden_layers - 1:
            width = 2 * config.num_key_value_heads * config.head_dim
            self.slot_proj = nn.Linear(config.hidden_size, width, config.attention_bias)
            self.slot_k_norm = _head_norm(config)

    def forward(self, x: Tensor, position_embeddings: Any, **_: Any) -> Any:
        attention, cache = self.attention, self.attention.attn
        out, k, v = attention(x if self.post_norm else self.attention_norm(x), position_embeddings)
        x = self.attention_norm(x + out) if self.post_norm else x + out
        ffn_input = x if self.post_norm else self.ffn_norm(x)
        out = self.ffn(ffn_input)
        if not attention.rotate_depth:
            write_slot(out, k[0], v[0], cache.layer_name, 0)
        if self.slot_proj is not None:  # Every rank computes all its heads.
            both = self.slot_proj(ffn_input).unflatten(-1, (2, -1, attention.head_dim))
            k, v = both.narrow(3, self.first_kv_head, cache.num_kv_heads).unbind(2)
            k = self.slot_k_norm(k.contiguous())
            if attention.rotate_depth:
                k, _k = llama.apply_rotary_pos_emb(k, k, *position_embeddings, unsqueeze_dim=2)
            write_slot(out, k[0], v[0], cache.layer_name, 1)
        return self.ffn_norm(x + out) if self.post_norm else x + out


class Model(llama.LlamaModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(Block(config, x) for x in range(config.num_hidden_layers))

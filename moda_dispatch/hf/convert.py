"""Turns a pretrained Llama into a MoDA model that behaves the same."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from moda_dispatch import arguments
from moda_dispatch.hf import comparison, layers
from moda_dispatch.hf.model import MoDAConfig, MoDAForCausalLM

_OUR_NAMES = {
    ".self_attn.": ".attention.",
    ".mlp.": ".ffn.",
    ".input_layernorm.": ".attention_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
}
_NEW_WEIGHTS = (".depth_bias", ".depth_gate", ".slot_proj.weight", ".slot_proj.bias")
_AS_LLAMA = {"qk_norm": False, "post_norm": False, "rotate_depth": True}
_ADVICE = "It must be a plain Llama that matches its config, with no hooks or replaced modules."


def _our_name(name: str) -> str:
    for theirs, ours in _OUR_NAMES.items():
        name = name.replace(theirs, ours)
    return name


@torch.no_grad()
def from_llama(
    model: Any,
    *,
    ffn_slot: bool = False,
    depth_share: float = 1e-5,
    input_ids: Tensor | None = None,
    slot_layers: Sequence[int] | None = None,
) -> MoDAForCausalLM:
    """A MoDA copy of a `LlamaForCausalLM`, whose learnable `depth_gate` all but turns depth off.

    Args:
        ffn_slot: also give each layer that writes a freshly initialised FFN slot.
        depth_share: as for `add_depth`, and so is `input_ids`.
        slot_layers: the indices of the layers that write slots; all by default. Every layer reads.
    """
    if not isinstance(model, LlamaForCausalLM):
        raise TypeError(f"model must be a LlamaForCausalLM, got {type(model).__name__}")
    if layers.has_depth(model):
        raise ValueError("this model has depth already")
    ffn_slot = arguments.flag("ffn_slot", ffn_slot)
    comparison.check_request(model, input_ids)
    settings = model.config.to_dict() | _AS_LLAMA
    settings |= {"ffn_slot": ffn_slot, "depth_bias": 0.0}
    settings["depth_gate"] = comparison.first_gate(depth_share)
    settings["slot_layers"] = arguments.slot_layers(slot_layers, model.config.num_hidden_layers)
    settings["tie_word_embeddings"] = model.lm_head.weight is model.model.embed_tokens.weight
    for name in ("model_type", "architectures", "auto_map", "_name_or_path"):
        settings.pop(name, None)
    with torch.device(model.device):
        moda: MoDAForCausalLM = AutoModelForCausalLM.from_config(
            MoDAConfig(**settings), dtype=model.dtype
        )
    weights = {_our_name(name): weight for name, weight in model.state_dict().items()}
    missing, unexpected = moda.load_state_dict(weights, strict=False)
    if odd := [*unexpected, *(name for name in missing if not name.endswith(_NEW_WEIGHTS))]:
        raise ValueError(f"model must be a plain Llama, with no adapters or quantisation: {odd[0]}")
    blocks: Any = moda.eval().model.layers
    biases = [block.attention.depth_bias.fill_(-math.inf) for block in blocks]
    tokens = comparison.samples(moda) if input_ids is None else input_ids.to(moda.device)
    comparison.require_same(moda, tokens, comparison.predictions(model, tokens), _ADVICE)
    for bias in biases:
        bias.zero_()
    # Dynamic RoPE remembers the longest input so far, and the user has given the copy none.
    with torch.device("cpu"):
        moda.model.rotary_emb = LlamaRotaryEmbedding(moda.config).to(moda.device)
    moda.generation_config = copy.deepcopy(model.generation_config)
    moda.train(model.training)
    moda.name_or_path = comparison.UNSAVED
    return moda

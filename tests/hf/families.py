"""Tiny models of many families, and their depth by plain concatenation."""

import copy
import functools
import math
import re

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from moda_dispatch.hf import add_depth
from tests.harness import DEVICE

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": None}
SLIDING = {"sliding_window": 4, "head_dim": 8}
SLIDING["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 6, "num_key_value_heads": 4, "first_k_dense_replace": 3}
CHUNKED = {"attention_chunk_size": 4, "head_dim": 8, "moe_layers": [], "intermediate_size_mlp": 8}
CHUNKED |= {"no_rope_layers": [1, 0, 1]}
MIXED_HEADS = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "global_head_dim": 16}
MIXED_HEADS |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4}
MIXED_HEADS["layer_types"] = ["sliding_attention", *["sliding_attention", "full_attention"] * 2]
MIXED_HEADS["dtype"] = "float64"  # Its many norms magnify the rounding of float32.
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
OPTIONS = {
    "llama": {},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "olmo2": {},
    "mistral": {"sliding_window": 4},
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": SLIDING | {"query_pre_attn_scalar": 16},
    "gpt_oss": SLIDING | EXPERTS | {"num_local_experts": 4},
    "phi3": {"sliding_window": 5},
    "gpt2": NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v3": LATENT,
    "lfm2": {"layer_types": ["full_attention", "conv", "full_attention"]},
    "stablelm": {},
    "smollm3": {"no_rope_layers": [1, 0, 1]},
    "llama4_text": CHUNKED,
    "gemma4_text": SLIDING | MIXED_HEADS,
    "vit": {"image_size": 12, "patch_size": 4, "num_labels": 5},
    "bert": {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0, "num_labels": 5},
}
AUTO = {
    "vit": transformers.AutoModelForImageClassification,
    "bert": transformers.AutoModelForSequenceClassification,
}
DECODERS = [family for family in OPTIONS if family not in AUTO]
IDS = torch.randint(2, 50, (2, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
IMAGES = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def is_before(version):
    return Version(transformers.__version__) < Version(version)


def needs_transformers(version, reason):
    return pytest.mark.skipif(is_before(version), reason=f"before {version}, {reason}")


def rows(*digits):
    return torch.tensor([[int(x) for x in row] for row in digits], device=DEVICE)


def auto_class(family):
    return AUTO.get(family, transformers.AutoModelForCausalLM)


def stock(family, **options):
    torch.manual_seed(0)
    settings = SIZES | OPTIONS.get(family, {}) | options
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    return auto_class(family).from_config(config).to(DEVICE).eval()


def main_input(family):
    return IMAGES if family == "vit" else IDS


def biases(model):
    return {name: x for name, x in model.named_parameters() if name.endswith("depth_bias")}


def gates(model):
    return {name: x for name, x in model.named_parameters() if name.endswith("depth_gate")}


def turned_up(model):
    """So that depth matters."""
    for bias in biases(model).values():
        bias.detach().normal_()
    for gate in gates(model).values():
        gate.detach().uniform_(0.2, 1)
    return model


@functools.cache
def _converted(family):
    return turned_up(add_depth(stock(family), input_ids=main_input(family)))


def converted(family):
    return copy.deepcopy(_converted(family))


def _concatenated(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **_):
    """Takes transformers' own dense mask, and no cache."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    slots = [x for x in module.slots if x[0].shape == k.shape]
    logits = torch.cat([q @ k.mT, *((q * key).sum(-1, keepdim=True) for key, _ in slots)], -1)
    logits = logits * (q.shape[-1] ** -0.5 if scaling is None else scaling)
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    of_keys, of_slots = logits.split([k.shape[2], len(slots)], -1)
    sink = torch.full_like(q[..., :1], -1e30) if s_aux is None else s_aux[:, None, None]
    logits = (
        of_keys if mask is None else of_keys.masked_fill(mask < 0, -math.inf),
        of_slots + module.depth_bias[:, None, None],
        sink.expand_as(q[..., :1]),
    )
    weights = torch.cat(logits, -1).softmax(-1)[..., :-1]
    on_keys, on_slots = weights.split([k.shape[2], len(slots)], -1)
    out = on_keys @ v + sum(on_slots[..., n, None] * value for n, (_, value) in enumerate(slots))
    sequence = torch.cat(logits[::2], -1).softmax(-1)[..., :-1] @ v
    out = sequence + module.depth_gate[:, None, None] * (out - sequence)
    module.slots.append((k, v))
    module.share = on_slots.sum(-1).mT * module.depth_gate
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register("concatenated", _concatenated)
AttentionMaskInterface.register("concatenated", eager_mask)


def concatenated(family):
    """The reference for `converted(family)`."""
    model = stock(family, attn_implementation="concatenated", use_cache=False)
    return with_depth_of(_converted(family), model)


def _start(slots, body, _, given):
    """As `generate` does, rotary positions count from the first real token."""
    slots.clear()
    if "logits_to_keep" in given:  # Given a number, Gemma4 drops tokens between layers.
        given["logits_to_keep"] = slice(None)
    mask = given.get("attention_mask")
    if torch.is_tensor(mask) and given.get("position_ids") is None:
        if getattr(body.config, "rope_parameters", None):
            token = torch.arange(mask.shape[1], device=mask.device)
            given["position_ids"] = (token - mask.bool().int().argmax(1, keepdim=True)).clamp(min=0)


def with_depth_of(ours, model):
    slots = []
    for path, parameter in (biases(ours) | gates(ours)).items():
        path, _, name = path.rpartition(".")
        setattr(attention := model.get_submodule(path), name, copy.deepcopy(parameter))
        attention.slots = slots
    body = model.get_submodule(re.sub(r"\.(encoder\.)?\w+\.\d+\..*", "", path))
    body.register_forward_pre_hook(functools.partial(_start, slots), with_kwargs=True)
    return model


def trained(model, *args, **kwargs):
    """The logits and every gradient, for a fixed loss."""
    model.zero_grad()
    logits = model(*args, **kwargs).logits
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits)
    (logits * weights).sum().backward()
    named = ((name.split("."), x.grad) for name, x in model.named_parameters())
    grads = {".".join(x for x in parts if x[0] != "_"): grad for parts, grad in named}
    # As one vector, since some, like that of a bias on all of a softmax's keys, are only rounding.
    whole = torch.cat([grads[name].flatten() for name in sorted(grads) if grads[name] is not None])
    per_head = {
        name: x for name, x in grads.items() if name.endswith(("depth_bias", "_gate", "sinks"))
    }
    return {"logits": logits.detach(), "gradients": whole} | per_head

"""Turns a pretrained Llama into a MoDA model that behaves the same."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from moda_dispatch import arguments
from moda_dispatch.hf.model import MoDAConfig, MoDAForCausalLM
from moda_dispatch.nn import record_depth_share

_OUR_NAMES = {
    ".self_attn.": ".attention.",
    ".mlp.": ".ffn.",
    ".input_layernorm.": ".attention_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
}
_NEW_WEIGHTS = (".depth_bias", ".slot_proj.weight", ".slot_proj.bias")
_FIRST_GUESS = -40.0
_SAMPLES, _SAMPLE_TOKENS = 16, 24
_MOST_ROUNDS = 30


def _our_name(name: str) -> str:
    for theirs, ours in _OUR_NAMES.items():
        name = name.replace(theirs, ours)
    return name


def _own_samples(model: MoDAForCausalLM) -> Tensor:
    """Text like the model's training data, with no tokenizer or data set to hand."""
    generator = torch.Generator(model.device).manual_seed(0)
    shape = (_SAMPLES, 1)
    new = torch.randint(model.config.vocab_size, shape, generator=generator, device=model.device)
    if isinstance(model.config.bos_token_id, int):
        new[::2] = model.config.bos_token_id
    tokens, cache = [new], None
    for _ in range(_SAMPLE_TOKENS - 1):
        logits, cache = model(tokens[-1], cache=cache, use_cache=True, return_dict=False)[:2]
        tokens.append(logits[:, -1].float().softmax(-1).multinomial(1, generator=generator))
    return torch.cat(tokens, 1)


def _calibrate(model: MoDAForCausalLM, depth_share: float, input_ids: Tensor | None) -> None:
    """One layer's queries never trained against another's keys, so no fixed bias suits them all."""
    layers: Any = model.model.layers
    biases = [layer.attention.depth_bias for layer in layers]
    for bias in biases[1:]:
        bias.fill_(-math.inf)
    input_ids = _own_samples(model) if input_ids is None else input_ids.to(model.device)
    for bias in biases[1:]:
        bias.fill_(_FIRST_GUESS)
    for _ in range(_MOST_ROUNDS):
        with record_depth_share(model) as shares:
            model.model(input_ids, use_cache=False)
        # The largest and not the mean, because a few tokens lean on depth far more than the rest.
        largest = torch.stack(shares).amax((1, 2))
        steps = math.log(depth_share / (1 - depth_share)) - largest.logit()
        steps.clamp_(_FIRST_GUESS, -_FIRST_GUESS)
        steps[0] = 0  # The first layer has no depth.
        for bias, step in zip(biases, steps, strict=True):
            bias += step
        if steps.abs().max() < 0.5:
            return
    raise RuntimeError("the depth biases did not settle: does the model give finite results?")


@torch.no_grad()
def from_llama(
    model: Any,
    *,
    ffn_slot: bool = False,
    depth_share: float = 1e-5,
    input_ids: Tensor | None = None,
) -> MoDAForCausalLM:
    """A MoDA copy of a `LlamaForCausalLM`, whose learnable `depth_bias` all but turns depth off.

    Args:
        ffn_slot: also give each layer a freshly initialised FFN slot.
        depth_share: the most attention that any head puts on depth for any token. Larger values
            start to learn sooner, and further from the original.
        input_ids: [B, T] unpadded tokens to measure that share on; by default, the model's own.
    """
    if not isinstance(model, LlamaForCausalLM):
        raise TypeError(f"model must be a LlamaForCausalLM, got {type(model).__name__}")
    if not 0 < depth_share <= 0.5:
        raise ValueError(f"depth_share must be above 0 and at most 0.5, got {depth_share}")
    if input_ids is not None:
        arguments.tensor("input_ids", input_ids, ("B", "T"))
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("model must have all its weights in memory, but some are offloaded")
    settings = model.config.to_dict() | {"ffn_slot": ffn_slot, "depth_bias": 0.0}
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
    _calibrate(moda.eval(), depth_share, input_ids)
    moda.generation_config = copy.deepcopy(model.generation_config)
    moda.train(model.training)
    return moda

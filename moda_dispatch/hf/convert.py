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
_AS_LLAMA = {"qk_norm": False, "post_norm": False, "rotate_depth": True, "depth_bias": _FIRST_GUESS}
_SAMPLES, _SAMPLE_TOKENS = 16, 24
_MOST_ROUNDS = 30
_COMPARED_TOKENS = 128
# In nats a token. The first is 0.1% of perplexity; the second allows for rounding in 16 bits.
_MOST_DIVERGENCE, _MOST_16_BIT_DIVERGENCE = 1e-3, 5e-2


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


def _depth_biases(model: MoDAForCausalLM) -> list[Tensor]:
    layers: Any = model.model.layers
    return [layer.attention.depth_bias for layer in layers]


def _require_same_predictions(original: Any, moda: MoDAForCausalLM, input_ids: Tensor) -> None:
    """Catches what weights and configuration do not show, such as hooks and replaced modules."""
    input_ids = input_ids[:2, :_COMPARED_TOKENS]
    outputs = (each(input_ids, use_cache=False, return_dict=True) for each in (original, moda))
    logits = [output.logits.to(moda.device) for output in outputs]
    theirs, ours = (each.float().log_softmax(-1) for each in logits)
    divergence = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    if not divergence < (_MOST_16_BIT_DIVERGENCE if logits[1].itemsize == 2 else _MOST_DIVERGENCE):
        raise ValueError(
            f"with depth off, the copy's predictions are {divergence:.2g} nats from the model's. "
            "It must be a plain Llama that matches its config, with no hooks or replaced modules."
        )


def _calibrate(model: MoDAForCausalLM, depth_share: float, input_ids: Tensor) -> None:
    """One layer's queries never trained against another's keys, so no fixed bias suits them all."""
    biases = _depth_biases(model)
    for bias in biases:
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
        rounding = torch.stack(biases).abs() * torch.finfo(model.dtype).eps
        if (steps.abs() < 0.5 + rounding).all():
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
        input_ids: [B, T] unpadded tokens to measure that share on, best at the length you will
            use. By default, short samples that the model writes.
    """
    if not isinstance(model, LlamaForCausalLM):
        raise TypeError(f"model must be a LlamaForCausalLM, got {type(model).__name__}")
    if not 0 < depth_share <= 0.5:
        raise ValueError(f"depth_share must be above 0 and at most 0.5, got {depth_share}")
    if input_ids is not None:
        arguments.tensor("input_ids", input_ids, ("B", "T"))
        if not input_ids.numel():
            raise ValueError(f"input_ids must hold a token, got shape {list(input_ids.shape)}")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("model must have all its weights in memory, but some are offloaded")
    settings = model.config.to_dict() | _AS_LLAMA | {"ffn_slot": ffn_slot}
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
    for bias in _depth_biases(moda.eval()):
        bias.fill_(-math.inf)
    input_ids = _own_samples(moda) if input_ids is None else input_ids.to(moda.device)
    _require_same_predictions(model, moda, input_ids)
    _calibrate(moda, depth_share, input_ids)
    moda.generation_config = copy.deepcopy(model.generation_config)
    moda.train(model.training)
    return moda

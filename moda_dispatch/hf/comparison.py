"""Checks a request to convert a model, and that the result predicts as the original does."""

from typing import Any

import torch
from torch import Tensor, nn

from moda_dispatch import arguments

SAMPLES, SAMPLE_TOKENS = 2, 32
_COMPARED_TOKENS = 128
# In nats a token. The first is 0.1% of perplexity; the second allows for rounding in 16 bits.
_MOST_DIVERGENCE, _MOST_16_BIT_DIVERGENCE = 1e-3, 5e-2
# As a model's `name_or_path`, which its adapters record. No folder or hub has such a name, so
# loading one stops with an error that shows it.
UNSAVED = "MoDA: save the converted model, and give its folder as this adapter's base"


def check_request(model: nn.Module, inputs: Any, are_tokens: bool = True) -> None:
    if inputs is not None:
        arguments.optional("input_ids", inputs, Tensor)
        if are_tokens:
            arguments.indices("input_ids", inputs, "B", "T")
        if not inputs.numel():
            raise ValueError(f"input_ids must hold a token, got shape {list(inputs.shape)}")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("model must have all its weights in memory, but some are offloaded")


def first_gate(depth_share: Any) -> float | None:
    depth_share = depth_share.item() if isinstance(depth_share, Tensor) else depth_share
    if not 0 < (depth_share := arguments.finite("depth_share", depth_share)) <= 1:
        raise ValueError(f"depth_share must be above 0 and at most 1, got {depth_share}")
    return None if depth_share == 1 else depth_share


def samples(model: Any) -> Tensor:
    """Random tokens, or for a vision model noise."""
    config, generator = model.config, torch.Generator(model.device).manual_seed(0)
    like: dict[str, Any] = {"generator": generator, "device": model.device}
    if (name := model.main_input_name) == "input_ids":
        length = min(SAMPLE_TOKENS, getattr(config, "max_position_embeddings", SAMPLE_TOKENS))
        return torch.randint(min(config.vocab_size, 1000), (SAMPLES, length), **like)
    if name != "pixel_values" or not hasattr(config, "image_size"):
        raise ValueError(f"give add_depth a batch of this model's {name}, as its input_ids")
    size = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
    shape = (SAMPLES, getattr(config, "num_channels", 3), *size)
    return torch.randn(shape, dtype=model.dtype, **like)


def predictions(model: Any, inputs: Tensor) -> Tensor:
    """A language model's logits, and any other's last hidden states."""
    inputs = inputs[:2] if inputs.is_floating_point() else inputs[:2, :_COMPARED_TOKENS]
    if model.can_generate():
        result: Tensor = model(input_ids=inputs, use_cache=False, return_dict=True).logits
        return result
    # One sample, since a classifier with no pad token takes no more.
    output = model(inputs[:1], output_hidden_states=True, return_dict=True)
    states: Tensor = (output.get("hidden_states") or output[:1])[-1]
    return states


def require_same(model: Any, inputs: Tensor, expected: Tensor, advice: str) -> None:
    """Catches what weights and configuration do not show, such as hooks and replaced modules."""
    got = predictions(model, inputs)
    theirs, ours = expected.to(got.device).float(), got.float()
    if model.can_generate():
        theirs, ours = theirs.log_softmax(-1), ours.log_softmax(-1)
        divergence, unit = (theirs.exp() * (theirs - ours)).sum(-1).mean(), "nats"
    else:  # which, for logits of unit size, is about the same measure
        divergence, unit = (
            (theirs - ours).square().sum() / theirs.square().sum(),
            "of their variance",
        )
    if not divergence < (_MOST_16_BIT_DIVERGENCE if got.itemsize == 2 else _MOST_DIVERGENCE):
        raise ValueError(
            f"with depth off, the converted model's predictions are {divergence:.2g} {unit} from "
            f"the original's. {advice}"
        )

"""Sets a converted model's depth biases, and checks that it predicts as the original does."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moda_dispatch import arguments
from moda_dispatch.hf.inputs import CACHE
from moda_dispatch.nn import record_depth_share

FIRST_GUESS = -40.0
SAMPLES, SAMPLE_TOKENS = 16, 24
_MOST_ROUNDS = 30
_COMPARED_TOKENS = 128
# In nats a token. The first is 0.1% of perplexity; the second allows for rounding in 16 bits.
_MOST_DIVERGENCE, _MOST_16_BIT_DIVERGENCE = 1e-3, 5e-2


def check_request(
    model: nn.Module, depth_share: Any, inputs: Any, are_tokens: bool = True
) -> float:
    """Returns the share as a Python float."""
    depth_share = depth_share.item() if isinstance(depth_share, Tensor) else depth_share
    if not 0 < (depth_share := arguments.finite("depth_share", depth_share)) <= 0.5:
        raise ValueError(f"depth_share must be above 0 and at most 0.5, got {depth_share}")
    if inputs is not None:
        arguments.optional("input_ids", inputs, Tensor)
        if are_tokens:
            arguments.indices("input_ids", inputs, "B", "T")
        if not inputs.numel():
            raise ValueError(f"input_ids must hold a token, got shape {list(inputs.shape)}")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("model must have all its weights in memory, but some are offloaded")
    return float(depth_share)


def own_samples(model: Any) -> Tensor:
    """Text like the model's training data, with no tokenizer or data set to hand.

    A model that cannot write gets random tokens.
    """
    config, generator = model.config, torch.Generator(model.device).manual_seed(0)
    length = min(SAMPLE_TOKENS, getattr(config, "max_position_embeddings", SAMPLE_TOKENS))
    writes = model.can_generate()
    shape = (SAMPLES, 1 if writes else length)
    new = torch.randint(config.vocab_size, shape, generator=generator, device=model.device)
    if (
        isinstance(first := getattr(config, "bos_token_id", None), int)
        and first < config.vocab_size
    ):
        new[::2, 0] = first
    tokens, cache = [new], None
    for _ in range(length - 1 if writes else 0):
        unseen = tokens[-1] if cache is not None else torch.cat(tokens, 1)
        output = model(unseen, use_cache=True, return_dict=True, **{CACHE: cache})
        chances, cache = output.logits[:, -1].float().softmax(-1), output.get(CACHE)
        if not chances.isfinite().all():
            raise ValueError("the model's logits are not finite")
        tokens.append(chances.multinomial(1, generator=generator))
    return torch.cat(tokens, 1)


def predictions(model: Any, inputs: Tensor) -> Tensor:
    """A language model's logits, and any other's last hidden states."""
    inputs = inputs[:2] if inputs.is_floating_point() else inputs[:2, :_COMPARED_TOKENS]
    if model.can_generate():
        result: Tensor = model(inputs, use_cache=False, return_dict=True).logits
        return result
    output = model(inputs, output_hidden_states=True, return_dict=True)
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


def calibrate(
    model: nn.Module, biases: Sequence[Tensor], writes: Sequence[bool], depth_share: float,
    run: Callable[[], object],
) -> None:  # fmt: skip
    """One layer's queries never trained against another's keys, so no fixed bias suits them all.

    `writes` says which of the biases' layers write a slot.
    """
    first_reader = [*writes, True].index(True) + 1
    for bias in biases:
        bias.fill_(FIRST_GUESS)
    for _ in range(_MOST_ROUNDS):
        with record_depth_share(model) as shares:
            run()
        if len(shares) != len(biases):
            raise ValueError(
                f"each of the model's {len(biases)} attention layers must attend once, "
                f"but they did {len(shares)} times in all"
            )
        # The largest and not the mean, because a few tokens lean on depth far more than the rest.
        largest = torch.stack(shares).amax((1, 2))
        steps = math.log(depth_share / (1 - depth_share)) - largest.logit()
        steps.clamp_(FIRST_GUESS, -FIRST_GUESS)
        steps[:first_reader] = 0
        for bias, step in zip(biases, steps, strict=True):
            bias += step
        rounding = torch.stack(list(biases)).abs() * torch.finfo(biases[0].dtype).eps
        if (steps.abs() < 0.5 + rounding).all():
            return
    raise RuntimeError("the depth biases did not settle: does the model give finite results?")

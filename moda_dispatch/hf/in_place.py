"""Adds depth, in place, to any model whose attention goes through `AttentionInterface`."""

import contextlib
import copy
import gc
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moda_dispatch.hf import calibration, converted, layers
from moda_dispatch.hf.model import MoDAPreTrainedModel
from moda_dispatch.nn.stream import checked_slot_bits

Model = TypeVar("Model", bound=nn.Module)

_FURTHEST_POSITION = 8192
_ADVICE = "Its attention must do nothing but what it passes to its attention function."


def _snapshot(module: nn.Module) -> tuple[type, dict[str, Any]]:
    state = {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(module).items()}
    if _is_rotary(module):  # The dynamic kinds write to their buffers.
        state["_buffers"] = {name: x.clone() for name, x in state["_buffers"].items()}
    return type(module), state


def _is_rotary(module: nn.Module) -> bool:
    return "rope_type" in vars(module)


def _restore(module: nn.Module, kind: type, state: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    now = dict(vars(module))
    vars(module).clear()
    for name, value in state.items():
        if isinstance(value, dict) and isinstance(now.get(name), dict):
            now[name].clear()  # Handles to the user's hooks point to this very dict.
            now[name].update(value)
            value = now[name]
        vars(module)[name] = value


def _keeping_random_state(model: nn.Module) -> Any:
    device = next(model.parameters()).device
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextlib.contextmanager
def _on_trial(model: nn.Module) -> Iterator[None]:
    """Runs in eval mode. An error undoes every change, and success those that running made."""
    before = {module: _snapshot(module) for module in model.modules()}
    changed = list(before)
    try:
        with _keeping_random_state(model):
            model.eval()
            yield
        changed = [module for module in before if _is_rotary(module)]
        for module in changed:
            before[module][1]["config"] = vars(module).get("config")
    finally:
        for module in changed:
            _restore(module, *before[module])
        for module, (_, state) in before.items():
            module.training = state["training"]


def _outer_models(model: nn.Module) -> list[str]:
    """A module does not know what holds it."""
    others = (
        x for x in gc.get_objects() if issubclass(type(x), PreTrainedModel) and x is not model
    )
    built = (x for x in others if "_modules" in vars(x))
    return [type(x).__name__ for x in built if any(part is model for part in x.modules())]


def _refuse_unsuitable(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers PreTrainedModel, got {type(model).__name__}. "
            "Add depth before PEFT, DDP or torch.compile wraps it."
        )
    if isinstance(model, MoDAPreTrainedModel) or layers.has_depth(model):
        raise ValueError("this model has depth already")
    if _outer_models(model):
        gc.collect()
        if outer := _outer_models(model):
            raise ValueError(
                f"this {type(model).__name__} is part of a {outer[0]}, which would be saved and "
                "loaded without its depth: convert that, or load this one alone"
            )
    if hasattr(model, "peft_config"):
        raise ValueError("this model has adapters: add depth first, or merge them")
    if len(devices := {str(weight.device) for weight in model.parameters()} - {"meta"}) > 1:
        raise ValueError(
            f"a depth stream stays on one device, but the model is on {sorted(devices)}"
        )


def _refuse_wrapped(model: Any, stack: layers.Stack) -> None:
    for layer, attention in stack.layers:
        if "forward" in vars(layer) or type(layer).__module__.startswith("torch."):
            raise ValueError(
                "this model's layers are already wrapped: add depth before offloading, sharding, "
                "compiling or wrapping them in checkpoints"
            )
        if getattr(attention, "config", model.config) is not model.config:
            raise ValueError(
                f"{type(model).__name__}'s attention has a config of its own. "
                "Load its language model or its encoder alone."
            )


def _samples(model: Any) -> Tensor:
    if (name := model.main_input_name) == "input_ids":
        return calibration.own_samples(model)
    if name != "pixel_values" or not hasattr(model.config, "image_size"):
        raise ValueError(f"give add_depth a batch of this model's {name}, as its input_ids")
    size, generator = model.config.image_size, torch.Generator(model.device).manual_seed(0)
    shape = (
        4,
        getattr(model.config, "num_channels", 3),
        *([size] * 2 if isinstance(size, int) else size),
    )
    return torch.randn(shape, generator=generator, device=model.device, dtype=model.dtype)


def _spread_positions(config: Any, samples: Tensor) -> dict[str, Tensor]:
    """Where layers rotate differently, a slot's logit depends on the token's absolute position."""
    rope = getattr(config, "rope_parameters", None)
    if not rope or samples.is_floating_point():
        return {}
    # Long inputs switch some kinds of RoPE to other frequencies.
    lengths = [
        rope.get("original_max_position_embeddings"),
        getattr(config, "max_position_embeddings", None),
    ]
    batch, tokens = samples.shape
    room = max(min(x for x in (*lengths, _FURTHEST_POSITION) if x) - tokens, 0)
    sample, token = (torch.arange(x, device=samples.device) for x in (batch, tokens))
    return {"position_ids": (sample * room // batch)[:, None] + token}


def _replace_config(model: Any, config: Any) -> None:
    old = model.config
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = config


def add_depth(
    model: Model,
    *,
    input_ids: Tensor | None = None,
    depth_share: float = 1e-5,
    slot_bits: int | None = None,
    slot_layers: Sequence[int] | None = None,
) -> Model:
    """Makes each layer attend to its token's keys and values from the layers before. In place.

    Each attention gains a learnable `depth_bias`, which at first all but turns depth off. If the
    model cannot be served, this raises and leaves it as it was.

    Args:
        input_ids: [B, T] unpadded tokens to measure the share on, best at the length you will
            use; for a model that takes no tokens, a batch of its main input. By default, short
            samples that the model writes, or noise.
        depth_share: the most attention that any head puts on depth for any token. Larger values
            start to learn sooner, and further from the original.
        slot_bits: as for `DepthStream.empty`.
        slot_layers: the indices of the layers that write a slot; all by default. Every layer reads.
    """
    _convert(model, input_ids, depth_share, checked_slot_bits(slot_bits), slot_layers)
    return model


# Biases that were made in inference mode could not be trained.
@torch.inference_mode(False)
@torch.no_grad()
def _convert(
    model: Any, given: Tensor | None, depth_share: float, slot_bits: int | None, slot_layers: Any
) -> None:
    _refuse_unsuitable(model)
    are_tokens = model.main_input_name == "input_ids"
    depth_share = calibration.check_request(model, depth_share, given, are_tokens)
    stack = layers.find_stack(model)
    _refuse_wrapped(model, stack)
    slot_layers = stack.checked(slot_layers)
    config = copy.deepcopy(model.config)  # Other models may share it.
    with _on_trial(model):
        _replace_config(model, config)
        config._attn_implementation = "eager"  # The faster ones leave out some options.
        inputs = _samples(model) if given is None else given.to(model.device)
        with _keeping_random_state(model):  # Some models are random even in eval mode.
            expected = calibration.predictions(model, inputs)

        stock: Any = type(config)
        config.__class__, config.slot_bits = converted.config_class(stock), slot_bits
        config.slot_layers = slot_layers
        model.__class__ = converted.with_depth(type(model))
        layers.install(stack)
        biases = [attention.depth_bias.fill_(-math.inf) for attention in stack.attentions]
        try:
            calibration.require_same(model, inputs, expected, _ADVICE)
        except (AttributeError, TypeError, ValueError) as error:
            # The first two come from a model that does arithmetic on its mask, for example.
            advice = "" if isinstance(error, ValueError) else f". {_ADVICE}"
            raise ValueError(
                f"{type(model).__name__} cannot take depth: {error}{advice}"
            ) from error
        for attention in stack.attentions:  # which then asks for any dropout that it has
            attention.training = True
        calibration.predictions(model, inputs[:1])
        model.eval()
        positions = _spread_positions(config, inputs) if given is None else {}
        body = model.base_model if model.can_generate() else model
        writes = [vars(layer)["_moda_writes"] for layer, x in stack.layers if x is not None]
        calibration.calibrate(model, biases, writes, depth_share, lambda: body(inputs, **positions))
        converted.register(stock)
    model.name_or_path = ""  # or an adapter would name the original as its base

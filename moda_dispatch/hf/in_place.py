"""Adds depth, in place, to any model whose attention goes through `AttentionInterface`."""

import contextlib
import copy
import gc
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from moda_dispatch.hf import comparison, converted, layers
from moda_dispatch.hf.attention import NAME
from moda_dispatch.hf.model import MoDAPreTrainedModel
from moda_dispatch.nn.sharding import is_distributed
from moda_dispatch.nn.stream import checked_slot_bits

Model = TypeVar("Model", bound=nn.Module)

_PROBE = "moda_probe"
_IS_HOOKED = "_output_capturing_hooks_installed"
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


def _unhook(before: dict[nn.Module, tuple[type, dict[str, Any]]]) -> None:
    """Asked for hidden states, transformers adds hooks for good, and those cannot be pickled."""
    for model, (_, state) in before.items():
        if _IS_HOOKED not in state and vars(model).pop(_IS_HOOKED, False):
            for module in model.modules():
                for key in module._forward_hooks.keys() - before[module][1]["_forward_hooks"]:
                    del module._forward_hooks[key]


@contextlib.contextmanager
def _on_trial(model: nn.Module) -> Iterator[None]:
    """Runs in eval mode. An error undoes every change, and success those that running made."""
    before = {module: _snapshot(module) for module in model.modules()}
    changed = list(before)
    try:
        with _keeping_random_state(model):
            model.eval()
            yield
        _unhook(before)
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
                "loaded without its depth: convert that"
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
        if getattr(attention, "config", stack.owner.config) is not stack.owner.config:
            raise ValueError(f"{type(model).__name__}'s attention has a config of its own")


def _own_config(model: Any) -> None:
    """Other models may share the one that it has."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(old := vars(module).get("config")) in copies:
            module.config = copies[id(old)]


def _probe(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    module._moda_calls.append([q.shape[1], k.shape[1], k.shape[3], v.shape[3]])
    return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None


AttentionInterface.register(_PROBE, _probe)


def _layer_heads(model: Any, stack: layers.Stack, inputs: Tensor) -> list[list[int]] | None:
    """Each layer's Hq, Hkv, D and Dv, unless the config's suit all. Only a run shows them."""
    for attention in stack.attentions:
        attention._moda_calls = []
    stack.owner.config._attn_implementation_internal = _PROBE
    comparison.predictions(model, inputs[:1])
    calls: Any = [[[]] if x is None else vars(x).pop("_moda_calls") for _, x in stack.layers]
    for index, each in enumerate(calls):
        if len(each) != 1:
            raise ValueError(
                f"each layer must attend once, but layer {index} did {len(each)} times"
            )
    first, *others = {tuple(x) for (x,) in calls if x}
    is_sharded = any(map(is_distributed, model.parameters()))
    is_usual = not others and (first[0] == stack.owner.config.num_attention_heads or is_sharded)
    return None if is_usual else [x for (x,) in calls]


def add_depth(
    model: Model,
    *,
    input_ids: Tensor | None = None,
    depth_share: float = 1e-5,
    slot_bits: int | None = None,
    slot_layers: Sequence[int] | None = None,
) -> Model:
    """Makes each layer attend to its token's keys and values from the layers before. In place.

    Each attention gains a learnable `depth_gate`, which at first all but turns depth off, and a
    `depth_bias` of zeros. In a model with several towers, the language model gets them. If the
    model cannot be served, this raises and leaves it as it was.

    Args:
        input_ids: [B, T] unpadded tokens, on which to check that the model predicts as it did; for
            a model that takes no tokens, a batch of its main input. By default, random ones.
        depth_share: the most attention that any head puts on depth for any token, which is the
            gates' first value. 1 gives plain MoDA with no gates, to train from scratch.
        slot_bits: as for `DepthStream.empty`.
        slot_layers: the indices of the layers that write a slot; all by default. Every layer reads.
    """
    gate = comparison.first_gate(depth_share)
    _convert(model, input_ids, gate, checked_slot_bits(slot_bits), slot_layers)
    return model


# Parameters that were made in inference mode could not be trained.
@torch.inference_mode(False)
@torch.no_grad()
def _convert(
    model: Any, given: Tensor | None, gate: float | None, slot_bits: int | None, slot_layers: Any
) -> None:
    _refuse_unsuitable(model)
    stack = layers.find_stack(model)
    # A model with several towers that does not generate cannot run on one's input alone.
    tried = model if model.can_generate() or stack.owner.config is model.config else stack.owner
    source = stack.owner if model.can_generate() else tried
    comparison.check_request(model, given, source.main_input_name == "input_ids")
    _refuse_wrapped(model, stack)
    slot_layers = stack.checked(slot_layers)
    with _on_trial(model):
        _own_config(model)
        config = stack.owner.config
        config._attn_implementation_internal = "eager"  # The faster ones leave out some options.
        inputs = comparison.samples(source) if given is None else given.to(model.device)
        with _keeping_random_state(model):  # Some models are random even in eval mode.
            expected = comparison.predictions(tried, inputs)
        try:
            with _keeping_random_state(model):
                config.layer_heads = _layer_heads(tried, stack, inputs)
            for each in (config, model.config):
                each.__class__ = converted.config_class(type(each))
                each._attn_implementation = NAME
            config.slot_bits, config.slot_layers, config.depth_gate = slot_bits, slot_layers, gate
            model.__class__ = converted.with_depth(type(model))
            layers.install(stack)
            biases = [attention.depth_bias.fill_(-math.inf) for attention in stack.attentions]
            comparison.require_same(tried, inputs, expected, _ADVICE)
        except (AttributeError, TypeError, ValueError) as error:
            # The first two come from a model that does arithmetic on its mask, for example.
            advice = "" if isinstance(error, ValueError) else f". {_ADVICE}"
            raise ValueError(
                f"{type(model).__name__} cannot take depth: {error}{advice}"
            ) from error
        for bias in biases:
            bias.zero_()
        converted.register(model.config)
    model.name_or_path = comparison.UNSAVED  # or an adapter would name the original as its base

"""Threads a depth stream through the layers of a model that knows nothing of it.

The base model's forward starts a `_Pass`, which the model's own loop hands to every layer among its
keyword arguments. A layer's `__call__` takes the stream from it. So hooks, FSDP and transformers'
checkpoints, which all run inside that, see the stream as a tensor going in and coming out.
"""

import copy
import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedModel, initialization

from moda_backends.core import private
from moda_dispatch import arguments
from moda_dispatch.hf import batching, inputs, masks, steps
from moda_dispatch.hf.attention import Layout, Turn
from moda_dispatch.hf.common import start_gate
from moda_dispatch.hf.inputs import CACHE, cache_among, new_stream, refuse_attention_weights
from moda_dispatch.hf.patterns import Mask
from moda_dispatch.hf.subclass import Added, subclass

_REENTRANT = (
    "a reentrant checkpoint around a whole layer hides the depth stream from autograd. Use "
    "model.gradient_checkpointing_enable(), or a checkpoint that is not reentrant."
)
_MIXES_TOKENS = (
    "position_ids pack several sequences, but this model has convolutions or other layers that "
    "would cross from one to the next"
)


class Stack(NamedTuple):
    """A model's layers, each with its attention module or None."""

    owner: Any  # the model whose forward runs them
    path: str  # from there to their list
    layers: list[tuple[nn.Module, Any]]

    @property
    def attentions(self) -> list[Any]:
        return [attention for _, attention in self.layers if attention is not None]

    def checked(self, slot_layers: Any) -> list[int] | None:
        indices = arguments.slot_layers(slot_layers, len(self.layers))
        for index in indices or ():
            if self.layers[index][1] is None:
                raise ValueError(f"slot_layers has {index}, but that layer has no attention")
        return indices


def _uses_interface(module: nn.Module) -> bool:
    for kind in type(module).__mro__:
        code = getattr(inspect.unwrap(vars(kind).get("forward", len)), "__code__", None)
        if code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
            return True
    return False


def depth_config(config: Any) -> Any:
    """That of the part which gets depth: the language model, if there are several towers."""
    return config.text_config if "text_config" in config.sub_configs else config


def find_stack(model: Any) -> Stack:
    name, modules = type(model).__name__, dict(model.named_modules())
    found: dict[nn.ModuleList, tuple[Any, dict[nn.Module, nn.Module]]] = {}
    for path, attention in modules.items():
        if not _uses_interface(attention):
            continue
        parts = path.split(".")
        line = [modules[".".join(parts[:n])] for n in range(len(parts) + 1)]
        line = line[max(n for n, x in enumerate(line) if isinstance(x, PreTrainedModel)) :]
        if line[0].config is not depth_config(model.config):
            continue
        place = next((n for n, x in enumerate(line) if isinstance(x, nn.ModuleList)), None)
        if place is None:
            raise ValueError(f"{name} has attention outside its layers: {path}")
        _, attentions = found.setdefault(line[place], (line[0], {}))
        if attentions.setdefault(line[place + 1], attention) is not attention:
            raise ValueError(f"{name} has a second attention in a layer: {path}")
    if not found:
        raise ValueError(f"{name} has no attention that uses transformers' AttentionInterface")
    if len(found) > 1:
        raise ValueError(f"{name} has {len(found)} stacks of attention layers, and depth needs one")
    [(layers, (owner, attentions))] = found.items()
    path = next(path for path, module in owner.named_modules() if module is layers)
    return Stack(owner, path, [(layer, attentions.get(layer)) for layer in layers])


class _Pass:
    """Layers whose keys and values have the same sizes share a stream."""

    def __init__(self, streams: dict[Any, Tensor], layout: Layout) -> None:
        self.streams, self.layout, self.grad_enabled = streams, layout, torch.is_grad_enabled()
        self._seen: dict[nn.Module, Tensor] = {}

    def stream_for(self, layer: Any) -> Any:
        stream = self.streams.get(layer._moda_heads[1:])
        if torch.compiler.is_compiling() or not self.grad_enabled:
            return stream
        # The forward of an autograd.Function turns both kinds of differentiation off.
        if not torch.is_grad_enabled() and not private.forward_ad_enabled():
            raise RuntimeError(_REENTRANT)
        if stream is None:  # The pass has ended, and a checkpoint is running the layer again.
            return self._seen[layer]
        # Detached: a checkpoint's graph holds this object, so holding the graph would be a cycle.
        self._seen[layer] = stream.detach().requires_grad_(stream.requires_grad)
        return stream


class _WithoutAttention(Added):
    def __call__(self, *args: Any, moda_pass: Any = None, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def _carrying(mask: Any, turn: Turn) -> Any:
    mask = Mask(None, None) if mask is None else mask
    return mask._replace(turn=turn) if isinstance(mask, Mask) else mask


class _WithDepth(Added, nn.Module):
    _moda_writes = True  # a slot
    _moda_mask_place: int | None = None  # among the arguments after the hidden states
    _moda_heads: tuple[int, ...] = ()  # Hq, Hkv, D and Dv, if the layers differ in them

    def __call__(self, *args: Any, moda_pass: _Pass | None = None, **kwargs: Any) -> Any:
        if moda_pass is None:
            raise ValueError(
                f"{type(self).__name__} got no depth stream. Only its model can call it, and must "
                "pass its keyword arguments on to its layers."
            )
        x, *rest = args or (kwargs.pop("hidden_states"),)
        stream = moda_pass.stream_for(self)
        output = super().__call__(x, stream, *rest, moda_layout=moda_pass.layout, **kwargs)
        *results, stream = inputs.with_stream(self, output)
        if moda_pass.streams:
            moda_pass.streams[self._moda_heads[1:]] = stream
        return results[0] if len(results) == 1 else tuple(results[:-1])

    def forward(
        self, hidden_states: Tensor, stream: Any = None, *args: Any, moda_layout: Layout,
        **kwargs: Any,
    ) -> tuple[Any, ...]:  # fmt: skip
        """Returns (out, stream), or (*outs, None, stream) for a layer that returns a tuple."""
        inputs.require_stream(self, stream)
        heads = self._moda_heads[0] if self._moda_heads else moda_layout.heads
        turn = Turn(stream, moda_layout, tuple(kwargs), self._moda_writes, heads)
        # Some families hand their attention its mask, but not their other keywords.
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = _carrying(kwargs["attention_mask"], turn)
        elif (place := self._moda_mask_place) is not None and place < len(args):
            args = (*args[:place], _carrying(args[place], turn), *args[place + 1 :])
        out = super().forward(hidden_states, *args, moda_turn=turn, **kwargs)
        stream, turn.result = stream if turn.result is None else turn.result, None
        return (*out, None, stream) if isinstance(out, tuple) else (out, stream)


class _Plan(NamedTuple):
    """What a base model's forward needs to know of it."""

    parameters: tuple[str, ...]  # of its forward
    path: str  # to its list of layers
    causal: bool
    mixes_tokens: bool  # anywhere but in attention


def _packing(
    plan: _Plan, model: Any, given: dict[str, Any], real: Tensor | None, x: Tensor, is_plain: bool
) -> masks.Visible:
    """`is_plain` says that no layer needs a `first_key` of its own."""
    positions, offsets = given.get("position_ids"), given.get("cu_seq_lens_q")
    if positions is not None and positions.ndim == 3:  # Text's come before an image's three axes.
        positions = positions[0] if len(positions) == 4 else None
    refusal = _MIXES_TOKENS if plan.mixes_tokens else None
    if cache_among(given) is not None or given.get("use_cache"):
        refusal = masks.CACHE_CANNOT_PACK
    if plan.causal and given.get("is_causal", getattr(model.config, "is_causal", True)):
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if real is None and not is_plain else real
        return masks.packed(positions, real, offsets, x.shape[0], refusal)
    if real is None:  # Without a causal mask, only offsets can end a sequence.
        return masks.as_offsets(masks.packed(positions, None, offsets, x.shape[0], refusal))
    if offsets is not None and len(offsets) > 2:
        raise ValueError("a model that is not causal takes packed sequences only with no mask")
    return masks.Visible()


def _layout(plan: _Plan, model: Any, given: dict[str, Any]) -> Layout:
    """May change the forward's arguments."""
    config, cache, mask = model.config, cache_among(given), given.get("attention_mask")
    paged = cache if batching.is_paged(cache) else None
    layout = Layout(masks.Visible(), False, config.num_attention_heads, paged)
    # An outer model may have described the masks already.
    kinds = mask.values() if isinstance(mask, dict) else [mask]
    described = [each for each in kinds if isinstance(each, Mask)]
    real = described[0].real if described else None if mask is None else masks.real_tokens(mask)
    x = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if not isinstance(x, Tensor) or x.ndim < 2 or paged is not None:
        return layout
    if plan.causal or not described:
        is_plain = all(each.first_key is None for each in described)
        is_plain = is_plain and not getattr(config, "attention_chunk_size", None)
        layout = layout._replace(packing=_packing(plan, model, given, real, x, is_plain))
    if "position_ids" not in plan.parameters:
        return layout
    if real is not None and given.get("position_ids") is None and inputs.rotates(config):
        # Where layers rotate differently, a slot's logit depends on the token's own position.
        token = torch.arange(x.shape[1], device=x.device) + inputs.cached_tokens(cache)
        given["position_ids"] = (token - masks.first_real(real).to(x.device)[:, None]).clamp(min=0)
    # Given no mask, transformers would look for packing too, and wait for the GPU to do so.
    if mask is None and cache is None:
        given["attention_mask"] = x.new_ones(x.shape[:2], dtype=torch.bool)
        return layout._replace(unmasked=True)
    return layout


def _begin(plan: _Plan, model: Any, given: dict[str, Any]) -> _Pass:
    """May change the forward's arguments."""
    refuse_attention_weights(model.config, given.get("output_attentions"))
    inputs.require_slot_layers_as_built(model)
    cache = cache_among(given)
    masks.refuse_packed(cache)
    steps.begin(cache, getattr(model.config, "num_hidden_layers", None))
    trains = model.training and torch.is_grad_enabled()
    if trains and cache is None and CACHE in plan.parameters and given.get("use_cache") is None:
        given["use_cache"] = False  # It would copy every layer's keys, and twice in a checkpoint.
    if "logits_to_keep" in plan.parameters and not isinstance(model, GenerationMixin):
        given["logits_to_keep"] = slice(None)  # Given a number, Gemma4 drops tokens between layers.
    writers: dict[Any, int] = {}  # counted each time, since layers can be added
    for layer in model.get_submodule(plan.path):
        if (heads := getattr(layer, "_moda_heads", None)) is not None:
            writers[heads[1:]] = writers.get(heads[1:], 0) + layer._moda_writes
    streams = {kind: new_stream(x, model.config.slot_bits, cache) for kind, x in writers.items()}
    return _Pass(streams, _layout(plan, model, given))


class _RunsLayers(Added):
    """A subclass and not a hook, since some libraries call `forward` themselves."""

    _moda_plan: _Plan
    _moda_slot_layers: list[int] | None = None

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if isinstance(self._moda_plan.path, int):  # Release 0.2.0 pickled a capacity there.
            self._moda_plan = self._moda_plan._replace(path=find_stack(self).path)

    def _init_weights(self: Any, module: nn.Module) -> None:
        super()._init_weights(module)  # type: ignore[misc]
        _start(module, self.config)

    def _describe_layers(self: Any) -> None:
        """Makes the config build the layers that there are now."""
        config, layers = self.config, self.get_submodule(self._moda_plan.path)
        if config.slot_layers is not None:
            writes = [getattr(layer, "_moda_writes", False) for layer in layers]
            config.slot_layers = [index for index, x in enumerate(writes) if x]
            self._moda_slot_layers = copy.copy(config.slot_layers)
        if config.layer_heads is not None:
            config.layer_heads = [list(getattr(layer, "_moda_heads", ())) for layer in layers]

    @staticmethod
    def _members(base: Any) -> dict[str, Any]:
        @functools.wraps(base.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            names = self._moda_plan.parameters[: len(args)]
            given = dict(**dict(zip(names, args, strict=True)), **kwargs)
            moda_pass = _begin(self._moda_plan, self, given)
            try:
                output = base.forward(self, **given, moda_pass=moda_pass)
            finally:
                moda_pass.streams = {}
            steps.end(cache_among(given))
            packing = moda_pass.layout.packing
            if packing.first_key is not None or packing.cu_seqlens is not None:
                for each in output if isinstance(output, tuple) else output.values():
                    if isinstance(each, Cache):
                        masks.note_packing(each, packing)
            return output

        return {"forward": forward}


def has_depth(model: nn.Module) -> bool:
    return any(isinstance(module, _WithDepth) for module in model.modules())


def _start(attention: nn.Module, config: Any) -> None:
    if isinstance(bias := getattr(attention, "depth_bias", None), nn.Parameter):
        initialization.zeros_(bias)
    if isinstance(gate := getattr(attention, "depth_gate", None), nn.Parameter):
        start_gate(gate, config.depth_gate)


def install(stack: Stack) -> None:
    """Gives each attention depth's parameters, and the layers a stream."""
    owner, attentions, config = stack.owner, stack.attentions, stack.owner.config
    names = ["depth_bias"] if config.depth_gate is None else ["depth_bias", "depth_gate"]
    writers = config.slot_layers = stack.checked(config.slot_layers)
    owner._moda_slot_layers = copy.copy(writers)
    for index, (layer, attention) in enumerate(stack.layers):
        stock: Any = type(layer)
        layer.__class__ = subclass(_WithoutAttention if attention is None else _WithDepth, stock)
        if attention is not None:
            like = next(x for x in layer.parameters() if x.is_floating_point() and x.itemsize > 1)
            heads = tuple(config.layer_heads[index]) if config.layer_heads else ()
            for name in names:
                size = heads[0] if heads else config.num_attention_heads
                setattr(attention, name, nn.Parameter(like.new_empty(size)))
            _start(attention, config)
            vars(layer)["_moda_heads"] = heads
            if "attention_mask" in (rest := [*inspect.signature(stock.forward).parameters][2:]):
                vars(layer)["_moda_mask_place"] = rest.index("attention_mask")
            vars(layer)["_moda_writes"] = writers is None or index in writers
    inside = (module for layer, _ in stack.layers for module in layer.modules())
    owner._moda_plan = _Plan(
        tuple(inspect.signature(owner.forward).parameters),
        stack.path,
        all(getattr(attention, "is_causal", False) for attention in attentions),
        len(attentions) < len(stack.layers) or any(isinstance(x, nn.Conv1d) for x in inside),
    )
    if not isinstance(owner, _RunsLayers):
        stock = type(owner)
        owner.__class__ = subclass(_RunsLayers, stock)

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
from transformers import Cache, PreTrainedModel

from moda_backends.core import private
from moda_dispatch import arguments
from moda_dispatch.hf import batching, inputs, masks, steps
from moda_dispatch.hf.attention import Layout, Mask, Turn
from moda_dispatch.hf.inputs import CACHE, cache_among, new_stream, refuse_attention_weights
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


def find_stack(model: nn.Module) -> Stack:
    name, modules = type(model).__name__, dict(model.named_modules())
    found: dict[nn.ModuleList, tuple[Any, dict[nn.Module, nn.Module]]] = {}
    for path, attention in modules.items():
        if not _uses_interface(attention):
            continue
        parts = path.split(".")
        line = [modules[".".join(parts[:n])] for n in range(len(parts) + 1)]
        line = line[max(n for n, x in enumerate(line) if isinstance(x, PreTrainedModel)) :]
        place = next((n for n, x in enumerate(line) if isinstance(x, nn.ModuleList)), None)
        if place is None:
            raise ValueError(f"{name} has attention outside its layers: {path}")
        _, attentions = found.setdefault(line[place], (line[0], {}))
        if attentions.setdefault(line[place + 1], attention) is not attention:
            raise ValueError(f"{name} has a second attention in a layer: {path}")
    if not found:
        raise ValueError(f"{name} has no attention that uses transformers' AttentionInterface")
    if len(found) > 1:
        raise ValueError(
            f"{name} has {len(found)} stacks of attention layers, and depth needs one. "
            "Load its language model or its encoder alone."
        )
    [(layers, (owner, attentions))] = found.items()
    return Stack(owner, [(layer, attentions.get(layer)) for layer in layers])


class _Pass:
    def __init__(self, stream: Tensor, layout: Layout) -> None:
        self.stream: Tensor | None = stream
        self.layout, self.grad_enabled = layout, torch.is_grad_enabled()
        self._seen: dict[nn.Module, Tensor] = {}

    def stream_for(self, layer: nn.Module) -> Any:
        if torch.compiler.is_compiling() or not self.grad_enabled:
            return self.stream
        # The forward of an autograd.Function turns both kinds of differentiation off.
        if not torch.is_grad_enabled() and not private.forward_ad_enabled():
            raise RuntimeError(_REENTRANT)
        if self.stream is None:  # A checkpoint around the layer is running it again.
            return self._seen[layer]
        # Detached: a checkpoint's graph holds this object, so holding the graph would be a cycle.
        self._seen[layer] = self.stream.detach().requires_grad_(self.stream.requires_grad)
        return self.stream


class _WithoutAttention(Added):
    def __call__(self, *args: Any, moda_pass: Any = None, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class _WithDepth(Added, nn.Module):
    _moda_writes = True  # a slot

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
        if moda_pass.stream is not None:
            moda_pass.stream = stream
        return results[0] if len(results) == 1 else tuple(results[:-1])

    def forward(
        self, hidden_states: Tensor, stream: Any = None, *args: Any, moda_layout: Layout,
        **kwargs: Any,
    ) -> tuple[Any, ...]:  # fmt: skip
        """Returns (out, stream), or (*outs, None, stream) for a layer that returns a tuple."""
        inputs.require_stream(self, stream)
        turn = Turn(stream, moda_layout, tuple(kwargs), self._moda_writes)
        out = super().forward(hidden_states, *args, moda_turn=turn, **kwargs)
        stream, turn.result = stream if turn.result is None else turn.result, None
        return (*out, None, stream) if isinstance(out, tuple) else (out, stream)


class _Plan(NamedTuple):
    """What a base model's forward needs to know of it."""

    parameters: tuple[str, ...]  # of its forward
    capacity: int
    causal: bool
    mixes_tokens: bool  # anywhere but in attention


def _packing(plan: _Plan, model: Any, given: dict[str, Any], x: Tensor, cached: bool) -> Any:
    positions, real, offsets = map(given.get, ("position_ids", "attention_mask", "cu_seq_lens_q"))
    real = None if real is None else masks.real_tokens(real)
    refusal = _MIXES_TOKENS if plan.mixes_tokens else None
    if cached or given.get("use_cache"):
        refusal = masks.CACHE_CANNOT_PACK
    if plan.causal and given.get("is_causal", getattr(model.config, "is_causal", True)):
        return masks.packed(positions, real, offsets, len(x), refusal)
    if real is None:  # Without a causal mask, only offsets can end a sequence.
        return masks.as_offsets(masks.packed(positions, None, offsets, len(x), refusal))
    if offsets is not None and len(offsets) > 2:
        raise ValueError("a model that is not causal takes packed sequences only with no mask")
    return masks.Visible()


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

    mask = given.get("attention_mask")
    if mask is not None and not isinstance(mask, Mask):  # An outer model may have made one.
        masks.real_tokens(mask)  # It refuses 4D. The family's own code gets the mask as it came.
    x = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    packing, unmasked = masks.Visible(), False
    is_paged = batching.is_paged(cache)
    if isinstance(x, Tensor) and x.ndim >= 2 and not isinstance(mask, Mask) and not is_paged:
        packing = _packing(plan, model, given, x, cache is not None)
        # Given no mask, transformers would look for packing too, and wait for the GPU to do so.
        if mask is None and cache is None and "position_ids" in plan.parameters:
            given["attention_mask"], unmasked = x.new_ones(x.shape[:2], dtype=torch.bool), True
    stream = new_stream(plan.capacity, model.config.slot_bits, cache)
    return _Pass(
        stream,
        Layout(packing, unmasked, model.config.num_attention_heads, cache if is_paged else None),
    )


class _RunsLayers(Added):
    """A subclass and not a hook, since some libraries call `forward` themselves."""

    _moda_plan: _Plan
    _moda_slot_layers: list[int] | None = None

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
                moda_pass.stream = None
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


def install(stack: Stack) -> None:
    """Gives each attention a `depth_bias` of zeros, and the layers a stream."""
    owner, attentions = stack.owner, stack.attentions
    writers = owner.config.slot_layers = stack.checked(owner.config.slot_layers)
    owner._moda_slot_layers = copy.copy(writers)
    for index, (layer, attention) in enumerate(stack.layers):
        stock: Any = type(layer)
        layer.__class__ = subclass(_WithoutAttention if attention is None else _WithDepth, stock)
        if attention is not None:
            like = next(x for x in layer.parameters() if x.is_floating_point() and x.itemsize > 1)
            attention.depth_bias = nn.Parameter(like.new_zeros(owner.config.num_attention_heads))
            vars(layer)["_moda_writes"] = writers is None or index in writers
    inside = (module for layer, _ in stack.layers for module in layer.modules())
    owner._moda_plan = _Plan(
        tuple(inspect.signature(owner.forward).parameters),
        len(attentions if writers is None else writers),
        all(getattr(attention, "is_causal", False) for attention in attentions),
        len(attentions) < len(stack.layers) or any(isinstance(x, nn.Conv1d) for x in inside),
    )
    if not isinstance(owner, _RunsLayers):
        stock = type(owner)
        owner.__class__ = subclass(_RunsLayers, stock)

"""Translates transformers' caches and options into what our blocks take."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from moda_dispatch import arguments
from moda_dispatch.hf import batching, masks
from moda_dispatch.nn import DepthStream, KVCache, plain_stream

# transformers is renaming this field. Our arguments take either name.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
# Options that our blocks or other models take, and that this model would let pass unnoticed.
_NOT_TAKEN = {
    "backend": "set MODA_BACKEND",
    "causal": "it is always causal",
    "context_parallel": "use moda_dispatch.nn's blocks",
    "cu_seqlens": "pack with position_ids",
    "first_key": "pack with position_ids",
    "key_mask": "pass an attention_mask",
    "kv_end": "pass an attention_mask",
    "kv_start": "pass an attention_mask",
    "rotation": "pass position_ids",
    "sliding_window": "set it to None, since Llama's mask has no window",
    "window": "use moda_dispatch.nn's blocks",
}


def cache_among(given: dict[str, Any]) -> Any:
    return given.get("past_key_values") if given.get("cache") is None else given["cache"]


def cached_tokens(cache: Any) -> Any:
    """A static cache counts on the device, where a graph must leave the number."""
    if not hasattr(cache, "get_seq_length"):  # none, or one of continuous batching
        return 0
    past = cache.get_seq_length()
    return past.clone() if isinstance(past, Tensor) and not masks.can_read(past) else int(past)


def new_stream(capacity: int, slot_bits: int | None, cache: Any) -> Tensor:
    """A compiled step of generation has so few tokens that any number of slots can be copied."""
    stream = DepthStream.empty(capacity, slot_bits=slot_bits)
    is_step = torch.compiler.is_compiling() and not torch.is_grad_enabled()
    if is_step and getattr(cache, "is_compileable", False) and not plain_stream.is_one(stream):
        return plain_stream.instead_of(stream)
    return stream


def rotates(config: Any) -> bool:
    """Whether positions are rotary, so that the stock model does not notice their shift."""
    return bool(getattr(config, "rope_parameters", None))


def require_slot_layers_as_built(model: Any) -> None:
    """The layers took the list when they were made, so another would save a different model."""
    if (now := model.config.slot_layers) != (built := model._moda_slot_layers):
        raise ValueError(
            f"this model was built with slot_layers={built}, but its config now has {now}. "
            "Set it back, and give from_pretrained the new list."
        )


def require_stream(layer: Any, stream: Any) -> None:
    if not isinstance(stream, Tensor):
        raise TypeError(
            f"{type(layer).__name__} lost its depth stream. A hook on a layer must keep it: a "
            "pre-hook returns (hidden_states, *args[1:]), and a hook (hidden_states, *output[1:])."
        )


def with_stream(layer: Any, output: Any) -> Any:
    """A layer's output, if it ends in the stream. A lone tensor would unpack into its samples."""
    is_several = isinstance(output, (tuple, list)) and len(output) > 1
    require_stream(layer, output[-1] if is_several else None)
    return output


def refuse_overflow(cache: Any, end: Any) -> None:
    """A static cache would write past its end, which on a GPU fails in an assertion."""
    if not isinstance(end, Tensor) and getattr(cache, "is_compileable", False):
        if end > (room := cache.get_max_length()):
            raise ValueError(f"the cache has room for {room} tokens, and this step needs {end}")


class LayerCache(KVCache):
    """One layer of a transformers cache, which stores heads first.

    Given `kv_end`, the cache is a static one and is read whole.
    """

    def __init__(self, cache: Any, layer: int, length: int, kv_end: Tensor | None = None) -> None:
        super().__init__()
        self._cache, self._layer, self._length, self._end = cache, layer, length, kv_end

    def _update(self, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        k, v = self._cache.update(k.transpose(1, 2), v.transpose(1, 2), self._layer, **options)
        return k.transpose(1, 2), v.transpose(1, 2)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self._length += k.shape[1]
        k, v = self._update(k, v)
        if k.shape[1] < self._length:
            raise ValueError(
                f"the cache must keep every token, but it returned {k.shape[1]} of {self._length}"
            )
        return (
            (k, v) if k.shape[1] == self._length else (k[:, : self._length], v[:, : self._length])
        )

    def _step(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        if self._end is None:
            return *self.extend(k, v), {}
        return *self._update(k, v), {"kv_end": self._end}


class BatchingCache(LayerCache):
    """One layer of a cache of continuous batching, which works by changing `given`."""

    def __init__(self, cache: Any, layer: int, given: dict[str, Any]) -> None:
        super().__init__(cache, layer, 0)
        self._given = dict(given)

    def _step(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        k, v = self._update(k, v, kwargs=self._given)
        # The manager first passes a stand-in, to learn the keys' shapes.
        return (
            batching.keys(k[0], v[0], self._given) if batching.is_paged(self._cache) else (k, v, {})
        )


def layer_cache(
    cache: Any, layer: int, past: Any, end: Tensor | None, given: dict[str, Any]
) -> LayerCache | None:
    if cache is None:
        return None
    if not hasattr(cache, "get_seq_length"):
        return BatchingCache(cache, layer, given)
    return LayerCache(cache, layer, past if end is None else 0, end)


def fitted(real: Tensor, batch: int, end: Any, cache: Any) -> Tensor:
    """The mask, as wide as the keys that attention gets. A static cache's may be that wide."""
    room: Any = cache.get_max_length() if getattr(cache, "is_compileable", False) else None
    layout, width = ("batch", "cached + new tokens"), real.shape[1]
    if isinstance(end, Tensor):
        arguments.shape("attention_mask", real, layout, (batch, width))
        if width != room:
            masks.require(end == width, "attention_mask must be [batch, cached + new tokens]")
        return F.pad(real, (0, room - width))
    real = real[:, :end] if width == room else real
    arguments.shape("attention_mask", real, layout, (batch, end))
    return real


def padding_rows(
    input_ids: Tensor | None, pad_id: int | None, real: Tensor | None
) -> Tensor | None:
    """[B, T]: the tokens whose embedding may be zero, as a new model's pad is."""
    padding = None if real is None else ~real
    if input_ids is None or pad_id is None:
        return padding
    is_pad = input_ids == pad_id
    return is_pad if padding is None else padding | is_pad.to(padding.device)


def chosen_states(asked: Any, count: int) -> list[bool] | None:
    """Which of `count` hidden states to return, for a flag, an index or several indices."""
    if asked is None or isinstance(asked, bool):
        return [True] * count if asked else None
    if isinstance(asked, numbers.Integral):
        asked = [asked] if asked else []  # Llama reads a lone 0 as False.
    if not isinstance(asked, Iterable):
        return chosen_states(arguments.flag("output_hidden_states", asked), count)
    indices = list(asked)
    if not all(isinstance(index, numbers.Integral) for index in indices):
        raise TypeError(f"output_hidden_states must be True, False or indices, got {asked!r}")
    return [n in indices or n - count in indices for n in range(count)] if indices else None


def refuse_attention_weights(config: Any, asked: bool | None) -> None:
    if config.output_attentions if asked is None else asked:
        raise ValueError("output_attentions is not supported: see nn.record_depth_share")


def refuse_unsupported(options: dict[str, Any]) -> None:
    """`options` are a call's keywords and its configuration, both of which accept any name."""
    for name, advice in _NOT_TAKEN.items():
        if options.get(name) is not None:
            raise ValueError(f"a MoDA transformers model takes no {name}: {advice}")
    if (causal := options.get("is_causal")) is not None and not causal:
        raise ValueError("is_causal=False is not supported")

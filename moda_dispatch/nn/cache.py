"""Keeps a layer's sequence keys and values between steps of generation."""

import copy
from typing import Any

import torch
from torch import Tensor

from moda_dispatch import arguments
from moda_dispatch.nn import slot_store


def _is_writable(memory: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return torch.is_inference_mode_enabled() or not memory.is_inference()


class KVCache:
    """One layer's cache. Depth needs none: a token reads only its own slots.

    Args:
        reserve: tokens to make room for at once. Beyond that, the cache doubles as it fills.
    """

    def __init__(self, reserve: int = 0) -> None:
        self._reserve = arguments.integer("reserve", reserve, 0)
        self._memory: Tensor | None = None  # [2, B, capacity, Hkv, D]
        self._owner: object = None
        self._depth: int | None = None
        self._padded: bool | None = None
        self.length = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owner": None}

    def __copy__(self) -> "KVCache":
        """Two caches cannot share the room that both would write to next."""
        return copy.deepcopy(self)

    def _claim(self, layer: object, stream: Tensor | None, padded: bool) -> None:
        """Refuses a second user, a second write of the same tokens, and forgotten padding."""
        depth = self._depth
        if not torch.compiler.is_compiling():
            if slot_store.in_backward():
                raise RuntimeError(
                    "a cache cannot be used with checkpointing: it would fill twice. "
                    "Give a transformers model use_cache=False."
                )
            depth = 0 if stream is None else slot_store.count(stream)
        if self.length:
            self._check_same_use(layer, depth, padded)
        self._owner, self._depth, self._padded = layer, depth, padded

    def _check_same_use(self, layer: object, depth: int | None, padded: bool) -> None:
        if self._owner is not None and self._owner is not layer:
            raise ValueError("this KVCache belongs to another layer: give each layer its own")
        if self._depth is not None and self._depth != depth:
            raise ValueError(
                f"this KVCache was filled after {self._depth} slots, but the stream has {depth}: "
                "start a new stream for each step, and give each layer its own cache"
            )
        if self._padded is not None and self._padded != padded:
            raise ValueError(
                f"this KVCache was filled {'with' if self._padded else 'without'} kv_start: "
                "pass the same one at every step"
            )

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds [B, T, Hkv, D] keys and values, and returns all of them so far."""
        arguments.keys_and_values(k, v, ("B", "T", "Hkv", "D"))
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            raise RuntimeError("a KVCache keeps no gradients: use it under torch.no_grad()")
        end = self.length + k.shape[1]
        memory = self._room_for(k, end)
        memory[0, :, self.length : end], memory[1, :, self.length : end] = k, v
        self._memory, self.length = memory, end
        return memory[0, :, :end], memory[1, :, :end]

    def _room_for(self, k: Tensor, end: int) -> Tensor:
        old, (batch, _, heads, dim) = self._memory, k.shape
        if old is None:
            return k.new_empty(2, batch, max(end, self._reserve), heads, dim)
        held = (old.shape[1], *old.shape[3:], old.dtype, old.device)
        if held != (given := (batch, heads, dim, k.dtype, k.device)):
            raise ValueError(f"this KVCache holds (B, Hkv, D, dtype, device) = {held}, got {given}")
        if end <= old.shape[2] and _is_writable(old):
            return old
        memory = k.new_empty(2, batch, max(end, 2 * old.shape[2]), heads, dim)
        memory[:, :, : self.length] = old[:, :, : self.length]
        return memory

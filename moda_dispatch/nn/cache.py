"""Keeps a layer's sequence keys and values between steps of generation."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import is_capturing
from moda_backends.stream import handles
from moda_dispatch import arguments


def _is_writable(memory: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return torch.is_inference_mode_enabled() or not memory.is_inference()


def _check_step(k: Tensor, v: Tensor) -> None:
    arguments.tensor("k", k, layout := ("B", "T", "Hkv", "D"))
    arguments.tensor("v", v, layout)
    arguments.shape("v", v, layout, k.shape)
    if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
        raise RuntimeError("a KVCache keeps no gradients: use it under torch.no_grad()")


def _has_handle(stream: Any) -> bool:
    return isinstance(stream, Tensor) and handles.has_slots(stream)


def _check_in_step(_: Tensor, stream: Tensor, length: int) -> None:
    buffer = handles.slots_of(stream).buffer
    if buffer.cached is None:
        buffer.cached = length
    elif buffer.cached != length:
        raise ValueError(
            f"the caches' lengths differ: this layer's has {length} tokens now, and an earlier "
            f"one's {buffer.cached}. To repeat a step that failed, set every `length` back first."
        )


_in_step = arguments.reading_values("caches", "Tensor stream, SymInt length", _check_in_step)


class KVCache:
    """One layer's cache. Depth needs none: a token reads only its own slots.

    A CUDA graph of a layer's step adds to the cache at each replay, if the cache already held
    tokens when the graph was captured. `length` then waits for the GPU.

    Args:
        reserve: tokens to make room for at once. Beyond that, the cache doubles as it fills,
            unless it is in a graph.
    """

    # Once it is in a graph, the length is `_length` plus `_added`, which lives on the device.
    _in_graph = False
    _added: Any = None

    def __init__(self, reserve: int = 0) -> None:
        self._reserve = arguments.integer("reserve", reserve, 0)
        self._memory: Tensor | None = None  # [2, B, capacity, Hkv, D]
        self._owner: object = None
        self._depth: int | None = None
        self._padded: bool | None = None
        self._length = 0

    @property
    def length(self) -> int:
        """The tokens that it holds. Setting it to fewer rewinds the cache."""
        if not self._in_graph:
            return self._length
        assert self._memory is not None
        if (length := self._length + int(self._added)) > (room := self._memory.shape[2]):
            raise ValueError(
                f"a CUDA graph added {length} tokens to a KVCache with room for {room}, so the "
                "steps past those gave NaN. Make it with enough `reserve`, or rewind it."
            )
        return length

    @length.setter
    def length(self, length: int) -> None:
        held = self._length
        if self._in_graph and self._memory is not None:
            held += int(self._added)
            held = held if held <= self._memory.shape[2] else self._memory.shape[2] - 1
        if (length := arguments.integer("length", length, 0)) > held:
            raise ValueError(f"length can only rewind: this KVCache holds {held}, got {length}")
        self._move_to(length)

    def _move_to(self, length: int) -> None:
        if self._in_graph:
            self._added.data.fill_(length - self._length)
        else:
            self._length = length

    def __getstate__(self) -> dict[str, Any]:
        # The spare room is uninitialised, and a view would be saved with all of it.
        held = None if self._memory is None else self._memory[:, :, : self.length].clone()
        own = ("_length", "_in_graph", "_added")
        state = {name: x for name, x in vars(self).items() if name not in own}
        return state | {"_owner": None, "_memory": held, "length": self.length}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._length = vars(self).pop("length")
        if self._memory is not None:
            self._added = self._memory.new_zeros((), dtype=torch.long)

    def __copy__(self) -> "KVCache":
        """Two caches cannot share the room that both would write to next."""
        return copy.deepcopy(self)

    def _claim(self, layer: object, stream: Any, padded: bool) -> None:
        """Refuses a second user, a second write of the same tokens, and forgotten padding."""
        depth = self._depth
        if not torch.compiler.is_compiling():
            if private.in_backward():
                raise RuntimeError(
                    "a cache cannot be used with checkpointing: it would fill twice. "
                    "Give a transformers model use_cache=False."
                )
            depth = handles.count(stream) if _has_handle(stream) else 0
        if self._length:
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

    def _compare(self, out: Tensor, stream: Any) -> Tensor:
        """Returns a step's `out`, if the layers that share its stream hold as many tokens."""
        if self._in_graph and is_capturing(out):
            return out
        is_traceable = not (torch.compiler.is_compiling() and out.requires_grad)
        return _in_step(out, stream, self.length) if _has_handle(stream) and is_traceable else out

    def _joins_graph(self, x: Tensor) -> bool:
        has_own_memory = type(self).extend is KVCache.extend
        return is_capturing(x) and self._length > 0 and has_own_memory

    def _positions(self, x: Tensor, tokens: int) -> Tensor:
        """Of the next tokens."""
        follows = self._joins_graph(x)
        first = self._length if follows else self.length
        positions = torch.arange(first, first + tokens, device=x.device)
        return positions + self._added if follows else positions

    def _step(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """`extend`, and options of `DepthStream.attend` that say where the keys lie."""
        if not self._joins_graph(k):
            return *self.extend(k, v), {}
        _check_step(k, v)
        batch, tokens, _, _ = k.shape
        memory = self._room_for(k, self._length + tokens, may_grow=False)
        # A replay cannot raise, and a write past the end would stop the GPU. So it writes NaN.
        wanted = self._positions(k, tokens)
        positions = wanted.clamp(max=memory.shape[2] - 1)
        memory[0].index_copy_(1, positions, k)
        memory[1].index_copy_(1, positions, v.where((wanted == positions).all(), math.nan))
        self._in_graph = True
        self._added.data.add_(tokens)
        return memory[0], memory[1], {"kv_end": self._added.expand(batch) + self._length}

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds [B, T, Hkv, D] keys and values, and returns all of them so far."""
        _check_step(k, v)
        if is_capturing(k) and self._length:
            raise RuntimeError(
                "a CUDA graph of KVCache.extend would write to the same place at every replay, "
                "since the number of keys is part of their shape. Capture MoDAttention's step, or "
                "keep the keys in a tensor of your own and pass kv_end."
            )
        start = self.length
        end = start + k.shape[1]
        memory = self._room_for(k, end, may_grow=not self._in_graph)
        memory[0, :, start:end], memory[1, :, start:end] = k, v
        self._memory = memory
        self._move_to(end)
        return memory[0, :, :end], memory[1, :, :end]

    def _room_for(self, k: Tensor, end: int, may_grow: bool) -> Tensor:
        old, (batch, _, heads, dim) = self._memory, k.shape
        if old is not None:
            held = (old.shape[1], *old.shape[3:], old.dtype, old.device)
            if held != (given := (batch, heads, dim, k.dtype, k.device)):
                raise ValueError(
                    f"this KVCache holds (B, Hkv, D, dtype, device) = {held}, got {given}"
                )
            if end <= old.shape[2] and _is_writable(old):
                return old
            if not may_grow:
                raise ValueError(
                    f"a KVCache in a CUDA graph cannot move, but it has room for {old.shape[2]} "
                    f"tokens and needs {end}, or was filled in inference mode and is now outside "
                    "it. Make it with enough `reserve`, and run a step before the capture."
                )
        room = max(end, self._reserve, 0 if old is None else 2 * old.shape[2])
        memory = k.new_empty(2, batch, room, heads, dim)
        if old is not None:
            memory[:, :, : self._length] = old[:, :, : self._length]
        self._added = k.new_zeros((), dtype=torch.long)
        return memory

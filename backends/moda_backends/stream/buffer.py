"""The memory that holds a stream's slots, in their own dtype or in 8 bits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import copy_rows
from moda_backends.moda import eight_bit
from moda_backends.norm_rope.operator import takes
from moda_backends.stream.call import Slot, Transform
from moda_backends.triton_common.launch_cache import cached

_QUICK_COPY = 2**18  # bytes that take a GPU less time than a launch takes the host
_ALIGNMENT = 16  # bytes, which a compiled graph expects of an operator's results

Copies = tuple[Tensor | None, Tensor | None]


def current_cuda_stream(device: torch.device) -> int | None:
    return private.current_cuda_stream(device.index) if device.type == "cuda" else None


class Memory(NamedTuple):
    """Each slot's keys are contiguous, so an engine can read them in place."""

    whole: Tensor  # [L, 2, B, T, Hkv, D], or in 8 bits the words, [L, B, T, Hkv, D]
    depth_k: Tensor  # [B, T, L, Hkv, D]
    depth_v: Tensor
    in_eight_bits: bool

    @staticmethod
    def empty(like: Tensor, shape: tuple[int, ...], in_eight_bits: bool) -> "Memory":
        batch, tokens, slots, _, heads, dim = shape
        if not in_eight_bits:
            whole = like.new_empty((slots, 2, batch, tokens, heads, dim))
            return Memory._make((whole, *whole.permute(1, 2, 3, 0, 4, 5).unbind(), False))
        words = like.new_empty((slots, batch, tokens, heads, dim), dtype=torch.int16)
        scales = like.new_empty((slots, batch, tokens, heads, 1), dtype=torch.int32)
        return Memory(words, words.movedim(0, 2), scales.movedim(0, 2), True)

    def decoded(self, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The first slots' keys and values: views, or from 8 bits a copy."""
        keys, values = self.depth_k[:, :, :count], self.depth_v[:, :, :count]
        return eight_bit.decode(keys, values, dtype) if self.in_eight_bits else (keys, values)


def _places(
    k: Tensor, memory: Memory | None, index: int, keep: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Where a slot goes unrounded, and the same again if that is memory of its own."""
    if memory is not None and not memory.in_eight_bits:
        return memory.whole.select(0, index), None
    own = k.new_empty((2, *k.shape)) if keep or memory is None else None
    return own, own


@cached
def _write_in_one_kernel(
    slot: Slot, by: Transform, memory: Memory | None, index: int, keep: bool
) -> Copies:
    from moda_backends.stream import launchers

    k, v = slot.halves()
    exact, own = _places(k, memory, index, keep)
    raw = None if keep or by.weight is None else k.new_empty(k.shape)
    words, scales = memory[1:3] if memory is not None and memory.in_eight_bits else (None, None)
    exact = None if exact is None else exact.movedim(0, 2)
    launchers.write(k, v, by, exact, words, scales, index, raw)
    return own, raw


def write(slot: Slot, by: Transform, memory: Memory | None, index: int, keep: bool) -> Copies:
    """Stores a slot in `memory`, or if that is None, by itself. Returns two copies, if needed.

    The first is the slot, [2, B, T, Hkv, D], if it is by itself, or is rounded and `keep` is set.
    Without `keep`, the second is the key as it came, for its norm's backward.
    """
    rounds = memory is not None and memory.in_eight_bits
    if not by.does_nothing or (rounds and slot.k.is_cuda and takes(slot.k)):
        return _write_in_one_kernel(slot, by, memory, index, keep)
    k, v = slot.halves()
    exact, own = _places(k, memory, index, keep)
    # Through .data, as the memory may have been made in inference mode. A view of it would not do.
    if exact is not None and k.nbytes <= _QUICK_COPY:
        torch.stack((k, v), out=exact.data)
    elif exact is not None:
        for target, rows in zip(exact.unbind(), (k, v), strict=True):
            copy_rows(target.data, rows)
    if memory is not None and rounds:
        for target, part in zip(memory[1:3], eight_bit.encode(k, v), strict=True):
            target.select(2, index).data.copy_(part)
    return own, None


class Buffer:
    """Stands for [B, T, capacity, 2, Hkv, D]. Its first `filled` slots never change."""

    def __init__(self, like: Tensor, shape: tuple[int, ...], in_eight_bits: bool) -> None:
        self.shape, self.dtype, self.device = shape, like.dtype, like.device
        self.memory, self.filled = Memory.empty(like, shape, in_eight_bits), 0
        self.cached: int | None = None  # the tokens in the cache of each layer that shares it
        self.recomputed = private.in_backward()
        self.cuda_stream = current_cuda_stream(like.device)
        self._nans: list[torch.UntypedStorage] = []

    def fork(self, count: int) -> "Buffer":
        """A copy of the first slots, with the rest free."""
        like = self.memory.whole.new_empty(0, dtype=self.dtype)
        copy = Buffer(like, self.shape, self.memory.in_eight_bits)
        for target, source in zip(copy.memory[1:3], self.memory[1:3], strict=True):
            target[:, :, :count] = source[:, :, :count]
        return copy

    def one_nan(self) -> torch.UntypedStorage:
        """A storage of its own for a handle. One launch fills them for a whole pass."""
        try:
            return self._nans.pop()
        except IndexError:
            size, count = self.dtype.itemsize, self.shape[2] + 1
            like: Any = {"dtype": self.dtype, "device": self.device}
            shape = count, _ALIGNMENT // size
            nans = torch.full(shape, math.nan, **like).untyped_storage()
            if self.device.type == "meta":  # whose storages cannot be sliced
                return nans
            self._nans += [nans[x : x + size] for x in range(0, count * _ALIGNMENT, _ALIGNMENT)]
            return self.one_nan()

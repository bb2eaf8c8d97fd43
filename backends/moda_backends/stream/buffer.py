"""The memory that holds a stream's slots, in their own dtype or in 8 bits."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import copy_rows
from moda_backends.moda import eight_bit
from moda_backends.norm_rope.operator import takes
from moda_backends.stream.call import Source

_QUICK_COPY = 2**18  # bytes that take a GPU less time than a launch takes the host


def current_cuda_stream(device: torch.device) -> int | None:
    return private.current_cuda_stream(device.index) if device.type == "cuda" else None


def _slots_outermost(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Of [B, T, L, ...]. Each slot's keys are contiguous, so an engine can read them in place."""
    outer, order = shape[2:-2], len(shape) - 4
    memory = like.new_empty((*outer, *shape[:2], *shape[-2:]), dtype=dtype)
    return memory.movedim((order, order + 1), (0, 1))


def _store(source: Source, exact: Tensor | None, buffer: "Buffer | None", index: int) -> None:
    """To `exact`, and to an 8-bit `buffer`. Only the kernel is ever given a transform."""
    k, v, by, raw_k = source
    if not by.does_nothing or (buffer is not None and k.is_cuda and takes(k)):
        from moda_backends.stream import launchers

        words, scales = (None, None) if buffer is None else (buffer.depth_k, buffer.depth_v)
        launchers.write(k, v, by, exact, words, scales, index, raw_k)
        return
    # Through .data, as the memory may have been made in inference mode. A view of it would not do.
    if exact is not None and k.nbytes <= _QUICK_COPY:
        torch.stack((k, v), out=exact.movedim(2, 0).data)
    elif exact is not None:
        for target, rows in zip(exact.unbind(2), (k, v), strict=True):
            copy_rows(target.data, rows)
    if buffer is not None:
        for memory, part in zip(
            (buffer.depth_k, buffer.depth_v), eight_bit.encode(k, v), strict=True
        ):
            memory.select(2, index).data.copy_(part)


def _empty_slot(k: Tensor) -> Tensor:
    return _slots_outermost(k, (*k.shape[:2], 2, *k.shape[2:]), k.dtype)


def loose_slot(source: Source) -> Tensor:
    """A slot in memory of its own, as [B, T, 2, Hkv, D]."""
    _store(source, exact := _empty_slot(source.k), None, 0)
    return exact


class Buffer:
    """Stands for [B, T, capacity, 2, Hkv, D]. Its first `filled` slots never change."""

    def __init__(self, like: Tensor, shape: tuple[int, ...], in_eight_bits: bool) -> None:
        self.shape, self.dtype, self.device = shape, like.dtype, like.device
        self.in_eight_bits, self.filled = in_eight_bits, 0
        self.plans: list[Any] = []  # what the layers that share it have worked out for each other
        self.recomputed = private.in_backward()
        self.cuda_stream = current_cuda_stream(like.device)
        if in_eight_bits:
            self.memory = self.depth_k = _slots_outermost(like, shape[:3] + shape[4:], torch.int16)
            self.depth_v = _slots_outermost(like, (*shape[:3], shape[4], 1), torch.int32)
        else:
            self.memory = _slots_outermost(like, shape, like.dtype)
            self.depth_k, self.depth_v = self.memory.unbind(3)

    def write(self, index: int, source: Source, keep: bool) -> Tensor | None:
        """If `keep`, returns the slot unrounded, as [B, T, 2, Hkv, D]."""
        exact = None
        if not self.in_eight_bits:
            exact = self.memory.select(2, index)
        elif keep:
            exact = _empty_slot(source.k)
        _store(source, exact, self if self.in_eight_bits else None, index)
        return exact

    def fork(self, count: int) -> "Buffer":
        """A copy of the first slots, with the rest free."""
        copy = Buffer(self.memory.new_empty(0, dtype=self.dtype), self.shape, self.in_eight_bits)
        copy.depth_k[:, :, :count] = self.depth_k[:, :, :count]
        copy.depth_v[:, :, :count] = self.depth_v[:, :, :count]
        return copy

    def decoded(self, count: int) -> tuple[Tensor, Tensor]:
        """The first slots' keys and values: views, or from 8 bits a copy."""
        keys, values = self.depth_k[:, :, :count], self.depth_v[:, :, :count]
        return eight_bit.decode(keys, values, self.dtype) if self.in_eight_bits else (keys, values)

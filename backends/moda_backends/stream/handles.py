"""Ties a `DepthStream`'s slots to the small tensors that stand for them.

Autograd and the compiler see only a *handle*: zeros of shape [capacity, Hkv, Dv], which is what a
compiler must know, in the slots' dtype. For 8-bit slots it has a fourth axis, of 1. The slots are
an attribute of its storage, which views share and copies lose. What a handle stands for never
changes, so a checkpoint or a compiler may repeat, reorder or drop an operator on handles.

A stream with no slots has no shape yet. Its handle is [capacity] integers, of 8 bits or 16.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.callers import first_arguments
from moda_backends.core.tensors import hang, hung_on
from moda_backends.stream import offloading
from moda_backends.stream.buffer import Memory, write
from moda_backends.stream.call import UNCHANGED, Pair, SlotShape, Stream, Transform
from moda_backends.stream.mailbox import Mailbox

_LOST = (
    "this DepthStream has lost its slots, because it was copied, cast, sliced, offloaded or moved "
    "to another device. Pass it from block to block as it is, and between pipeline stages by read "
    "and from_slots. To offload checkpoints, enter the hooks once, around all the layers. In "
    "FSDP's mixed precision, set no output_dtype, and under autocast cast_forward_inputs=False."
)
_UNTRACKED = (
    "this DepthStream was written inside a reentrant checkpoint or another autograd.Function that "
    "does not track it, so its gradients would be lost. Give the checkpointed function the stream "
    "as a positional argument, and return the new one directly."
)
REPLACED = (
    "a checkpoint recomputed a layer on a DepthStream that is not the stream that the forward saw. "
    "Give the checkpointed function the stream as an argument, and return the new one."
)
_CLAIMING = threading.Lock()  # Threads that append to one stream all want the same place.


def _cuda_stream(x: Tensor) -> int | None:
    return private.current_cuda_stream(x.device.index) if x.is_cuda else None


class Buffer:
    """What the handles of one forward pass share. Its first `filled` slots never change."""

    def __init__(self, handle: Tensor, like: Tensor, shape: SlotShape, mailbox: Mailbox) -> None:
        self.memory = Memory.empty(like, shape, len(handle), in_eight_bits(handle))
        self.shape, self.mailbox, self.filled = shape, mailbox, 0
        self.handle_shape, self.dtype = shape_after(handle, shape), like.dtype
        self.recomputed, self.cuda_stream = private.in_backward(), _cuda_stream(like)
        self.cached: int | None = None  # the tokens in the `KVCache` of each layer that shares it
        self.plans: list[Any] = []  # its readers' validated calls: see `nn.plans`


class Slots(NamedTuple):
    """What a handle stands for."""

    buffer: Buffer
    stored: int  # The first slots are in the buffer.
    loose: tuple[Pair, ...] = ()  # The rest found their places in it taken.
    unread: int = 0  # the newest slots, which no attention has read
    readers: int = 0  # the attentions that have read any
    untracked: bool = False  # whether autograd was kept from seeing them being written
    backward_id: int = -1  # of the backward in which a checkpoint made them again

    @property
    def size(self) -> int:
        return self.stored + len(self.loose)

    def claim(self) -> tuple[Pair | None, Pair | None]:
        """The next slot's `places` in the buffer, or neither if it is taken.

        A checkpoint's recomputation, or a second branch, finds it taken. Most never read their
        slot, so it stays loose, and the buffer is copied only if one does.
        """
        buffer, capacity = self.buffer, self.buffer.handle_shape[0]
        with _CLAIMING:
            taken = bool(self.loose) or buffer.filled > self.stored
            if not taken and not buffer.recomputed and private.in_backward():
                raise RuntimeError(REPLACED)  # A true recomputation finds the forward's slot.
            if self.size == capacity:
                raise ValueError(f"this DepthStream is full: its capacity is {capacity} slots")
            if taken:
                return None, None
            buffer.filled += 1
        return buffer.memory.places(self.stored)

    def longer(self, loose: Pair | None) -> "Slots":
        """With one more slot: this loose one, or else the one in the place that was claimed."""
        if loose is None:
            return Slots(self.buffer, self.stored + 1, (), self.unread + 1, self.readers)
        return Slots(self.buffer, self.stored, (*self.loose, loose), self.unread + 1, self.readers)

    def appended(self, slot: Pair, by: Transform, raw_k: Tensor | None = None) -> "Slots":
        exact, rounded = self.claim()
        loose = None if exact or rounded else self.buffer.shape.empty(slot.k)
        write(slot, by, exact or loose, rounded, raw_k)
        return self.longer(loose)


def may_be(x: Tensor) -> bool:
    """Whether it looks like a handle, which is all that a compiler can tell."""
    if is_empty(x):
        return x.dtype in (torch.int8, torch.int16)
    return x.ndim == 3 or (x.ndim == 4 and x.shape[3] == 1)


def is_empty(handle: Tensor) -> bool:
    return handle.ndim == 1


def has_slots(stream: Tensor) -> bool:
    return stream.ndim in (3, 4)


def in_eight_bits(handle: Tensor) -> bool:
    return handle.ndim == 4 or handle.dtype == torch.int8


def shape_after(handle: Tensor, slot: SlotShape) -> tuple[int, ...]:
    return (handle.shape[0], slot.heads, slot.v_dim, *[1] * in_eight_bits(handle))


def _hides_gradients() -> bool:
    """Whether this runs in an autograd.Function, such as a checkpoint, that will get a gradient."""
    # no_grad leaves forward-mode differentiation on; the forward of a Function turns both off.
    if private.forward_ad_enabled():
        return False
    needs = [any(ctx.needs_input_grad) for ctx in first_arguments("forward", "ctx")]
    return any(needs) or not needs


def handle_for(slots: Slots, stream: Stream, zeros: Tensor | None = None) -> Tensor:
    buffer, untracked = slots.buffer, not stream.grad_enabled and _hides_gradients()
    offloading.wrap_hooks()
    if zeros is None:
        zeros = buffer.memory.depth_k.new_zeros(buffer.handle_shape, dtype=buffer.dtype)
    return hang(Slots(*slots[:5], untracked, private.backward_id()), zeros)


def slots_of(handle: Tensor) -> Slots:
    slots = hung_on(handle)
    if not isinstance(slots, Slots) or slots.buffer.handle_shape != handle.shape:
        raise RuntimeError(_LOST)
    return slots


def count(handle: Tensor) -> int:
    return 0 if is_empty(handle) else slots_of(handle).size


def readable(handle: Tensor) -> Slots:
    """The handle's slots, all in one buffer."""
    slots = slots_of(handle)
    if slots.loose:
        old, stored = slots.buffer, slots.stored
        buffer = Buffer(handle, handle, old.shape, old.mailbox)
        for target, source in zip(buffer.memory, old.memory, strict=True):
            target[:, :, :stored] = source[:, :, :stored]
        for index, slot in enumerate(slots.loose, stored):
            write(slot, UNCHANGED, *buffer.memory.places(index))
        buffer.filled = slots.size
        hang(slots := slots._replace(buffer=buffer, stored=slots.size, loose=()), handle)
    return slots


def opened(
    stream: Stream, like: Tensor, shape: SlotShape, reads: bool, first_token: int | None = None
) -> Slots:
    """The slots that an operator starts from. If there are none, it gives them their shape."""
    handle = stream.handle
    if is_empty(handle):
        # A recomputed first layer must find the gradients that were sent to the forward's slots.
        if not private.in_backward() or not isinstance(hung_on(handle), Mailbox):
            hang(Mailbox(), handle)
        return Slots(Buffer(handle, like, shape, hung_on(handle)), 0)
    slots = readable(handle) if reads else slots_of(handle)
    slots = slots._replace(unread=0, readers=slots.readers + 1) if reads else slots
    if slots.untracked and stream.grad_enabled and not stream.requires_grad:
        raise RuntimeError(_UNTRACKED)
    # The allocator could hand the slots' memory out again while another CUDA stream reads it.
    if slots.buffer.cuda_stream != _cuda_stream(handle):
        raise RuntimeError("all the layers that share a DepthStream must run on one CUDA stream")
    held = slots.buffer.shape
    if first_token is not None:
        shape = shape._replace(tokens=max(first_token + shape.tokens, held.tokens))
    if shape != held:
        advice = "Start a new stream for each forward pass."
        if shape[2:] != held[2:]:
            advice = "Layers that share a stream need the same kv_heads and head_dim."
        raise ValueError(
            f"this DepthStream's slots are [B, T, Hkv, D, Dv] = {list(held)}, but the call needs "
            f"{list(shape)}. {advice}"
        )
    return slots

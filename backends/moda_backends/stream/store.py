"""Ties a `DepthStream`'s slots to the tensors that stand for them.

Autograd and the compiler see a *handle*: a tensor of shape [B, T, capacity, 2, Hkv, D] that stands
for the slots stacked, but has a single element of storage. The real slots hang on that storage, in
a buffer that successive handles share. What a handle stands for never changes, so operators on
handles are pure functions, which a checkpoint or a compiler may repeat, reorder or drop.

A stream with no slots has no shape yet. Its handle is an ordinary tensor of shape [0, capacity],
in int8 if the slots are to have 8 bits.
"""

import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.stream.buffer import Buffer, current_cuda_stream, write
from moda_backends.stream.call import UNCHANGED, Slot, Stream, Transform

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
TAGS = (torch.Tag.cudagraph_unsafe,)  # The compiler's CUDA graphs copy their inputs.
ONE_PLACE = (0,) * 6  # strides
_CLAIMING = threading.Lock()  # Threads that append to one stream all want the same place.


class Slots(NamedTuple):
    buffer: Buffer
    stored: int  # the first slots are in the buffer
    loose: tuple[Tensor, ...] = ()  # the rest found their places in it taken
    unread: int = 0  # the newest slots, which no attention has read
    untracked: bool = False

    @property
    def size(self) -> int:
        return self.stored + len(self.loose)


def is_empty(handle: Tensor) -> bool:
    return handle.ndim == 2


def shape_for(handle: Tensor, k: Tensor) -> tuple[int, ...]:
    return (*k.shape[:2], handle.shape[1 if is_empty(handle) else 2], 2, *k.shape[-2:])


def fake_handle(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty_strided(shape, [0] * len(shape))


def hang(state: object, on: Tensor) -> Tensor:
    """Views and aliases of the tensor share the state; copies do not."""
    on.untyped_storage().moda_state = state  # type: ignore[attr-defined]
    return on


def hung_on(tensor: Tensor) -> Any:
    return getattr(tensor.untyped_storage(), "moda_state", None)


def kept_by(saved: Tensor) -> Any:
    """The state on a tensor that autograd saved."""
    if (state := hung_on(saved)) is None:
        raise RuntimeError(_LOST)
    return state


def _may_need_gradients() -> bool:
    """False if no input of the autograd Functions that are running needs one: a frozen layer."""
    needs, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            needs.append(any(frame.f_locals["ctx"].needs_input_grad))
        frame = frame.f_back
    return any(needs) or not needs


def handle_for(slots: Slots, grad_enabled: bool) -> Tensor:
    # no_grad leaves forward-mode differentiation on; the forward of a Function turns both off.
    untracked = not grad_enabled and not private.forward_ad_enabled() and _may_need_gradients()
    buffer = slots.buffer
    nan: Any = buffer.one_nan()  # so that using a handle as data cannot pass unnoticed
    nan.moda_state = slots if slots.untracked == untracked else slots._replace(untracked=untracked)
    handle = buffer.memory.whole.new_empty(0, dtype=buffer.dtype)
    return handle.set_(nan, 0, buffer.shape, ONE_PLACE)


def slots_of(handle: Tensor) -> Slots:
    slots = hung_on(handle)
    if not isinstance(slots, Slots) or slots.buffer.shape != handle.shape:
        raise RuntimeError(_LOST)
    return slots


def count(handle: Tensor) -> int:
    return 0 if is_empty(handle) else slots_of(handle).size


def readable(handle: Tensor) -> Slots:
    """The handle's slots, all in one buffer."""
    slots = slots_of(handle)
    if slots.loose:
        buffer = slots.buffer.fork(slots.stored)
        for index, slot in enumerate(slots.loose, slots.stored):
            write(Slot(slot[0], slot[1]), UNCHANGED, buffer.memory, index, False)
        buffer.filled = slots.size
        slots = slots._replace(buffer=buffer, stored=slots.size, loose=())
        hang(slots, handle)
    return slots


def open_to(stream: Stream, k: Tensor, reads: bool) -> Slots:
    """The slots that an operator starts from. If there are none, k gives them their shape."""
    handle = stream.handle
    if is_empty(handle):
        return Slots(Buffer(k, shape_for(handle, k), handle.dtype == torch.int8), 0)
    slots = readable(handle)._replace(unread=0) if reads else slots_of(handle)
    if slots.untracked and stream.grad_enabled and not stream.requires_grad:
        raise RuntimeError(_UNTRACKED)
    # record_stream, which autograd calls too, cannot reach the memory behind a handle.
    if slots.buffer.cuda_stream != current_cuda_stream(slots.buffer.device):
        raise RuntimeError("all the layers that share a DepthStream must run on one CUDA stream")
    return slots


def claim(slots: Slots) -> bool:
    """Whether the next slot gets the next place in the buffer.

    A checkpoint's recomputation, or a fork, finds it taken. Most never read their slot, so it stays
    loose, and the buffer is copied only if one does.
    """
    buffer, stored, loose, _, _ = slots
    with _CLAIMING:
        taken = bool(loose) or buffer.filled > stored
        if not taken and not buffer.recomputed and private.in_backward():
            # A true recomputation finds the slot that the forward wrote.
            raise RuntimeError(REPLACED)
        if slots.size == buffer.shape[2]:
            raise ValueError(f"this DepthStream is full: its capacity is {buffer.shape[2]} slots")
        if not taken:
            buffer.filled = stored + 1
    return not taken


def longer(slots: Slots, loose: Tensor | None) -> Slots:
    """With one more slot: this loose one, or else the one in the place that was claimed."""
    if loose is None:
        return Slots(slots.buffer, slots.stored + 1, (), slots.unread + 1)
    return Slots(slots.buffer, slots.stored, (*slots.loose, loose), slots.unread + 1)


def append(slots: Slots, slot: Slot, by: Transform) -> tuple[Slots, Tensor | None]:
    """Returns one more slot, and if there is a norm, a copy of the key as it came."""
    memory = slots.buffer.memory if claim(slots) else None
    loose, raw = write(slot, by, memory, slots.stored, False)
    return longer(slots, loose), raw


def contents(handle: Tensor) -> tuple[Tensor, Tensor]:
    """The live slots, as depth_k and depth_v."""
    slots = readable(handle)
    return slots.buffer.memory.decoded(slots.stored, slots.buffer.dtype)

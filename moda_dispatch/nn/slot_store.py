"""The memory behind a `DepthStream`.

Autograd and the compiler see a *handle*: a tensor of shape [B, T, capacity, 2, Hkv, D] that stands
for the slots stacked, but has a single element of storage. The real slots hang on that storage, in
a buffer that successive handles share. What a handle stands for never changes, so operators on
handles are pure functions, which a checkpoint or a compiler may repeat, reorder or drop.

A stream with no slots has no shape yet. Its handle is an ordinary tensor of shape [0, capacity].
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moda_backends.copying import copy_rows
from moda_backends.protocol import MoDACall

_LOST = (
    "this DepthStream has lost its slots, because it was copied, cast, sliced, offloaded or moved "
    "to another device. Pass it from block to block as it is, with no activation offloading. In "
    "FSDP's mixed precision, set no output_dtype, and under autocast cast_forward_inputs=False."
)
_UNTRACKED = (
    "this DepthStream was written inside a reentrant checkpoint or another autograd.Function that "
    "does not track it, so its gradients would be lost. Give the checkpointed function the stream "
    "as a positional argument, return the new one directly, and let its input require a gradient."
)
REPLACED = (
    "a checkpoint replayed a layer on a DepthStream that is not the stream that the forward saw. "
    "Give the checkpointed function the stream as an argument, and return the new one."
)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _cuda_stream(memory: Tensor) -> int | None:
    return torch._C._cuda_getCurrentRawStream(memory.get_device()) if memory.is_cuda else None


@dataclass
class _Buffer:
    memory: Tensor  # [B, T, capacity, 2, Hkv, D]
    filled: int = 0
    from_replay: bool = field(default_factory=in_backward)

    def __post_init__(self) -> None:
        self.cuda_stream = _cuda_stream(self.memory)


@dataclass
class _Slots:
    buffer: _Buffer
    stored: int  # the first slots are in the buffer
    loose: tuple[Tensor, ...] = ()  # the rest found their places in it taken
    untracked: bool = False


def is_empty(handle: Tensor) -> bool:
    return handle.ndim == 2


def shape_for(handle: Tensor, k: Tensor) -> tuple[int, ...]:
    return (*k.shape[:2], handle.shape[1 if is_empty(handle) else 2], 2, *k.shape[2:])


def fake_handle(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty_strided(shape, [0] * len(shape))


def _handle(slots: _Slots, grad_enabled: bool) -> Tensor:
    # no_grad leaves forward-mode differentiation on; the forward of a Function turns both off.
    slots.untracked = not grad_enabled and not torch._C._is_fwd_grad_enabled()
    # NaN, so that using a handle as data cannot pass unnoticed.
    memory = slots.buffer.memory
    handle = memory.new_full((), math.nan).expand(memory.shape).detach()
    handle.untyped_storage().moda_slots = slots  # type: ignore[attr-defined]
    return handle


def _slots(handle: Tensor) -> _Slots:
    slots: _Slots | None = getattr(handle.untyped_storage(), "moda_slots", None)
    if slots is None or slots.buffer.memory.shape != handle.shape:
        raise RuntimeError(_LOST)
    return slots


def count(handle: Tensor) -> int:
    if is_empty(handle):
        return 0
    slots = _slots(handle)
    return slots.stored + len(slots.loose)


def _successor(handle: Tensor, grad_enabled: bool, requires_grad: bool) -> _Slots:
    slots = _slots(handle)
    if slots.untracked and grad_enabled and not requires_grad:
        raise RuntimeError(_UNTRACKED)
    # record_stream, which autograd calls too, cannot reach the memory behind a handle.
    if slots.buffer.cuda_stream != _cuda_stream(slots.buffer.memory):
        raise RuntimeError("all the layers that share a DepthStream must run on one CUDA stream")
    return replace(slots)


def renew(handle: Tensor, grad_enabled: bool, requires_grad: bool) -> Tensor:
    """Another handle for the same slots."""
    return _handle(_successor(handle, grad_enabled, requires_grad), grad_enabled)


def append(handle: Tensor, k: Tensor, v: Tensor, grad_enabled: bool, requires_grad: bool) -> Tensor:
    """A handle for one more slot."""
    if is_empty(handle):
        slots = _Slots(_Buffer(k.new_empty(shape_for(handle, k))), 0)
    else:
        slots = _successor(handle, grad_enabled, requires_grad)
    buffer = slots.buffer
    taken = bool(slots.loose) or buffer.filled > slots.stored
    if not taken and not buffer.from_replay and in_backward():
        raise RuntimeError(REPLACED)  # A true replay finds the slot that the forward wrote.
    if count(handle) == (capacity := buffer.memory.shape[2]):
        raise ValueError(f"this DepthStream is full: its capacity is {capacity} slots")
    k, v = k.detach(), v.detach()
    if taken:
        # A checkpoint's replay, or a fork. Most replays never read the slot, so the buffer is
        # copied only if one does.
        slots.loose += (torch.stack((k, v), 2),)
    else:
        # Through .data, because autograd may hold the earlier slots, which do not change.
        keys, values = buffer.memory.data.select(2, slots.stored).unbind(2)
        copy_rows(keys, k)
        copy_rows(values, v)
        buffer.filled = slots.stored = slots.stored + 1
    return _handle(slots, grad_enabled)


def contents(handle: Tensor) -> Tensor:
    """The live slots."""
    slots = _slots(handle)
    if slots.loose:
        memory, live = torch.empty_like(slots.buffer.memory), count(handle)
        memory[:, :, : slots.stored] = slots.buffer.memory[:, :, : slots.stored]
        torch.stack(slots.loose, 2, out=memory[:, :, slots.stored : live])
        slots.buffer, slots.stored, slots.loose = _Buffer(memory, live), live, ()
    return slots.buffer.memory[:, :, : slots.stored]


def keys_and_values(stacked: Tensor, first_token: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Views of a run of the tokens in [B, T, L, 2, Hkv, D], as depth_k and depth_v."""
    if tokens != stacked.shape[1]:
        stacked = stacked.narrow(1, first_token, tokens)
    keys, values = stacked.unbind(3)
    return keys, values


def with_slots(call: MoDACall, stacked: Tensor, first_token: int) -> MoDACall:
    keys, values = keys_and_values(stacked, first_token, call.q.shape[1])
    return call._replace(depth_k=keys, depth_v=values, current_depth=stacked.shape[2])

"""The two differentiable operators on a `DepthStream`'s handles.

Each returns a new handle, and saves it for its backward. So one gradient travels back down the
chain of handles: each attention adds to it, and each slot's writer takes its own share from it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moda_backends.core import wiring
from moda_backends.core.wiring import Backprop, Grads
from moda_backends.moda.call import (
    MoDABackend,
    MoDACall,
    all_results,
    refuse_backward,
)
from moda_backends.stream import attention, handles
from moda_backends.stream.attention import Attended
from moda_backends.stream.call import NEITHER, Choice, Pair, Slot, SlotShape, Stream, Transform
from moda_backends.stream.gradient import Gradient
from moda_backends.stream.handles import Slots


def stream_of(handle: Tensor) -> Stream:
    return Stream(handle, torch.is_grad_enabled(), handle.requires_grad)


def _received(handle: Tensor, receipt: Tensor | None) -> tuple[Slots, Gradient]:
    """What the handle stands for, and the gradient that its readers sent."""
    slots, gradient = handles.slots_of(handle), None
    buffer = slots.buffer
    if receipt is not None:
        gradient = buffer.mailbox.collect(receipt, slots.size, not buffer.recomputed)
    if gradient is not None and gradient.slots != slots.size:
        raise RuntimeError(handles.REPLACED)
    return slots, gradient or Gradient(buffer.shape, handle.dtype, handle.device, slots.size)


class _OnHandles(wiring.Operator):
    """The first two records are a `Stream` and a `SlotShape`, and one result is the new handle."""

    tags = (torch.Tag.cudagraph_unsafe,)  # The compiler's CUDA graphs would copy a handle.
    kept_results = slice(None)
    handle_place: int

    def gradients(self, *args: Any, **kwargs: Any) -> tuple[Gradient, Grads]:
        """From the new handle's `Slots` and `Gradient`, a `Backprop` and the other records: the
        gradient of the slots that came in, and those of the other inputs.
        """
        raise NotImplementedError

    def backward(self, backprop: Backprop, _: Stream, *records: Any) -> Grads:
        handle, receipt = backprop.results[self.handle_place], backprop.dresults[self.handle_place]
        slots, later = _received(handle, receipt)
        gradient, grads = self.gradients(slots, later, backprop, *records)
        if "handle" in backprop.wanted:
            grads["handle"] = slots.buffer.mailbox.send(gradient, handle, slots.backward_id)
        return grads

    def _without_handle(self, ctx: Any, stream: Stream, appends: bool) -> tuple[Any, ...]:
        ctx.slots = handles.count(stream.handle) + appends if ctx.eager else None
        return None, *stream[1:]

    def differentiate(self, ctx: Any, backprop: Backprop, *records: Any) -> Grads:
        if torch.is_grad_enabled():
            raise NotImplementedError("a DepthStream has no second derivative: drop create_graph")
        if ctx.slots is not None and not torch.compiler.is_compiling():
            if ctx.slots != handles.count(backprop.results[self.handle_place]):
                raise RuntimeError(handles.REPLACED)
        return super().differentiate(ctx, backprop, *records)


def _empty_like(**tensors: Tensor | None) -> Grads:
    return {name: x.new_empty(x.shape) for name, x in tensors.items() if x is not None}


class _Append(_OnHandles):
    """Returns the handle and, for a norm's backward, a copy of the key without its value."""

    records = (Stream, SlotShape, Transform, Slot)
    handle_place = 0

    def forward(self, stream: Stream, shape: SlotShape, by: Transform, slot: Slot) -> Any:
        slots = handles.opened(stream, slot.k, shape, reads=False)
        raw_k = [] if by.weight is None else [slot.k.new_empty(shape[:4])]
        halves = Pair(*slot.k.unbind(2)) if slot.stacked else Pair(slot.k, slot.v)
        return handles.handle_for(slots.appended(halves, by, *raw_k), stream), *raw_k

    def empty_results(self, stream: Stream, shape: SlotShape, by: Transform, slot: Slot) -> Any:
        raw_k = [] if by.weight is None else [slot.k.new_empty(shape[:4])]
        return slot.k.new_empty(handles.shape_after(stream.handle, shape)), *raw_k

    def keep(self, ctx: Any, stream: Stream, shape: SlotShape, by: Transform, slot: Slot) -> Any:
        return self._without_handle(ctx, stream, True), shape, by, (None, None, slot.stacked)

    def gradients(
        self, slots: Slots, later: Gradient, backprop: Backprop, _: SlotShape, by: Transform,
        slot: Slot,
    ) -> tuple[Gradient, Grads]:  # fmt: skip
        raw_k = None if by.weight is None else backprop.results[1]
        below_is_next = slots.unread > 1 and "handle" in backprop.wanted
        return later.of_last_slot(by, raw_k, NEITHER, slot.stacked, below_is_next)

    def empty_grads(
        self, backprop: Backprop, _: Stream, shape: SlotShape, by: Transform, slot: Slot
    ) -> Grads:
        k, v = shape.empty(handle := backprop.results[0])
        k = torch.stack((k, v), 2) if slot.stacked else k
        return _empty_like(handle=handle, k=k, v=v, weight=by.weight)


append = _Append("stream_append")


class Attend(_OnHandles):
    """Returns out, lse, the handle, and what `Attended.made` lists.

    k and v may have earlier tokens than the slot that it appends, but then there is no backward.
    """

    records = (Stream, SlotShape, Choice, Transform, MoDACall)
    handle_place = 2

    def __init__(self, backends: Mapping[str, MoDABackend]) -> None:
        self.backends = backends
        super().__init__("stream_attention")

    def forward(
        self, stream: Stream, shape: SlotShape, choice: Choice, by: Transform, call: MoDACall
    ) -> Any:
        slots = handles.opened(stream, call.k, shape, True, choice.first_token)
        passes = self.backends[choice.backend]._passes
        out, lse, slots, made = attention.forward(slots, call, choice, by, passes)
        return out, lse, handles.handle_for(slots, stream), *made

    def empty_results(
        self, stream: Stream, shape: SlotShape, choice: Choice, by: Transform, call: MoDACall
    ) -> Any:
        handle = call.q.new_empty(handles.shape_after(stream.handle, shape))
        q = [] if choice.for_q(by).does_nothing else [call.q.new_empty(call.q.shape)]
        copies = choice.appends and handles.in_eight_bits(handle) and call.k.shape == shape[:4]
        k = [] if choice.appends or by.does_nothing else [call.k.new_empty(call.k.shape)]
        out, lse, *gated = all_results(call)
        return out, lse, handle, *gated, *q, *(shape.empty(call.k) if copies else k)

    def keep(
        self, ctx: Any, stream: Stream, shape: SlotShape, choice: Choice, by: Transform, call: Any
    ) -> Any:
        # The results have them transformed. Only a norm needs them as they were.
        if choice.q_weight is None and by.cos is not None:
            call = call._replace(q=None)
        if choice.appends:
            call = call._replace(k=None if by.weight is None else call.k, v=None)
        elif by.weight is None and by.cos is not None:
            call = call._replace(k=None)
        return self._without_handle(ctx, stream, choice.appends), shape, choice, by, call

    def flops(
        self, backprop: Backprop | None, stream: Stream, shape: SlotShape, choice: Choice,
        _: Transform, call: MoDACall,
    ) -> int:  # fmt: skip
        handle = stream.handle if backprop is None else backprop.results[2]
        if backprop is not None:  # `keep` may have dropped q, k and v.
            out = backprop.results[0]
            call = call._replace(q=out.new_empty((*out.shape[:3], shape.dim), device="meta"))
            v = out if choice.appends else call.v
            call = call._replace(k=v if call.k is None else call.k, v=v)
        if handle.is_meta or call.v.is_meta or type(handle) is not Tensor:
            counts = [0, max(len(handle) - 1, 0)]  # A fake handle has no slots: take the mean.
        else:
            counts = [handles.count(handle) - (backprop is not None and choice.appends)]
        each = [call._replace(current_depth=x).flops(backprop is not None) for x in counts]
        return sum(each) // len(each)

    def gradients(
        self, slots: Slots, later: Gradient, backprop: Backprop, shape: SlotShape, choice: Choice,
        by: Transform, given: MoDACall,
    ) -> tuple[Gradient, Grads]:  # fmt: skip
        refuse_backward(given)
        (out, lse, _, *made), dout = backprop.results, backprop.dresults[0]
        return attention.backward(
            *(Attended(out, lse, slots, made), dout, later, "handle" in backprop.wanted),
            *(given, choice, by, self.backends[choice.backend]._passes),
        )

    def empty_grads(
        self, backprop: Backprop, _: Stream, shape: SlotShape, choice: Choice, by: Transform,
        call: MoDACall,
    ) -> Grads:  # fmt: skip
        out, _lse, handle, *_more = backprop.results
        k, v = shape.empty(out) if choice.appends else (call.k, call.v)
        k = v if k is None else k  # A rotated key has its value's shape.
        given = {name: x for name, x in call._asdict().items() if name in backprop.wanted}
        given |= {"q": out.new_empty((*out.shape[:3], shape.dim)), "k": k, "v": v}
        return _empty_like(**given, handle=handle, weight=by.weight, q_weight=choice.q_weight)


def _copies(slots: Slots) -> list[Tensor]:
    """Contiguous, as they must be to go to another process."""
    halves = slots.buffer.memory.decoded(slots.size, slots.buffer.shape, slots.buffer.dtype)
    return [x.clone(memory_format=torch.contiguous_format) for x in halves]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, stream: Stream, slots: Slots) -> tuple[Tensor, ...]:
        ctx.save_for_backward(handle := handles.handle_for(slots, stream))
        ctx.set_materialize_grads(False)
        return *_copies(slots), handle

    @staticmethod
    def backward(ctx: Any, dkeys: Tensor, dvalues: Tensor, receipt: Tensor) -> Any:
        slots, later = _received(handle := ctx.saved_tensors[0], receipt)
        total = later.empty(slots.size)
        for target, part in zip(later.halves(total), (dkeys, dvalues), strict=True):
            target[...] = 0 if part is None else part
        gradient = wiring.run_on(total.device, later.plus, total)
        return slots.buffer.mailbox.send(gradient, handle, slots.backward_id), None, None


def read(handle: Tensor) -> Any:
    """Returns copies of the keys and of the values, and the handle to go on with."""
    stream = stream_of(handle)
    slots = handles.opened(stream, handle, handles.slots_of(handle).buffer.shape, reads=True)
    if stream.grad_enabled and stream.requires_grad:
        return _Read.apply(handle, stream, slots)
    return *_copies(slots), handle

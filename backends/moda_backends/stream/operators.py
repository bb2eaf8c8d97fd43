"""Differentiable operators on a `DepthStream`'s handles.

Every operator returns a new handle, so one gradient travels back down the chain: each attention
adds to it, and each slot's writer takes its own share from it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moda_backends.core import private, wiring
from moda_backends.core.wiring import Backprop, Grads
from moda_backends.moda.call import MoDABackend, MoDACall, Upstream, empty_results
from moda_backends.stream import attention, lazy, offloading, store
from moda_backends.stream.attention import Reading, Visit
from moda_backends.stream.call import UNCHANGED, Choice, Pair, QueryNorm, Slot, Stream, Transform
from moda_backends.stream.gradient import Gradient

_TRACED = wiring.Operator._gradients
_UNTRACED = private.never_compiled(lambda *args: _TRACED(*args))


def stream_of(handle: Tensor) -> Stream:
    return Stream(handle, torch.is_grad_enabled(), handle.requires_grad)


class _OnHandles(wiring.Operator):
    """One result is a handle. `gradients` is the backward, with that one's as a `Gradient`."""

    tags = store.TAGS
    refuses_in_second_backward = False
    handle_place: int  # among the results

    def gradients(self, *args: Any, **kwargs: Any) -> tuple[Gradient | None, Grads]:
        raise NotImplementedError

    def backward(self, backprop: Backprop, *records: Any) -> Grads:
        gradient, grads = self.gradients(backprop, *records)
        if gradient is not None and "handle" in backprop.wanted:
            grads["handle"] = lazy.token_for(gradient)
        return grads

    def _empty_grads(self, backprop: Backprop, shape: Any, stacked: bool, **more: Any) -> Grads:
        like, (batch, tokens, _, _, heads, dim) = backprop.dresults[0], shape
        slot = (batch, tokens, *[2] * stacked, heads, dim)
        grads = {"handle": lazy.fake_token(like, shape)}
        grads |= {"k": like.new_empty(slot), "v": like.new_empty(slot)}
        return grads | {name: x.new_empty(x.shape) for name, x in more.items() if x is not None}

    def _note(self, ctx: Any, handle: Tensor) -> None:
        ctx.from_empty = store.is_empty(handle)
        if not ctx.eager and not ctx.from_empty:
            lazy.unwrap_on_leaving(handle)

    def _gradients(self, *args: Any) -> Any:
        """Compiled autograd cannot trace what hangs on a storage."""
        watched = torch.compiler.is_dynamo_compiling() or private.in_compiled_autograd()
        return (_UNTRACED if watched else _TRACED)(self, *args)

    def differentiate(self, ctx: Any, backprop: Backprop, *records: Any) -> Grads:
        if torch.is_grad_enabled():
            raise NotImplementedError("a DepthStream has no second derivative: drop create_graph")
        if ctx.from_empty:  # which has no gradient, though a checkpoint may ask for one
            backprop = backprop._replace(wanted=[x for x in backprop.wanted if x != "handle"])
        grads: Grads
        others = list(backprop.dresults)
        total = others.pop(self.handle_place)
        plain = () if isinstance(total, lazy.LazyGradient) else (total,)
        if ctx.eager and wiring.is_eager((records[0].handle, *others, *plain, *backprop.results)):
            device = backprop.dresults[0].device
            gradient, grads = wiring.run_on(device, self.gradients, backprop, *records)
            grads["handle"] = gradient
        else:
            others.insert(self.handle_place, None if total is None else lazy.into_operator(total))
            grads = super().differentiate(ctx, backprop._replace(dresults=others), *records)
        whole: Any = lazy.for_autograd(grads["handle"]) if "handle" in backprop.wanted else None
        return grads | {"handle": whole}


class _Append(_OnHandles):
    """Returns the handle and, for a norm's backward, a copy of the key without its value."""

    records = (Stream, Transform, Slot)
    handle_place, kept_results = 0, slice(1, 2)

    def forward(self, stream: Stream, by: Transform, slot: Slot) -> tuple[Tensor, ...]:
        slots, raw = store.append(store.open_to(stream, slot.k, False), slot, by)
        offloading.wrap_hooks()
        handle = store.handle_for(slots, stream.grad_enabled)
        return (handle,) if raw is None else (handle, raw)

    def empty_results(self, stream: Stream, by: Transform, slot: Slot) -> tuple[Tensor, ...]:
        shape = store.shape_for(stream.handle, slot.k)
        raw = () if by.weight is None else (slot.k.new_empty(*shape[:2], *shape[4:]),)
        return store.fake_handle(slot.k, shape), *raw

    def keep(self, ctx: Any, stream: Stream, by: Transform, slot: Slot) -> tuple[Any, ...]:
        self._note(ctx, stream.handle)
        if ctx.eager and not ctx.from_empty:  # Saved-tensor hooks see one element.
            stream = stream._replace(handle=stream.handle.as_strided((), ()))
        return stream, by, (None, None, slot.stacked)

    def gradients(
        self, backprop: Backprop, stream: Stream, by: Transform, slot: Slot
    ) -> tuple[Gradient, Grads]:
        index = unread = 0
        if not store.is_empty(stream.handle):
            below = store.kept_by(stream.handle)
            index, unread = below.size, below.unread
        below_is_next = unread > 0 and "handle" in backprop.wanted
        slot = slot._replace(k=backprop.results[0]) if backprop.results else slot
        return lazy.opened(backprop.dresults[0]).of_slot(index, below_is_next, slot, by)

    def empty_grads(self, backprop: Backprop, _: Stream, by: Transform, slot: Slot) -> Grads:
        shape = backprop.dresults[0].shape
        return self._empty_grads(backprop, shape, slot.stacked, weight=by.weight)


append = _Append("stream_write_slot")


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor) -> tuple[Tensor, ...]:
        ctx.shape = handle.shape
        # Contiguous, as they must be to go to another process.
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in store.contents(handle))

    @staticmethod
    def backward(ctx: Any, dkeys: Tensor, dvalues: Tensor) -> Tensor:
        total, slots = dkeys.new_zeros(ctx.shape), dkeys.shape[2]
        total[:, :, :slots, 0], total[:, :, :slots, 1] = dkeys, dvalues
        return total


@private.never_compiled  # Its shape is not known to the compiler.
def read(handle: Tensor) -> tuple[Tensor, Tensor]:
    store.open_to(stream_of(handle), handle, reads=True)
    keys, values = _Read.apply(handle)
    return keys, values


class Attend(_OnHandles):
    """Returns out, lse, a one-byte *ticket* for its backward, and the handle to go on with."""

    records = (Stream, Choice, Transform, QueryNorm, MoDACall)
    handle_place, kept_results = 3, slice(3)

    def __init__(self, backends: Mapping[str, MoDABackend]) -> None:
        self.backends = backends
        super().__init__("stream_attend")

    def forward(
        self, stream: Stream, choice: Choice, by: Transform, norm: QueryNorm, call: MoDACall
    ) -> tuple[Tensor, ...]:
        slots = store.open_to(stream, call.k, reads=True)
        memory, passes = slots.buffer.memory, self.backends[choice.backend]._passes
        has_room = choice.writes and store.claim(slots)
        out, lse, own, q = attention.FORWARD[passes.all_ours](
            call, memory, slots.stored, has_room, choice, by, _for_queries(by, norm), passes
        )
        visit = Visit(memory, Reading(slots.stored, own, q))
        ticket = store.hang(visit, call.q.new_empty((), dtype=torch.uint8))
        offloading.wrap_hooks()
        after = store.longer(slots, None if has_room else own) if choice.writes else slots
        return out, lse, ticket, store.handle_for(after, stream.grad_enabled)

    def empty_results(self, stream: Stream, choice: Choice, *rest: Any) -> tuple[Tensor, ...]:
        call = rest[-1]
        handle = store.fake_handle(call.q, _shape(stream, choice, call))
        return *empty_results(call), call.q.new_empty((), dtype=torch.uint8), handle

    def keep(
        self, ctx: Any, stream: Stream, choice: Choice, by: Transform, norm: QueryNorm, call: Any
    ) -> tuple[Any, ...]:
        ctx.shape, ctx.slots = _shape(stream, choice, call), None
        self._note(ctx, stream.handle)
        if ctx.eager and not ctx.from_empty:
            ctx.slots = store.count(stream.handle)
        if choice.writes:  # The ticket has them transformed. Only a norm needs them as they were.
            q = None if norm.q_weight is None and by.cos is not None else call.q
            call = call._replace(q=q, k=None if by.weight is None else call.k, v=None)
        return (None, *stream[1:]), choice, by, norm, call

    def flops(self, backprop: Backprop | None, stream: Stream, choice: Choice, *rest: Any) -> int:
        call, handle = rest[-1], stream.handle
        if backprop is not None:  # which may have been spared q, k and v
            out = backprop.results[0]
            k = out if choice.writes else call.k
            call = call._replace(q=out, k=k, v=k)
        if not call.q.is_meta and type(call.q) is Tensor:
            slots = store.count(handle) if backprop is None else store.kept_by(handle).reading.slots
            return int(call._replace(current_depth=slots).flops(backprop is not None))
        # A handle with no memory shows only its capacity. On average, a layer sees half of it.
        capacity = handle.shape[1 if store.is_empty(handle) else 2]
        ends = (call._replace(current_depth=slots) for slots in (0, max(capacity - 1, 0)))
        return int(sum(each.flops(backprop is not None) for each in ends) // 2)

    def differentiate(self, ctx: Any, backprop: Backprop, stream: Stream, *rest: Any) -> Grads:
        ticket = backprop.results[2]
        if ctx.slots is not None and ctx.slots != store.kept_by(ticket).reading.slots:
            raise RuntimeError(store.REPLACED)
        # The backward takes only a shape from its handle.
        stream = stream._replace(handle=ticket.expand(ctx.shape))
        return super().differentiate(ctx, backprop, stream, *rest)

    def gradients(
        self, backprop: Backprop, stream: Stream, choice: Choice, by: Transform, norm: QueryNorm,
        given: MoDACall,
    ) -> tuple[Gradient | None, Grads]:  # fmt: skip
        (out, lse, ticket), (dout, *_others, total) = backprop.results, backprop.dresults
        visit, passes = store.kept_by(ticket), self.backends[choice.backend]._passes
        later = Gradient.zero(stream.handle.shape, dout) if total is None else lazy.opened(total)
        gradient, grads = attention.backward(
            *(Upstream(out, lse, dout, None), given, visit, choice, _for_queries(by, norm), passes),
            later if "handle" in backprop.wanted else None,
        )
        if choice.writes:  # Its own slot gets nothing from its depth part.
            extra = Pair(grads["k"], grads["v"])
            grads |= later.of_slot(visit.reading.slots, False, Slot(given.k, None), by, extra)[1]
        return gradient, grads

    def empty_grads(
        self, backprop: Backprop, stream: Stream, choice: Choice, by: Transform, norm: QueryNorm,
        call: MoDACall,
    ) -> Grads:  # fmt: skip
        more = {"weight": by.weight, "q_weight": norm.q_weight, "depth_bias": call.depth_bias}
        more |= {"q": backprop.dresults[0], "sinks": call.sinks}
        more |= {} if choice.writes else {"k": call.k, "v": call.v}
        return self._empty_grads(backprop, stream.handle.shape, False, **more)


def step(
    handle: Tensor, call: MoDACall, backend: MoDABackend, slot: Slot
) -> tuple[Tensor, Tensor] | None:
    """`Attend`, then `append`, if it needs no operator around it. Returns (out, the new handle).

    Generation is bound by the host, and this spares it a handle and a ticket in each layer.
    """
    if wiring.is_differentiated() or not wiring.is_eager((*call, handle, slot.k, slot.v)):
        return None
    result: tuple[Tensor, Tensor] = wiring.run_on(call.q.device, _step, handle, call, backend, slot)
    return result


def _step(
    handle: Tensor, call: MoDACall, backend: MoDABackend, slot: Slot
) -> tuple[Tensor, Tensor]:
    slots, passes = store.open_to(stream_of(handle), slot.k, reads=True), backend._passes
    where = slots.buffer.memory, Reading(slots.stored), Choice(backend.name, 0, False)
    out, _ = passes.forward(attention.whole_call(call, *where, passes))
    offloading.wrap_hooks()
    return out, store.handle_for(store.append(slots, slot, UNCHANGED)[0], False)


def _for_queries(by: Transform, norm: QueryNorm) -> Transform:
    return Transform(norm.q_weight, by.cos, by.sin, norm.q_eps)


def _shape(stream: Stream, choice: Choice, call: MoDACall) -> tuple[int, ...]:
    return store.shape_for(stream.handle, call.k) if choice.writes else stream.handle.shape

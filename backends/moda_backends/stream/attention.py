"""One attention over a stream's slots, on any backend's passes."""

import weakref
from typing import NamedTuple

from torch import Tensor

from moda_backends.core.wiring import Grads
from moda_backends.moda.call import DepthGrads, Entry, MoDACall, Passes, Upstream, per_head_grads
from moda_backends.norm_rope.operator import NormRopeCall
from moda_backends.stream import buffer
from moda_backends.stream.buffer import Memory
from moda_backends.stream.call import Choice, Slot, Transform
from moda_backends.stream.gradient import Gradient
from moda_backends.triton_common.launch_cache import cached


class Reading(NamedTuple):
    """What an attention read besides its call, which its backward reads again."""

    slots: int
    own: Tensor | None = None  # the slot that it wrote, unless the memory has that unrounded
    q: Tensor | None = None  # if the operator transformed it


class Visit(NamedTuple):
    memory: Memory
    reading: Reading


def _on_depth_kernel(call: MoDACall, passes: Passes) -> bool:
    return passes.depth_kernel and call.depth_chunk == 1


def whole_call(
    call: MoDACall, memory: Memory, reading: Reading, choice: Choice, passes: Passes
) -> MoDACall:
    (slots, own, q), (_, keys, values, in_eight_bits) = reading, memory
    q, k, v = call.q if q is None else q, call.k, call.v
    if choice.writes:
        k, v = (memory.whole.select(0, slots) if own is None else own).unbind()
    if not slots:
        return call._replace(q=q, k=k, v=v)
    if in_eight_bits and not _on_depth_kernel(call, passes):
        keys, values = memory.decoded(slots, q.dtype)
    if (tokens := q.shape[1]) != keys.shape[1]:
        keys, values = (x.narrow(1, choice.first_token, tokens) for x in (keys, values))
    return call._replace(q=q, k=k, v=v, depth_k=keys, depth_v=values, current_depth=slots)


def _forward(
    call: MoDACall, memory: Memory, slots: int, has_room: bool, choice: Choice, by: Transform,
    q_by: Transform, passes: Passes,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    own = q = None
    if choice.writes:
        own, _ = buffer.write(Slot(call.k, call.v), by, memory if has_room else None, slots, True)
    if not q_by.does_nothing:
        from moda_backends.norm_rope import launchers

        (q,) = launchers.forward(NormRopeCall(call.q, *q_by))
    return *passes.forward(whole_call(call, memory, Reading(slots, own, q), choice, passes)), own, q


def _backward(
    upstream: Upstream, given: MoDACall, memory: Memory, reading: Reading, choice: Choice,
    q_by: Transform, passes: Passes, entry: Entry | None, total: Tensor | None,
) -> Grads:  # fmt: skip
    """The slots' gradients go to `entry` or `total`, if there is one."""
    call = whole_call(given, memory, reading, choice, passes)
    run = slice(choice.first_token, choice.first_token + call.q.shape[1])
    if entry is not None and call.q.shape[1] != memory.depth_k.shape[1]:
        entry.vectors.narrow(2, 2 * entry.place, 2).zero_()
        entry.coefficients.narrow(2, entry.place * entry.width, entry.width).zero_()
        parts = entry.vectors[:, run], entry.coefficients[:, run]
        entry = entry._replace(vectors=parts[0], coefficients=parts[1])
    keys, values = (None, None) if total is None else total[:, run].unbind(3)
    grads = per_head_grads(call)
    more_dq: list[Tensor] | None = None if reading.q is None else []
    targets = DepthGrads(keys, values, grads.get("depth_bias"), entry, more_dq, grads.get("sinks"))
    grads["q"], grads["k"], grads["v"] = passes.backward(call, upstream, targets)
    if more_dq is not None:
        from moda_backends.norm_rope import launchers

        of_q = launchers.backward(NormRopeCall(given.q, *q_by), grads["q"], *more_dq)
        grads["q"] = of_q["x"]
        if q_by.weight is not None:
            grads["q_weight"] = of_q["weight"]
    return grads


# If all the kernels are ours, the launch cache can repeat a whole pass. By `Passes.all_ours`:
FORWARD = {False: _forward, True: cached(_forward)}
_BACKWARD = {False: _backward, True: cached(_backward)}


def backward(
    upstream: Upstream, given: MoDACall, visit: Visit, choice: Choice, q_by: Transform,
    passes: Passes, gradient: Gradient | None,
) -> tuple[Gradient | None, Grads]:  # fmt: skip
    """Adds the slots' gradients to the later layers' `gradient`, unless that is None."""
    (memory, reading), out = visit, upstream.out
    entry = total = None
    if gradient is None or not out.numel():
        pass
    elif _on_depth_kernel(given, passes):
        gradient, entry = gradient.with_entry(out, reading.slots, given.scale)
    else:
        batch, tokens, _, *rest = gradient.shape
        allocate = out.new_empty if out.shape[1] == tokens else out.new_zeros
        total = allocate(batch, tokens, reading.slots, *rest)
    run = _BACKWARD[passes.all_ours]
    grads = run(upstream, given, memory, reading, choice, q_by, passes, entry, total)
    if gradient is not None:
        gradient = gradient.settled_if_full() if total is None else gradient.plus(total)
        gradient = gradient._replace(memory=weakref.ref(memory.whole))
    return gradient, grads

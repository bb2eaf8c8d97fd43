"""The two passes of one attention over a stream's slots, on any backend."""

from typing import Any, NamedTuple

from torch import Tensor

from moda_backends.core.wiring import Grads
from moda_backends.moda import eight_bit
from moda_backends.moda.call import Entry, MoDACall, Passes, Upstream, depth_grads, per_head_grads
from moda_backends.moda.operator import partial_grads
from moda_backends.norm_rope.operator import NormRopeCall
from moda_backends.stream.buffer import write
from moda_backends.stream.call import NEITHER, Choice, Pair, Transform
from moda_backends.stream.gradient import Gradient
from moda_backends.stream.handles import Buffer, Slots
from moda_backends.stream.tiles import FEW_SLOTS
from moda_backends.triton_common.launch_cache import cached


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor
    slots: Slots  # to go on with
    # For the backward: a gate's two; q if it was transformed; and k likewise, or k and v if their
    # slot rounds them.
    made: list[Tensor]


def _on_depth_kernel(call: MoDACall, passes: Passes) -> bool:
    return passes.depth_kernel and call.depth_chunk == 1


def _with_slots(
    call: MoDACall, buffer: Buffer, count: int, first: int | None, passes: Passes
) -> MoDACall:
    if not count:
        return call
    keys, values = buffer.memory
    if eight_bit.holds(buffer.memory) and not _on_depth_kernel(call, passes):
        keys, values = buffer.memory.decoded(count, buffer.shape, buffer.dtype)
    if first is not None:
        keys, values = (x.narrow(1, first, call.q.shape[1]) for x in (keys, values))
    return call._replace(depth_k=keys, depth_v=values, current_depth=count)


def _transformed(x: Tensor, by: Transform) -> Tensor:
    from moda_backends.norm_rope import launchers

    return launchers.forward(NormRopeCall(x, *by))[0]


def _forward(
    call: MoDACall, exact: Pair, rounded: Pair, by: Transform, q_by: Transform, passes: Passes
) -> tuple[Tensor, ...]:
    """Given an `exact` place, k and v go there first. Returns out, lse and what it transformed."""
    made: list[Tensor] = []
    fields: dict[str, Any] = {}
    if not q_by.does_nothing:
        made.append(fields.setdefault("q", _transformed(call.q, q_by)))
    if exact.k is not None:
        write(Pair(call.k, call.v), by, exact, None if rounded.k is None else rounded)
        fields.update(k=exact.k, v=exact.v)
    elif not by.does_nothing:
        made.append(fields.setdefault("k", _transformed(call.k, by)))
    return *passes.forward(call._replace(**fields) if fields else call), *made


def _has_few_plain_slots(call: MoDACall) -> bool:
    is_plain = call.depth_bias is None and call.softcap is None and not eight_bit.holds(call)
    is_plain = is_plain and call.depth_gate is None and call.dropout_p is None
    return is_plain and call.current_depth * (call.q.shape[2] // call.v.shape[2]) <= FEW_SLOTS


def _backward(
    call: MoDACall, upstream: Upstream, of_q: NormRopeCall, passes: Passes, entry: Entry | None,
    dense: Pair,
) -> Grads:  # fmt: skip
    """The slots' gradients go to `entry` or `dense`, unless both are None."""
    grads = per_head_grads(call)
    targets = depth_grads(grads, dense.k, dense.v, entry)
    if of_q.weight is None and of_q.cos is None:
        return grads | dict(zip("qkv", passes.backward(call, upstream, targets), strict=True))
    from moda_backends.norm_rope import launchers as norm_rope
    from moda_backends.stream import launchers

    if entry is not None and _has_few_plain_slots(call):
        sequence = call._replace(depth_k=None, depth_v=None, current_depth=0)
        dq, grads["k"], grads["v"] = passes.backward(sequence, upstream, targets)
        of_x = launchers.few_slots_backward(call, upstream, dq, of_q, entry)
    else:
        more: list[Tensor] = []
        dq, grads["k"], grads["v"] = passes.backward(call, upstream, targets._replace(more_dq=more))
        of_x = norm_rope.backward(of_q, dq, *more)
    grads["q"] = of_x["x"]
    return grads if of_q.weight is None else grads | {"q_weight": of_x["weight"]}


# If all the kernels are ours, the launch cache can repeat a whole pass.
_cached_forward, _cached_backward = cached(_forward), cached(_backward)


def forward(
    slots: Slots, call: MoDACall, choice: Choice, by: Transform, passes: Passes
) -> Attended:
    buffer, tokens, exact, rounded, kept = slots.buffer, call.q.shape[1], None, None, []
    call = _with_slots(call, buffer, slots.size, choice.first_token, passes)
    if choice.appends and (earlier := call.k.shape[1] - tokens):
        newest = Pair(call.k.narrow(1, earlier, tokens), call.v.narrow(1, earlier, tokens))
        slots = slots.appended(newest, by)
    elif choice.appends:  # Attention reads its keys from the slot, so they are kept only once.
        exact, rounded = slots.claim()
        loose = None if exact or rounded else buffer.shape.empty(call.k)
        exact, slots = exact or loose or buffer.shape.empty(call.k), slots.longer(loose)
        if eight_bit.holds(buffer.memory):
            kept = [*exact]
    # In decoding the keys grow, so only a pass's parts ever repeat.
    run = _cached_forward if passes.all_ours and tokens > 1 else _forward
    q_by = choice.for_q(by)
    out, lse, *made = run(call, exact or NEITHER, rounded or NEITHER, by, q_by, passes)
    # A compiled graph may reuse its results' memory, so they cannot be a loose slot too.
    kept = [x.clone() for x in kept] if slots.loose else kept
    return Attended(out, lse, slots, made + kept)


def _for_run(entry: Entry, first: int, tokens: int) -> Entry:
    """The part of an entry for these tokens. The other tokens' part is zeros."""
    vectors, coefficients, place, width = entry
    vectors.narrow(2, 2 * place, 2).zero_()
    coefficients.narrow(2, place * width, width).zero_()
    run = slice(first, first + tokens)
    return Entry(vectors[:, run], coefficients[:, run], place, width)


def backward(
    attended: Attended, dout: Tensor, later: Gradient, wants_slots: bool, given: MoDACall,
    choice: Choice, by: Transform, passes: Passes,
) -> tuple[Gradient, Grads]:  # fmt: skip
    """From the gradient of the slots that went on, that of those that came in, and the rest."""
    (out, lse, slots, made), q_by, first = attended, choice.for_q(by), choice.first_token
    gated, made = (made[:2], made[2:]) if given.keeps_gated else ([], made)
    memory, count, tokens = slots.buffer.memory, slots.size - choice.appends, out.shape[1]
    k, v = given.k, given.v
    if choice.appends:
        k, v = made[-2:] if eight_bit.holds(memory) else (slots.loose or [memory.slot(count)])[-1]
    elif not by.does_nothing:
        k = made[-1]
    call = given._replace(q=given.q if q_by.does_nothing else made[0], k=k, v=v)
    call = _with_slots(call, slots.buffer, count, first, passes)

    gradient, entry, total, dense = later.first(count), None, None, NEITHER
    if wants_slots and out.numel() and _on_depth_kernel(call, passes):
        gradient, entry = gradient.with_entry(out, call.scale, slots.readers)
        entry = entry if first is None else _for_run(entry, first, tokens)
    elif wants_slots and out.numel():
        total = gradient.empty(count) if first is None else gradient.empty(count).zero_()
        dense = gradient.halves(total.narrow(1, first or 0, tokens))
    run, of_q = _cached_backward if passes.all_ours else _backward, NormRopeCall(given.q, *q_by)
    upstream = Upstream(out, lse, dout, None, *gated)
    grads = run(call, upstream, of_q, passes, entry, dense)
    gradient = gradient.settled_if_full() if total is None else gradient.plus(total)
    if choice.appends:  # A layer does not read its own slot, so `later` has all of that gradient.
        grads |= later.of_last_slot(by, given.k, Pair(grads["k"], grads["v"]), False, False)[1]
    elif not by.does_nothing:
        from moda_backends.norm_rope import launchers as norm_rope

        grads |= norm_rope.backward(NormRopeCall(given.k, *by), grads["k"])
        grads["k"] = grads.pop("x")
    return gradient, grads | partial_grads(given, upstream)

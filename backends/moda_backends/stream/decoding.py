"""A step of eager decoding in one launch, where the general path takes six.

There the GPU waits for the host, so it does not matter that one program reads all of a head's keys.
"""

import operator

import torch
from torch import Tensor

from moda_backends.core import wiring
from moda_backends.core.tensors import is_capturing
from moda_backends.moda.call import MoDACall
from moda_backends.stream import handles, operators
from moda_backends.stream.call import SlotShape
from moda_backends.triton_common.tiles import MIN_TILE

MOST_KEYS = 8192  # One program reads these in less time than the host takes over a layer.
_TAKEN = ("kv_start", "key_mask", "depth_bias", "depth_gate")
_OTHERS = [x for x in ("cu_seqlens_q", "kv_end", *MoDACall._field_defaults) if x not in _TAKEN]
_small, _others = operator.attrgetter(*_TAKEN), operator.attrgetter(*_OTHERS)


def _suits(handle: Tensor, call: MoDACall) -> bool:
    (batch, tokens, heads, _), (_, keys, kv_heads, _) = call.q.shape, call.v.shape
    if torch.compiler.is_compiling() or tokens != 1 or wiring.is_differentiated():
        return False
    if handle.requires_grad or handles.in_eight_bits(handle) or set(_others(call)) != {None}:
        return False
    fits = batch and 0 < keys <= MOST_KEYS and 0 < heads <= MIN_TILE * kv_heads
    return bool(fits) and wiring.is_eager((*call[:3], *_small(call))) and not is_capturing(call.q)


def attend(handle: Tensor, call: MoDACall, appends: bool) -> tuple[Tensor, Tensor] | None:
    """For a call that `triton` can run. Returns out and the handle, or None to leave it alone."""
    if not _suits(handle, call):
        return None
    q, k, v = call[:3]
    stream, (batch, keys, heads, dim) = operators.stream_of(handle), k.shape
    slots = handles.opened(stream, k, SlotShape(batch, 1, heads, dim, v.shape[3]), reads=True)
    memory = slots.buffer.memory
    newest = slots.claim()[0] if appends else memory.slot(slots.size - 1)
    if newest is None:  # Another branch has taken its place.
        return None
    from moda_backends.stream import launchers

    first = 0 if call.window is None else max(keys - call.window, 0)
    step = launchers.Step(q, k, v, *memory, newest.k, *_small(call), first, call.scale, appends)
    out, zeros = wiring.run_on(q.device, launchers.decode, step)
    return out, handles.handle_for(slots.longer(None), stream, zeros) if appends else handle

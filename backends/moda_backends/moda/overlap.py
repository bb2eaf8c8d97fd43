"""Runs the depth part at the same time as the sequence part.

The depth part is bound by memory, and an SM can move twice its fair share of that. So it
takes a few, from a second stream, while the engine multiplies on the rest. Whichever ends first
leaves its SMs to the other. The result does not depend on how the work was shared.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.moda import depth, eight_bit
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream, empty_results, typical_keys
from moda_backends.moda.kernels import overlap as kernels
from moda_backends.moda.tiles import HOPPER_HEAD_SIZE, HOPPER_QUERIES
from moda_backends.triton_common.launch import view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.support import has_known_gluon
from moda_backends.triton_common.tiles import head_rows

Result = TypeVar("Result")

LEAST_BYTES = 2**29  # of slots. Below it, the host's extra work costs more than the GPU saves.
LEAST_TIMES_Q = 8  # Merging the two parts moves q's bytes three times.
LEAST_KEYS = 1024  # to give the depth part something to hide under
# What one SM does in a microsecond: bytes of slots read, bytes written, and an engine's arithmetic.
READS, WRITES, FLOPS = 52e3, 45e3, 3.3e6
MOST = 0.45  # of the SMs. More would only wait for the memory bus.
SHORT = 2000  # microseconds: a call that a slow host may take longer to issue than the GPU to run


def pays(call: MoDACall) -> bool:
    q, k = call.q, call.k
    slot_bytes = (q.shape[3] + call.v.shape[3]) * q.itemsize * call.current_depth
    if q.shape[:2].numel() * k.shape[2] * slot_bytes < max(LEAST_BYTES, LEAST_TIMES_Q * q.nbytes):
        return False
    if eight_bit.holds(call):  # Decoding them keeps every SM busy.
        return False
    long = typical_keys(call) >= LEAST_KEYS
    return long and call.depth_chunk == 1 and describe(q.device).capability == 90


class Work(NamedTuple):
    """Microseconds that one SM would take over each part."""

    depth: float
    sequence: float

    @property
    def share(self) -> float:
        """The part of the SMs with which the depth part ends when the sequence part does."""
        return min(MOST, self.depth / (self.depth + self.sequence))


def _work(call: MoDACall, backward: bool = False, writes: bool = False) -> Work:
    (batch, tokens, heads, dim), (_, _, kv_heads, v_dim) = call.q.shape, call.v.shape
    slot_bytes = batch * tokens * kv_heads * (dim + v_dim) * call.q.itemsize * call.current_depth
    seen = typical_keys(call) / (2 if call.causal or call.window is not None else 1)
    flops = 2 * batch * tokens * heads * seen * (dim + v_dim) * (2.5 if backward else 1)
    return Work(slot_bytes / READS + writes * slot_bytes / WRITES, flops / FLOPS)


@functools.lru_cache(maxsize=64)
def _streams(device: torch.device, _: int) -> tuple[Any, ...]:
    """The current stream, a second one, and three events, whose making is slow.

    Threads may share an event: one that is recorded again only makes its waiter wait for more.
    """
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1)
    return main, side, *(torch.cuda.Event() for _ in range(3))


def _wait(stream: torch.cuda.Stream, other: torch.cuda.Stream, event: torch.cuda.Event) -> None:
    event.record(other)
    event.wait(stream)


def _gpu_waits_for_host(main: torch.cuda.Stream, last_call: torch.cuda.Event) -> bool:
    """Whether the GPU has already reached the short call before this one."""
    if torch.cuda.is_current_stream_capturing():
        return False
    reached = bool(last_call.query())
    last_call.record(main)
    return reached


def _together(
    call: MoDACall,
    work: Work,
    depth_part: Callable[[depth.Queue], None],
    sequence_part: Callable[[], Result],
) -> Result:
    """Every tensor belongs to the current stream, which waits for the other before any is freed."""
    jobs = call.q.new_zeros(kernels.QUEUE_SIZE, dtype=torch.int32)
    sms = describe(jobs.device).sms
    few = depth.Queue(jobs, math.ceil(sms * work.share))
    if not jobs.is_cuda:  # The interpreter has no streams.
        depth_part(few)
        return sequence_part()
    current = private.current_cuda_stream(jobs.device.index)
    main, side, on_main, on_side, last_call = _streams(jobs.device, current)
    if sum(work) < SHORT * sms and _gpu_waits_for_host(main, last_call):
        depth_part(depth.Queue(jobs, 0))  # The same bits, for less of the host's time.
        return sequence_part()
    _wait(side, main, on_main)
    _wait(main, side, on_side)  # so that the depth kernel finds the SMs empty
    try:
        torch.cuda.set_stream(side)
        depth_part(few)
        torch.cuda.set_stream(main)
        result = sequence_part()
        depth_part(depth.Queue(jobs, 0))
    finally:
        torch.cuda.set_stream(main)
        _wait(main, side, on_side)
    return result


@cached
def _merge(out: Tensor, sequence_lse: Tensor, depth_out: Tensor, depth_lse: Tensor) -> Tensor:
    lse, (_, tokens, heads, dim) = torch.empty_like(sequence_lse), out.shape
    tensors = (view(out), lse, sequence_lse, view(depth_out), depth_lse)
    sizes = (lse.numel(), tokens, heads, dim, head_rows(dim))
    start(kernels.merge, ceil_div(lse.numel(), head_rows(dim)), *tensors, *sizes)
    return lse


def _suits_hopper_kernels(call: depth.DepthCall, *written: Tensor | None) -> bool:
    """Gluon is experimental and has no interpreter. Bulk copies need rows aligned to 16 bytes."""
    dim = call.q.shape[3]
    if call.q.is_cpu or not has_known_gluon() or call.q.itemsize != 2:
        return False
    slots = (call.depth_k, None if eight_bit.holds(call) else call.depth_v, *written)
    small = call.group <= HOPPER_QUERIES and dim == call.v_dim <= HOPPER_HEAD_SIZE
    return small and all(x is None or _is_aligned(x) for x in slots)


def _is_aligned(slots: Tensor) -> bool:
    *outer, inner = slots.stride()
    whole = all(x > 0 and x * slots.itemsize % 16 == 0 for x in outer)
    return whole and inner == 1 and slots.data_ptr() % 16 == 0


@cached
def _depth_forward(call: depth.DepthCall, out: Tensor, lse: Tensor, queue: depth.Queue) -> None:
    if _suits_hopper_kernels(call):
        from moda_backends.moda import hopper_depth

        hopper_depth.forward(call, out, lse, queue)
    else:
        depth.launch_forward(call, out, lse, None, None, queue)


@cached
def _depth_backward(
    call: depth.DepthCall, upstream: Upstream, to: depth.Targets, queue: depth.Queue
) -> None:
    if _suits_hopper_kernels(call, to.keys, to.values):
        from moda_backends.moda import hopper_depth

        hopper_depth.backward(call, upstream, to, queue)
    else:
        depth.launch_backward(call, upstream, to, None, queue)


def forward(
    call: MoDACall, sequence_part: Callable[[], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    part = empty_results(call)
    depth_part = functools.partial(_depth_forward, depth.DepthCall.of(call), *part)
    out, lse = _together(call, _work(call), depth_part, sequence_part)
    return out, _merge(out, lse, *part)


def backward(
    call: MoDACall,
    upstream: Upstream,
    grads: DepthGrads,
    sequence_part: Callable[[], tuple[Tensor, Tensor, Tensor]],
) -> tuple[Tensor, Tensor, Tensor]:
    targets = depth.targets_for(call, upstream, grads, None)
    slots = depth.DepthCall.of(call)
    depth_part = functools.partial(_depth_backward, slots, upstream, targets)
    dq, dk, dv = _together(
        call, _work(call, True, grads.keys is not None), depth_part, sequence_part
    )
    depth.sum_bias(grads, targets)
    if grads.more_dq is None:
        return dq.add_(targets.dq), dk, dv
    grads.more_dq.append(targets.dq)
    return dq, dk, dv

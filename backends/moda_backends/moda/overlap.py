"""Runs the depth part at the same time as the sequence part.

The depth part is bound by memory, and an SM can move three times its fair share of that. So it
takes a few, from a second stream, while the engine multiplies on the rest. Whichever ends first
leaves its SMs to the other. The result does not depend on how the work was shared.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.moda import depth, eight_bit, hiding
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream, empty_results
from moda_backends.moda.kernels import overlap as kernels
from moda_backends.moda.tiles import fits_hopper_depth
from moda_backends.triton_common.launch import dense, suits_bulk_copies, view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.support import has_known_gluon
from moda_backends.triton_common.tiles import head_rows

Result = TypeVar("Result")

# Microseconds. A slow host may take longer to issue a shorter call than the GPU takes to run it.
SHORT = 2000


def pays(call: MoDACall, backward: bool = False, writes: bool = False) -> bool:
    on_hopper = describe(call.q.device).capability == 90
    return on_hopper and call.depth_chunk == 1 and hiding.costs(call, backward, writes).overlaps


@functools.lru_cache(maxsize=64)
def _streams(device: torch.device, _: int) -> tuple[Any, ...]:
    """The current stream, a second one, and two events, whose making is slow.

    Threads may share an event: one that is recorded again only makes its waiter wait for more.
    """
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1)
    return main, side, *(torch.cuda.Event() for _ in range(2))


def _wait(stream: torch.cuda.Stream, other: torch.cuda.Stream, event: torch.cuda.Event) -> None:
    event.record(other)
    event.wait(stream)


def _gpu_waits_for_host(main: torch.cuda.Stream) -> bool:
    return not torch.cuda.is_current_stream_capturing() and bool(main.query())


def _together(
    call: MoDACall,
    costs: hiding.Costs,
    depth_part: Callable[[depth.Queue], None],
    sequence_part: Callable[[], Result],
) -> Result:
    """Every tensor belongs to the current stream, which waits for the other before any is freed."""
    device = call.q.device
    # As PyTorch's work, this also keeps the launch cache from repeating the pass on one stream.
    new_queue = functools.partial(call.q.new_zeros, kernels.QUEUE_SIZE, dtype=torch.int32)
    if device.type != "cuda":  # The interpreter has no streams.
        depth_part(depth.Queue(new_queue(), costs.sms))
        return sequence_part()
    main, side, on_main, on_side = _streams(device, private.current_cuda_stream(device.index))
    if costs.sequence + costs.overlapped < SHORT and _gpu_waits_for_host(main):
        depth_part(depth.Queue(new_queue(), 0))  # The same bits, for less of the host's time.
        return sequence_part()
    jobs = new_queue()
    _wait(side, main, on_main)
    _wait(main, side, on_side)  # so that the depth kernel finds the SMs empty
    try:
        torch.cuda.set_stream(side)
        depth_part(depth.Queue(jobs, costs.sms))
        torch.cuda.set_stream(main)
        result = sequence_part()
        depth_part(depth.Queue(jobs, 0))
    finally:
        torch.cuda.set_stream(main)
        _wait(main, side, on_side)
    return result


@cached
def _merge(
    out: Tensor, sequence_lse: Tensor, depth_out: Tensor, depth_lse: Tensor, gate: Tensor | None,
    shift: Tensor | None,
) -> Tensor:  # fmt: skip
    lse, (_, tokens, heads, dim) = torch.empty_like(sequence_lse), out.shape
    tensors = (view(out), lse, sequence_lse, view(depth_out), depth_lse, dense(gate))
    shifts = None if shift is None else view(shift)
    sizes = (lse.numel(), tokens, heads, dim, head_rows(dim))
    start(kernels.merge, ceil_div(lse.numel(), head_rows(dim)), *tensors, shifts, *sizes)
    return lse


def _suits_hopper_kernels(call: depth.DepthCall, *written: Tensor | None) -> bool:
    fits = fits_hopper_depth(call.q.itemsize, call.group, call.q.shape[3], call.v_dim)
    fits = fits and call.dropout_p is None
    if not (fits and describe(call.q.device).capability == 90 and has_known_gluon()):
        return False
    slots = (call.depth_k, None if eight_bit.holds(call) else call.depth_v, *written)
    return all(x is None or suits_bulk_copies(x) for x in slots)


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
) -> tuple[Tensor, ...]:
    part = empty_results(call)
    depth_part = functools.partial(_depth_forward, depth.DepthCall.of(call), *part)
    out, sequence_lse = _together(call, hiding.costs(call), depth_part, sequence_part)
    shift = torch.empty_like(out) if call.keeps_gated else None
    lse = _merge(out, sequence_lse, *part, call.depth_gate, shift)
    return (out, lse) if shift is None else (out, lse, shift, sequence_lse)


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
        call, hiding.costs(call, True, grads.keys is not None), depth_part, sequence_part
    )
    depth.sum_bias(grads, targets)
    if grads.more_dq is None:
        return dq.add_(targets.dq), dk, dv
    grads.more_dq.append(targets.dq)
    return dq, dk, dv

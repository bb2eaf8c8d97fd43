"""Runs the depth part at the same time as the sequence part.

The depth part is bound by memory, and a processor can move twice its fair share of that. So it
takes a few, from a second stream, while the engine multiplies on the rest. Whichever ends first
leaves its processors to the other. The result does not depend on how the work was shared.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from moda_backends.gpu import describe
from moda_backends.ops import DepthGrads, Upstream, empty_results
from moda_backends.protocol import MoDACall
from moda_backends.triton import depth
from moda_backends.triton.kernels import overlap as kernels
from moda_backends.triton.launch import rows, typical_keys
from moda_backends.triton.replay import replayed, start
from moda_backends.triton.tiles import ceil_div, head_rows

Result = TypeVar("Result")

LEAST_BYTES = 2**29  # of slots. Below it, the host's extra work costs more than the GPU saves.
LEAST_TIMES_Q = 8  # Merging the two parts moves q's bytes three times.
LEAST_KEYS = 1024  # to give the depth part something to hide under
SHARE = 0.29  # of the processors


def pays(call: MoDACall) -> bool:
    q, k = call.q, call.k
    slot_bytes = (q.shape[3] + call.v.shape[3]) * q.itemsize * call.current_depth
    if q.shape[:2].numel() * k.shape[2] * slot_bytes < max(LEAST_BYTES, LEAST_TIMES_Q * q.nbytes):
        return False
    long = typical_keys(call) >= LEAST_KEYS
    return long and call.depth_chunk == 1 and describe(q.device).capability == 90


@functools.lru_cache(maxsize=64)
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device, priority=-1)


def _together(
    call: MoDACall, depth_part: Callable[[depth.Queue], None], sequence_part: Callable[[], Result]
) -> Result:
    """Every tensor belongs to the current stream, which waits for the other before any is freed."""
    jobs = call.q.new_zeros(kernels.QUEUE_SIZE, dtype=torch.int32)
    few = depth.Queue(jobs, round(describe(jobs.device).processors * SHARE))
    if not jobs.is_cuda:  # The interpreter has no streams.
        depth_part(few)
        return sequence_part()
    main = torch.cuda.current_stream(jobs.device)
    side = _side_stream(main)
    side.wait_stream(main)
    main.wait_stream(side)  # so that the depth kernel finds the processors empty
    try:
        torch.cuda.set_stream(side)
        depth_part(few)
        torch.cuda.set_stream(main)
        result = sequence_part()
        depth_part(depth.Queue(jobs, 0))
    finally:
        torch.cuda.set_stream(main)
        main.wait_stream(side)
    return result


@replayed
def _merge(out: Tensor, sequence_lse: Tensor, depth_out: Tensor, depth_lse: Tensor) -> Tensor:
    lse, (_, tokens, heads, dim) = torch.empty_like(sequence_lse), out.shape
    tensors = (rows(out), lse, sequence_lse, rows(depth_out), depth_lse)
    sizes = (lse.numel(), tokens, heads, dim, head_rows(dim))
    start(kernels.merge, ceil_div(lse.numel(), head_rows(dim)), *tensors, *sizes)
    return lse


def forward(
    call: MoDACall, sequence_part: Callable[[], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    part = empty_results(call)
    depth_part = functools.partial(depth.launch_forward, call, *part, None, None)
    out, lse = _together(call, depth_part, sequence_part)
    return out, _merge(out, lse, *part)


def backward(
    call: MoDACall,
    upstream: Upstream,
    grads: DepthGrads,
    sequence_part: Callable[[], tuple[Tensor, Tensor, Tensor]],
) -> tuple[Tensor, Tensor, Tensor]:
    targets = depth.targets_for(call, upstream, grads, None)
    depth_part = functools.partial(depth.launch_backward, call, upstream, targets, None)
    dq, dk, dv = _together(call, depth_part, sequence_part)
    depth.sum_bias(grads, targets)
    return dq.add_(targets.dq), dk, dv

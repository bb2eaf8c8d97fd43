"""How fast the depth kernels move memory, on the whole GPU and on a few of its SMs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders
from benchmarks.shapes import SHAPES, Shape, random_inputs
from benchmarks.timing import copy_rate, median_ms
from moda_backends.core.gpu import describe
from moda_backends.moda.call import DepthGrads, Upstream, empty_results
from moda_dispatch import checks

SMS = 16  # too few to wait for the memory bus


def _on_the_whole_gpu(shape: Shape) -> dict[str, float]:
    from moda_backends.moda import depth, sequence

    inputs, dout = random_inputs(shape)
    contenders.check({"triton": contenders.ours("triton", inputs, dout)}, inputs, dout)
    call = checks.dense_call(*inputs)
    partial, dq = sequence.forward(call), torch.randn_like(dout)
    out, lse = depth.forward(call, sequence.forward(call))
    upstream = Upstream(out, lse, dout, None)
    grads = DepthGrads(torch.empty_like(inputs.depth_k), torch.empty_like(inputs.depth_v), None)
    times = median_ms(
        {
            "forward ms": lambda: depth.forward(call, partial),
            "backward ms": lambda: depth.backward(call, upstream, grads, dq),
        }
    )
    # Slots are read in each pass and their gradients written once. Of the q-sized tensors, the
    # forward moves three (q, and out both ways), and the backward five (q, out, dout, dq twice).
    slot_bytes, row_bytes = 3 * 2 * inputs.depth_k.nbytes, 8 * dout.nbytes
    copied = sum(times.values()) * copy_rate()
    return times | {
        "all bytes / copy rate": (slot_bytes + row_bytes) / copied,
        "slot bytes alone / copy rate": slot_bytes / copied,
    }


def _kernels(device: torch.device) -> dict[str, tuple[Callable[..., None], Callable[..., None]]]:
    from moda_backends.moda import depth
    from moda_backends.triton_common.support import has_known_gluon

    found: dict[str, Any] = {
        "portable": (
            lambda call, out, lse, queue: depth.launch_forward(call, out, lse, None, None, queue),
            lambda call, upstream, to, queue: depth.launch_backward(
                call, upstream, to, None, queue
            ),
        )
    }
    if describe(device).capability == 90 and has_known_gluon():
        from moda_backends.moda import hopper_depth

        found["Gluon"] = hopper_depth.forward, hopper_depth.backward
    return found


def _for_each_sm(shape: Shape, device: str = "cuda") -> dict[str, Any]:
    """GB/s of slots and their gradients, with the kernel kept to `SMS` as in an overlap."""
    from moda_backends.moda import depth
    from moda_backends.moda.kernels.overlap import QUEUE_SIZE

    inputs, dout = random_inputs(shape, device=device)
    call = checks.dense_call(*inputs)
    out, lse = depth.forward(call, None)
    slots, upstream = depth.DepthCall.of(call), Upstream(out, lse, dout, None)
    grads = DepthGrads(torch.empty_like(inputs.depth_k), torch.empty_like(inputs.depth_v), None)
    dq = depth.backward(call, upstream, grads, None)

    def queue() -> depth.Queue:
        return depth.Queue(dout.new_zeros(QUEUE_SIZE, dtype=torch.int32), SMS)

    def forward(kernel: Callable[..., None]) -> list[Tensor]:
        out, lse = empty_results(call)
        kernel(slots, out, lse, queue())
        return [out]

    def backward(kernel: Callable[..., None], writes: bool) -> list[Tensor]:
        keys, values = (torch.empty_like(x) if writes else None for x in inputs[3:])
        to = depth.targets_for(call, upstream, DepthGrads(keys, values, None), None)
        kernel(slots, upstream, to, queue())
        return [x for x in (to.dq, keys, values) if x is not None]

    report, read = {}, 2 * inputs.depth_k.nbytes
    for name, (forward_kernel, backward_kernel) in _kernels(dout.device).items():
        passes: dict[str, tuple[Any, list[Any], int]] = {
            "forward": (functools.partial(forward, forward_kernel), [upstream.out], read),
            "reading backward": (functools.partial(backward, backward_kernel, False), [dq], read),
            "writing backward": (
                functools.partial(backward, backward_kernel, True),
                [dq, grads.keys, grads.values],
                2 * read,
            ),
        }
        for label, (step, expected, _) in passes.items():
            for got, exact in zip(step(), expected, strict=True):
                contenders.require_within(f"{name}: the {label}", got, exact, contenders.TOLERANCE)
        times = median_ms({label: step for label, (step, *_) in passes.items()})
        report[name] = {x: moved / times[x] / SMS / 1e6 for x, (*_, moved) in passes.items()}
    return report


def run() -> dict[str, Any]:
    rates = {
        name: _on_the_whole_gpu(SHAPES[name]) | {"GB/s for each SM": _for_each_sm(SHAPES[name])}
        for name in ("paper-4k", "llm-d128")
    }
    return {"copy TB/s": copy_rate() / 1e9, **rates}

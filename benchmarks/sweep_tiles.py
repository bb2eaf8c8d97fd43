"""Times each kernel under many tile sizes, to fill in the `tiles.py` modules.

    python -m benchmarks.sweep_tiles [KERNEL ...]

Every core compiles first; then one process checks and times each candidate.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from triton.errors import TritonError

from benchmarks.contenders import require_close
from benchmarks.hstu import LONGEST
from benchmarks.hstu import random_inputs as hstu_inputs
from benchmarks.shapes import SHAPES, Shape, random_inputs
from benchmarks.timing import graphed, median_ms, progress
from moda_backends.hstu import launchers as hstu
from moda_backends.hstu.call import HSTUCall
from moda_backends.moda import depth, sequence
from moda_backends.moda.call import DepthGrads, Upstream
from moda_backends.triton_common.launch import summed
from moda_backends.triton_common.tiles import Tiles
from moda_dispatch.checks import dense_call

SEQUENCE_KERNELS = ("forward", "backward_queries", "backward_keys")
HSTU_KERNELS = tuple(f"hstu_{name}" for name in SEQUENCE_KERNELS)
KERNELS = (*SEQUENCE_KERNELS, "decode", "depth_forward", "depth_backward", *HSTU_KERNELS)
BY_HEAD_SIZE = {
    64: SHAPES["paper-4k"]._replace(tokens=8192),
    128: SHAPES["llm-d128"],
    256: Shape(1, 4096, 4, 4, 256, 32),
}
DECODE_KEYS = 32768


def candidates(kernel: str, dim: int) -> Iterator[Tiles]:
    kernel = kernel.removeprefix("hstu_")
    if kernel.startswith("depth"):
        heights = (BY_HEAD_SIZE[dim].group, 16) if kernel == "depth_forward" else (16,)
        for rows, keys, warps, stages in itertools.product(heights, (16, 32), (1, 2), (2, 3, 4)):
            yield Tiles(rows, keys, warps, stages)
    elif kernel == "decode":
        for keys, warps, stages in itertools.product((32, 64, 128), (2, 4), (2, 3, 4)):
            yield Tiles(16, keys, warps, stages)
    else:
        shapes = itertools.product(((64, 4), (128, 4), (64, 8), (128, 8)), (32, 64, 128), (2, 3, 4))
        for (held, warps), streamed, stages in shapes:
            by_key = kernel == "backward_keys"
            accumulators = held * (dim * (1 + by_key) + streamed * (1 + (kernel != "forward")))
            per_thread = accumulators // (32 * warps)
            if per_thread > 288 or (held == 64 and warps == 8 and dim < 256):
                continue
            rows, keys = (streamed, held) if by_key else (held, streamed)
            yield Tiles(rows, keys, warps, stages)
            for cap in (128, 168) if warps == 4 else (128,):
                if cap - 80 < per_thread <= cap - 24:
                    yield Tiles(rows, keys, warps, stages, cap)


def _hstu_runner(kernel: str, dim: int) -> Callable[[Tiles | None], list[Tensor]]:
    (q, k, v), dout, offsets = hstu_inputs(dim)
    call = HSTUCall(q, k, v, offsets, None, dim**-0.5, LONGEST, True, 0, 0, 0, None)
    if kernel == "hstu_forward":
        return lambda tiles: list(hstu.forward(call, tiles))
    if kernel == "hstu_backward_queries":
        return lambda tiles: [hstu.backward_queries(call, {}, dout, tiles)]
    return lambda tiles: list(hstu.backward_keys(call, {}, dout, tiles))


@functools.lru_cache(maxsize=1)
def _runner(kernel: str, shape: Shape) -> Callable[[Tiles | None], list[Tensor]]:
    if kernel in HSTU_KERNELS:
        return _hstu_runner(kernel, shape.dim)
    if kernel == "decode":
        decode = dense_call(*random_inputs(shape._replace(batch=1, tokens=1), DECODE_KEYS)[0])
        return lambda tiles: list(sequence.forward(decode, tiles))
    inputs, dout = random_inputs(shape)
    call = dense_call(*inputs)
    out, lse = sequence.forward(call)
    merged, merged_lse = depth.forward(call, (out.clone(), lse))
    upstream = Upstream(merged, merged_lse, dout, None)
    dq, terms = torch.empty_like(dout), lse.new_empty(2 * lse.numel())
    sequence.backward_queries(call, upstream, dq, terms)
    slot_grads = torch.empty_like(inputs.depth_k), torch.empty_like(inputs.depth_v)

    def run(tiles: Tiles | None) -> list[Tensor]:
        if kernel == "forward":
            return list(sequence.forward(call, tiles))
        if kernel == "backward_queries":
            sequence.backward_queries(call, upstream, dq, terms, tiles)
            return [dq]
        if kernel == "backward_keys":
            dk, dv = sequence.backward_keys(call, dout, terms, tiles)
            return [summed(dk, call.k), summed(dv, call.v)]
        # The depth kernels update out and dq in place, so only their other results repeat.
        if kernel == "depth_forward":
            return [depth.forward(call, (out, lse), tiles)[1]]
        depth.backward(call, upstream, DepthGrads(*slot_grads, None), dq, tiles)
        return list(slot_grads)

    return run


def _compiles(job: tuple[str, int, Tiles]) -> bool:
    kernel, dim, tiles = job
    try:
        # The same kernel serves any number of slots, and two leave room for every process.
        _runner(kernel, BY_HEAD_SIZE[dim]._replace(slots=2))(tiles)
    except TritonError:  # too large for this GPU
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help=", ".join(KERNELS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    if unknown := set(args.kernels) - set(KERNELS):
        parser.error(f"no kernel is named {unknown.pop()}")
    pairs = list(itertools.product(args.kernels or KERNELS, BY_HEAD_SIZE))
    jobs = [(kernel, dim, tiles) for kernel, dim in pairs for tiles in candidates(kernel, dim)]
    progress(f"compiling {len(jobs)} candidates")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = list(itertools.compress(jobs, pool.map(_compiles, jobs)))

    report = {}
    args.out.mkdir(parents=True, exist_ok=True)
    for kernel, dim in pairs:
        run = _runner(kernel, BY_HEAD_SIZE[dim])
        expected, steps = [x.clone() for x in run(None)], {}
        for tiles in [None, *(job[2] for job in jobs if job[:2] == (kernel, dim))]:
            name = "current" if tiles is None else str(tuple(tiles))
            require_close(f"{kernel} {name}", run(tiles), expected)
            step = functools.partial(run, tiles)
            steps[name] = graphed(step) if kernel == "decode" else step
        times = report[f"{kernel}, D={dim}"] = median_ms(steps, rounds=2, round_ms=5)
        best = [f"{name} {times[name]:.4f}" for name in sorted(times, key=times.__getitem__)[:5]]
        print(f"{kernel}, D={dim}: current {times['current']:.4f} ms;", *best, flush=True)
        (args.out / "tiles.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

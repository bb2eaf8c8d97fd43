"""What a call costs besides its time: memory, compilation and the host."""

import functools
import os
import subprocess
import sys
import tempfile
from typing import Any
from unittest import mock

import torch

from benchmarks import contenders
from benchmarks.shapes import SEVEN_SHAPES, SHAPES, Shape, random_inputs
from benchmarks.timing import Step, median_ms
from moda_dispatch import checks, moda, moda_attention


def _extra_memory(contender: contenders.Contender) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    # Autograd's own thread can hold on to these gradients until the next measurement has begun.
    with torch.autograd.set_multithreading_enabled(False):
        results = sum(x.nbytes for x in contender.train())
    return (torch.cuda.max_memory_allocated() - before - results) / contender.dout.nbytes


def memory() -> dict[str, Any]:
    """The peak beyond inputs, outputs and gradients, in units of q's bytes."""
    report = {}
    for name in SEVEN_SHAPES:
        inputs, dout = random_inputs(SHAPES[name])
        report[name] = {
            backend: _extra_memory(contenders.ours(backend, inputs, dout))
            for backend in contenders.usable_backends(inputs)
        }
    return report


def _in_fresh_process(code: str, **environment: str) -> float:
    setup = "from benchmarks.contenders import *; from benchmarks.shapes import *\n"
    command = [sys.executable, "-c", setup + code]
    return float(subprocess.check_output(command, env=os.environ | environment).split()[-1])


_FIRST_CALLS = {
    "MoDA": "step = ours('triton', *random_inputs(SHAPES['llm-d128'])).train",
    "GLA": "from benchmarks import gla; step = gla.ours(per_channel=True).train",
    "HSTU": "from benchmarks import hstu; step = hstu.ours().train",
}


def _first_call(setup: str) -> float:
    code = "start = time.time(); step(); torch.cuda.synchronize(); print(time.time() - start)"
    with tempfile.TemporaryDirectory() as cache:
        return _in_fresh_process(f"import time; {setup}; {code}", TRITON_CACHE_DIR=cache)


def first_call() -> dict[str, Any]:
    """Seconds for a new process's first forward and backward, with an empty Triton cache."""
    return {f"{name} s": _first_call(setup) for name, setup in _FIRST_CALLS.items()}


def host() -> dict[str, Any]:
    """Validation and selection, beside a one-element add on the same device."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs, _ = random_inputs(SHAPES["llm-d128"], device=device)
    options = dict(moda_attention.__kwdefaults__ or {})
    del options["backend"]
    one = torch.ones(1, device=device)
    steps = {
        "dispatch": lambda: moda.REGISTRY.select(checks.dense_call(*inputs, **options), "auto"),
        "add": lambda: torch.add(one, one),
    }
    times = median_ms(steps, rounds=20, on_host=True)
    microseconds = {f"{name} us": ms * 1e3 for name, ms in times.items()}
    return microseconds | {"dispatch / add": times["dispatch"] / times["add"]}


def launch_cache() -> dict[str, Any]:
    """A forward and backward so small that the host is the limit, with the cache and without."""
    from moda_backends.triton_common import launch_cache

    def uncached(step: Step) -> None:
        with mock.patch.object(launch_cache, "CACHED_DEVICES", ()):
            step()

    report = {}
    for name, dim in (("fused", 64), ("split", 128)):
        step = contenders.ours("triton", *random_inputs(Shape(1, 128, 2, 4, dim, 4))).train
        steps: dict[str, Step] = {
            "cached ms": step,
            "uncached ms": functools.partial(uncached, step),
        }
        for _ in range(3):
            step()
        times = median_ms(steps, rounds=11, on_host=True)
        report[name] = times | {"speed-up": times["uncached ms"] / times["cached ms"]}
    return report


def cpu() -> dict[str, Any]:
    """The `torch` backend in float32, beside depth-free SDPA, and its peak memory at T=16384."""
    inputs, dout = random_inputs(Shape(1, 2048, 2, 4, 64, 8), device="cpu", dtype=torch.float32)
    ours = contenders.ours("torch", inputs, dout)
    contenders.check({"torch": ours}, inputs, dout)
    sdpa = contenders.depth_free_peers(inputs, dout, causal=True)["SDPA flash-attn 2"]
    times = median_ms({"torch ms": ours.train, "SDPA ms": sdpa.train}, rounds=11, on_host=True)
    code = (
        "inputs = random_inputs(Shape(1, 16384, 2, 4, 64, 8), None, 'cpu', torch.float32)\n"
        "ours('torch', *inputs).train()\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return times | {
        "torch / SDPA": times["torch ms"] / times["SDPA ms"],
        "threads": torch.get_num_threads(),
        "whole process at T=16384, GB": _in_fresh_process(code) * 1024 / 1e9,
    }

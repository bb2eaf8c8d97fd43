"""Shows which backends can run here, then checks and times each on a forward and backward."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moda_dispatch import __version__, explain
from moda_dispatch.samples import Sample, samples

# Relative to each result's norm. Rounding to bfloat16 alone gives about 3e-3.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-4}


def _train(attend: Callable[..., Tensor], inputs: list[Tensor], dout: Tensor) -> list[Tensor]:
    inputs = [x.detach().to(dout.dtype).requires_grad_() for x in inputs]
    out = attend(*inputs)
    # Autograd's own thread starts with no CUDA context, which makes cuBLAS warn. And if it is still
    # freeing the last backward when Python exits, the process aborts.
    with torch.autograd.set_multithreading_enabled(False):
        return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def _milliseconds(step: Callable[[], object], on_gpu: bool) -> float:
    repeats = 20 if on_gpu else 1
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def _mismatches(sample: Sample) -> int:
    operator, description, inputs, options, dout, by_definition = sample
    print(f"\n{operator.__name__}: {description}")
    explanation = explain(operator, *(x.requires_grad_() for x in inputs), **options)
    print(f"{explanation}\nforward + backward against float64 (a first call compiles):")
    exact, mismatches = _train(by_definition, inputs, dout.double()), 0
    for backend in (name for name, reasons in explanation.objections.items() if not reasons):
        print(f"  {backend:<11}", end="", flush=True)
        step = partial(_train, partial(operator, backend=backend, **options), inputs, dout)
        errors = [float((x - y).norm() / y.norm()) for x, y in zip(step(), exact, strict=True)]
        worst = math.nan if any(map(math.isnan, errors)) else max(errors)
        matches = worst < TOLERANCE[dout.dtype]
        mismatches += not matches
        verdict = "ok" if matches else "MISMATCH"
        print(f" error {worst:.1e}  {_milliseconds(step, dout.is_cuda):8.2f} ms  {verdict}")
    return mismatches


def main() -> int:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"moda_dispatch {__version__}, PyTorch {torch.__version__}, on {name}, in {dtype}")
    status = 0
    for sample in samples(2048 if on_gpu else 64, device, dtype):
        try:
            status = max(status, 1 if _mismatches(sample) else 0)
        except ValueError as error:  # MODA_BACKEND names none of this operator's backends
            print(error, file=sys.stderr)
            status = 2
    return status


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m moda_dispatch", description=__doc__).parse_args()
    sys.exit(main())

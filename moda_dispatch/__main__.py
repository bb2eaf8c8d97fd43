"""Shows which backends can run here, then checks and times each on a forward and backward."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moda_dispatch import __version__, explain, moda_attention, moda_weights

# Relative to each result's norm. Rounding to bfloat16 alone gives about 3e-3.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
Q_HEADS, KV_HEADS, HEAD_SIZE, SLOTS = 8, 2, 64, 8


def _by_definition(q: Tensor, k: Tensor, v: Tensor, depth_k: Tensor, depth_v: Tensor) -> Tensor:
    weights, depth_weights = moda_weights(q, k, depth_k)
    v, depth_v = (x.repeat_interleave(Q_HEADS // KV_HEADS, -2) for x in (v, depth_v))
    out = torch.einsum("bhij,bjhd->bihd", weights, v)
    return out + torch.einsum("bhil,bilhd->bihd", depth_weights, depth_v)


def _train(attend: Callable[..., Tensor], inputs: list[Tensor], dout: Tensor) -> list[Tensor]:
    inputs = [x.detach().to(dout.dtype).requires_grad_() for x in inputs]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def _milliseconds(step: Callable[[], object], on_gpu: bool) -> float:
    repeats = 20 if on_gpu else 1
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def main() -> int:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokens = 2048 if on_gpu else 64
    generator = torch.Generator(device).manual_seed(0)
    queries, keys, slots = (Q_HEADS,), (KV_HEADS,), (SLOTS, KV_HEADS)
    dout, *inputs = (
        torch.randn(1, tokens, *axes, HEAD_SIZE, generator=generator, device=device, dtype=dtype)
        for axes in (queries, queries, keys, keys, slots, slots)
    )
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"moda_dispatch {__version__}, PyTorch {torch.__version__}, on {name}")
    print(f"T={tokens}, Hq={Q_HEADS}, Hkv={KV_HEADS}, D={HEAD_SIZE}, L={SLOTS}, {dtype}\n")
    try:
        explanation = explain(moda_attention, *(x.requires_grad_() for x in inputs))
    except ValueError as error:  # a misspelt MODA_BACKEND
        print(error, file=sys.stderr)
        return 2
    print(f"{explanation}\n\nforward + backward against float64 (a first call compiles):")

    exact, mismatches = _train(_by_definition, inputs, dout.double()), 0
    for backend in (name for name, reasons in explanation.objections.items() if not reasons):
        print(f"  {backend:<7}", end="", flush=True)
        step = partial(_train, partial(moda_attention, backend=backend), inputs, dout)
        errors = [float((x - y).norm() / y.norm()) for x, y in zip(step(), exact, strict=True)]
        worst = math.nan if any(map(math.isnan, errors)) else max(errors)
        matches = worst < TOLERANCE[dtype]
        mismatches += not matches
        verdict = "ok" if matches else "MISMATCH"
        print(f" error {worst:.1e}  {_milliseconds(step, on_gpu):8.2f} ms  {verdict}")
    return 1 if mismatches else 0


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m moda_dispatch", description=__doc__).parse_args()
    sys.exit(main())

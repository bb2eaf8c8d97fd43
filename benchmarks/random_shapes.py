"""`auto` on seeded random shapes, against the best backend and against the limit."""

import functools
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders, packing
from benchmarks.contenders import Contender
from benchmarks.shapes import Shape, random_inputs
from benchmarks.timing import depth_floor_ms, median_ms, progress
from moda_dispatch import explain, moda_attention, moda_attention_varlen

COUNT, PACKED_EVERY = 24, 4
GROUPS = (1, 2, 3, 4, 5, 6, 7, 8)
HEAD_SIZES = (56, 64, 64, 72, 76, 80, 96, 112, 128, 128, 128, 128)
LENGTHS = (512, 1024, 1536, 2048, 3000, 4096, 8192, 16384)
MOST_SLOT_BYTES = 2**32


class Case(NamedTuple):
    shape: Shape
    longest: int | None  # of the sequences, if they are packed in its one row

    def __str__(self) -> str:
        names = "B", "T", "Hkv", "G", "D", "L"
        sizes = ", ".join(f"{name}={x}" for name, x in zip(names, self.shape, strict=False))
        return sizes if self.longest is None else f"{sizes}, packed up to {self.longest}"


def cases(seed: int) -> list[Case]:
    """One GPU's share of a training step. Every group, head size and length comes up."""
    draw = random.Random(seed)
    columns = (draw.sample(x * (COUNT // len(x)), COUNT) for x in (GROUPS, HEAD_SIZES, LENGTHS))
    drawn = []
    for index, (group, dim, length) in enumerate(zip(*columns, strict=True)):
        kv_heads = draw.choice([x for x in (1, 2, 4, 8, 12, 16, 32) if 8 <= x * group <= 64])
        batch = max(1, draw.choice((8192, 16384, 32768)) // length)
        room = MOST_SLOT_BYTES // (batch * length * kv_heads * 2 * dim * torch.bfloat16.itemsize)
        shape = Shape(batch, length, kv_heads, group, dim, draw.randint(2, min(room, 80)))
        if index % PACKED_EVERY == 0:
            drawn.append(Case(shape._replace(batch=1, tokens=batch * length), length))
        else:
            drawn.append(Case(shape, None))
    return drawn


def _depth_free(name: str, attend: Any, inputs: list[Tensor], dout: Tensor) -> Contender:
    """On heads that were padded beforehand to the nearest size that the peer takes."""
    spare = -dout.shape[-1] % (32 if name.startswith("flash-attn 4") else 8)
    qkv = [F.pad(x.detach(), (0, spare)).requires_grad_() for x in inputs[:3]]
    return Contender(attend, qkv, F.pad(dout, (0, spare)))


def measure(case: Case, device: str = "cuda") -> dict[str, Any]:
    given, dout = random_inputs(case.shape, device=device)
    attend: Callable[..., Tensor] = moda_attention
    inputs, options = list(given), {}
    if case.longest is None:
        calls = contenders.depth_free_calls(causal=True)
    else:
        inputs, dout = [x[0].detach().requires_grad_() for x in given], dout[0]
        offsets = packing.random_offsets(len(dout), case.longest)
        cu = torch.tensor(offsets, dtype=torch.int32, device=device)
        attend, options = moda_attention_varlen, {"cu_seqlens_q": cu}
        calls = packing.depth_free_calls(cu, case.longest)
    said = explain(attend, *inputs, **options)
    backends = [x for x, reasons in said.objections.items() if not reasons and x != "torch"]
    ours = {
        name: Contender(functools.partial(attend, backend=name, **options), inputs, dout)
        for name in (*backends, "auto")
    }
    peers = {name: _depth_free(name, x, inputs, dout) for name, x in calls.items()}
    for field in (ours, *({name: x} for name, x in peers.items())):
        first = next(iter(field.values()))
        if case.longest is None:
            contenders.check(field, first.inputs, first.dout)
        else:
            packing.check(field, offsets)

    steps = {name: each.train for name, each in (ours | peers).items()}
    times = median_ms(steps, rounds=9, round_ms=15)
    limit = max(depth_floor_ms(given.depth_k), min(times[x] for x in peers))
    return {
        "auto chose": said.chosen,
        "auto / best": times["auto"] / min(times[x] for x in backends),
        "auto / limit": times["auto"] / limit,
        "forward+backward ms": times,
        "estimated ms": {name: x / 1e3 for name, x in said.estimates.items()},
    }


def run(seed: int) -> dict[str, Any]:
    report = {}
    for index, case in enumerate(cases(seed), 1):
        progress(f"[{index}/{COUNT}] {case}")
        report[f"{index}: {case}"] = measure(case)
    rows = list(report.values())
    return report | {
        "seed": seed,
        "auto / best, at worst": max(x["auto / best"] for x in rows),
        "auto / limit, geometric mean": statistics.geometric_mean(x["auto / limit"] for x in rows),
    }

"""Forward and backward over the named shapes."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks import contenders
from benchmarks.shapes import DEPTH_HEAVY_SHAPES, SEVEN_SHAPES, SHAPES, Shape, random_inputs
from benchmarks.timing import Step, depth_floor_ms, graphed, median_ms, progress
from moda_dispatch import compat, explain, moda_attention


def _one_shape(shape: Shape) -> dict[str, Any]:
    inputs, dout = random_inputs(shape)
    causal = shape.causal
    field = {
        name: contenders.ours(name, inputs, dout, causal=causal)
        for name in (*contenders.usable_backends(inputs, causal=causal), "auto")
    }
    if "flash" in field:
        field["auto without flash-attn"] = contenders.without_flash(field["auto"])
        field["plain split"] = contenders.plain_split(inputs, dout, causal)
    if module := contenders.peer("legacy_moda"):
        field["legacy"] = contenders.legacy(module, inputs, dout, causal)
    field["compat"] = contenders.legacy(compat, inputs, dout, causal)
    contenders.check(field, inputs, dout, causal=causal)
    report = {
        "auto chose": explain(moda_attention, *inputs, causal=causal).chosen,
        "forward ms": median_ms({name: each.forward for name, each in field.items()}, rounds=3),
        "forward+backward ms": median_ms(
            {name: each.train for name, each in field.items()},
            rounds=5 if shape.tokens > 16384 else 11,
        ),
    }
    if shape.tokens <= 4096:  # where the host may be the limit
        graphs = {name: graphed(each.train) for name, each in field.items()}
        report["forward+backward in a CUDA graph, ms"] = median_ms(graphs, rounds=3)
    return report


def run(shapes: Sequence[str]) -> dict[str, Any]:
    report: dict[str, Any] = {}
    for index, name in enumerate(shapes, 1):
        progress(f"[{index}/{len(shapes)}] {name}")
        report[name] = _one_shape(SHAPES[name])
    if set(SEVEN_SHAPES) <= set(shapes) and contenders.peer("legacy_moda"):
        times = [report[name]["forward+backward ms"] for name in SEVEN_SHAPES]
        report["speed-up over legacy, geometric mean"] = {
            name: statistics.geometric_mean(row["legacy"] / row[name] for row in times)
            for name in times[0]
            if all(name in row for row in times)
        }
    times = [report[name]["forward+backward ms"] for name in DEPTH_HEAVY_SHAPES if name in shapes]
    if len(times) == len(DEPTH_HEAVY_SHAPES) and all("plain split" in row for row in times):
        gains = (row["plain split"] / row["auto"] for row in times)
        report["auto over the plain split, depth-heavy shapes"] = statistics.geometric_mean(gains)
    return report


def without_depth(shapes: Sequence[str]) -> dict[str, Any]:
    """Our sequence kernels, beside the fastest attention called directly."""
    report: dict[str, Any] = {}
    for name in shapes:
        shape = SHAPES[name]._replace(slots=0)
        inputs, dout = random_inputs(shape)
        field = contenders.depth_free_peers(inputs, dout, shape.causal)
        del field["SDPA flash-attn 2"]
        field["triton"] = contenders.ours("triton", inputs[:3], dout, causal=shape.causal)
        contenders.check(field, inputs[:3], dout, causal=shape.causal)
        rounds = 5 if shape.tokens > 16384 else 11
        times = median_ms({x: each.train for x, each in field.items()}, rounds)
        fastest = min(ms for x, ms in times.items() if x != "triton")
        report[name] = times | {"triton / fastest": times["triton"] / fastest}
    if set(SEVEN_SHAPES) <= set(shapes):
        ratios = (report[name]["triton / fastest"] for name in SEVEN_SHAPES)
        report["geometric mean"] = statistics.geometric_mean(ratios)
    return report


def limit() -> dict[str, Any]:
    """If depth were wholly hidden, a call would take the longer of its two parts' times."""
    report: dict[str, dict[str, Any]] = {"eager": {}, "in a CUDA graph": {}}
    for name in DEPTH_HEAVY_SHAPES:
        inputs, dout = random_inputs(SHAPES[name])
        peers = contenders.depth_free_peers(inputs, dout, causal=True)
        contenders.check(peers, inputs[:3], dout)
        auto = {"auto": contenders.ours("auto", inputs, dout)}
        contenders.check(auto, inputs, dout)
        eager: dict[str, Step] = {x: each.train for x, each in (peers | auto).items()}
        floor = depth_floor_ms(inputs.depth_k)
        graphs = {x: graphed(step) for x, step in eager.items()}
        for mode, steps in zip(report, (eager, graphs), strict=True):
            times = median_ms(steps)
            ratio = times["auto"] / max(min(times[x] for x in peers), floor)
            report[mode][name] = times | {"depth floor": floor, "auto / limit": ratio}
    for rows in report.values():
        rows["geometric mean"] = statistics.geometric_mean(x["auto / limit"] for x in rows.values())
    return report


def crossover() -> dict[str, Any]:
    """32,768 tokens in ever longer sequences, to find where the vendors overtake our kernels."""
    report = {}
    lengths = (512, 1024, 2048, 4096, 8192, 16384)
    for name, tokens in itertools.product(("paper-4k", "llm-d128"), lengths):
        shape = SHAPES[name]._replace(batch=32768 // tokens, tokens=tokens, slots=8)
        inputs, dout = random_inputs(shape)
        field = {x: contenders.ours(x, inputs, dout) for x in contenders.usable_backends(inputs)}
        contenders.check(field, inputs, dout)
        report[f"D={shape.dim}, T={tokens}"] = {
            "auto chose": explain(moda_attention, *inputs).chosen,
            **median_ms({name: each.train for name, each in field.items()}, rounds=3),
        }
    return report


def window() -> dict[str, Any]:
    inputs, dout = random_inputs(SHAPES["paper-16k"])
    names = list(contenders.usable_backends(inputs, window=1024))
    windowed = {name: contenders.ours(name, inputs, dout, window=1024) for name in names}
    contenders.check(windowed, inputs, dout, window=1024)
    report = {}
    for name in names:
        full = contenders.ours(name, inputs, dout)
        times = median_ms({"window": windowed[name].train, "full": full.train})
        report[name] = times | {"window / full": times["window"] / times["full"]}
    return report

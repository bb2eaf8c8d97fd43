"""Runs benchmarks beside whichever peers are importable, and writes JSON and a plot."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    converted,
    costs,
    depth_rate,
    generation,
    gla,
    hstu,
    in_vllm,
    model,
    olmo,
    plot,
    pretrained,
    random_shapes,
    serving,
    slot_bits,
    training,
    worth,
)
from benchmarks.shapes import SHAPES
from benchmarks.timing import progress
from examples import outputs

NO_GPU_NEEDED = ("cpu", "host", "pretrained")
PLOTS = {"training": plot.speed_ups, "worth": plot.loss_against_cost}
PLOTS["worth-post-norm"] = plot.loss_against_cost


def _suites(
    shapes: list[str], seed: int, text: Path | None
) -> dict[str, Callable[[], dict[str, Any]]]:
    return {
        "training": lambda: training.run(shapes),
        "no-depth": lambda: training.without_depth(shapes),
        "limit": training.limit,
        "crossover": training.crossover,
        "random": lambda: random_shapes.run(seed),
        "window": training.window,
        "model": model.run,
        "fsdp": model.under_fsdp,
        "olmo": olmo.run,
        "worth": lambda: worth.run(text, "pre-norm"),
        "worth-post-norm": lambda: worth.run(text, "post-norm"),
        "converted": converted.run,
        "pretrained": pretrained.run,
        "slot-bits": slot_bits.run,
        "packed": serving.packed,
        "decode": serving.decode,
        "paged": serving.paged,
        "generate": generation.in_transformers,
        "vllm": in_vllm.run,
        "gla": gla.run,
        "hstu": hstu.run,
        "depth-rate": depth_rate.run,
        "memory": costs.memory,
        "first-call": costs.first_call,
        "host": costs.host,
        "launch-cache": costs.launch_cache,
        "cpu": costs.cpu,
    }


def _machine() -> dict[str, Any]:
    versions = {}
    for name in ("torch", "triton", "flash-attn", "flash-attn-4"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    on_gpu = torch.cuda.is_available()
    return {
        "device": torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU",
        "cudnn": torch.backends.cudnn.version(),
        **versions,
    }


def _lines(report: dict[str, Any], indent: str) -> list[str]:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    flat = [f"{key} {cell(x)}" for key, x in report.items() if not isinstance(x, dict)]
    lines = [indent + " | ".join(flat)] if flat else []
    for key, value in report.items():
        if isinstance(value, dict):
            lines += [f"{indent}{key}:", *_lines(value, indent + "  ")]
    return lines


def main() -> None:
    names = list(_suites([], 0, None))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"{', '.join(names)}; all that can run if none")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--seed", type=int, default=0, help="of the random suite's shapes")
    parser.add_argument("--text", type=Path, help="for the worth suites; installed code by default")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the files")
    args = parser.parse_args()
    runnable = names if torch.cuda.is_available() else NO_GPU_NEEDED
    for name in args.suites:
        if name not in runnable:
            parser.error(f"{name} needs a GPU" if name in names else f"no suite is named {name}")

    outputs.prepare(args.out, "benchmarks.json", *(f"{name}.png" for name in PLOTS))
    report, suites = {"machine": _machine()}, _suites(args.shapes, args.seed, args.text)
    print(*_lines(report, ""), sep="\n")
    for name in args.suites or runnable:
        progress(f"running {name}")
        report[name] = suites[name]()
        print(*_lines({name: report[name]}, ""), sep="\n", flush=True)
        with outputs.replacing(args.out / "benchmarks.json") as draft:
            draft.write_text(json.dumps(report, indent=1) + "\n")
        if name not in PLOTS or "skipped" in report[name]:
            continue
        if importlib.util.find_spec("matplotlib"):
            with outputs.replacing(args.out / f"{name}.png") as draft:
                PLOTS[name](report[name], report["machine"]["device"], draft)
        else:
            progress("no plot: pip install matplotlib")


if __name__ == "__main__":
    main()

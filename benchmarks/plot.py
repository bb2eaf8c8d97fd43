"""Draws the training and worth suites."""

from pathlib import Path
from typing import Any

from benchmarks.shapes import SHAPES


def speed_ups(training: dict[str, Any], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    times = {name: row["forward+backward ms"] for name, row in training.items() if name in SHAPES}
    everywhere = set.intersection(*(set(row) for row in times.values()))
    baseline = "legacy" if "legacy" in everywhere else "auto"
    bars = [
        name for name in ("triton", "torch_flash", "cudnn", "flash", "auto") if name in everywhere
    ]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(bars)
    for index, name in enumerate(bars):
        places = [shape + (index + 0.5) * width - 0.4 for shape in range(len(times))]
        heights = [row[baseline] / row[name] for row in times.values()]
        axes.bar_label(axes.bar(places, heights, width, label=name), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(times)), list(times))
    axes.set_ylabel(f"speed-up over {baseline}")
    axes.set_title(f"MoDA forward + backward, bfloat16, {device}")
    axes.margins(y=0.2)
    axes.legend(ncols=len(bars), loc="upper center", frameon=False)
    figure.savefig(path, dpi=110)


def loss_against_cost(worth: dict[str, Any], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    (panels,) = figure.subplots(1, len(worth), squeeze=False)
    for axes, (norm, report) in zip(panels, worth.items(), strict=True):
        seeds = [losses for name, losses in report.items() if name.startswith("seed")]
        plain = [name for name in report["cost"] if name.startswith("no depth")]
        line = ([report[axis][name] for name in plain] for axis in ("cost", "loss"))
        axes.plot(*line, color="grey", linestyle="--", linewidth=0.8)
        for (name, cost), marker in zip(report["cost"].items(), "oosD^v", strict=True):
            axes.scatter([cost] * len(seeds), [x[name] for x in seeds], marker=marker, label=name)
        axes.set(title=norm, xlabel=f"training time over no depth's, {device}")
    figure.axes[0].set_ylabel("held-out loss, a point for each seed")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)

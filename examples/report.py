"""An example's common arguments, and the plot and JSON that it leaves."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Curves = dict[str, dict[int, float]]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--steps", type=_positive, default=steps, help="default %(default)s")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--out", type=Path, default=Path("results"), help="folder for the plot")
    return arguments


def make_folder(folder: Path) -> None:
    """Called before training, so that a bad path loses no work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"cannot make the folder {folder}: {error.strerror}") from None


def save(stem: Path, losses: Curves, shares: dict[str, list[float]], **figures: Any) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, curve in losses.items():
        left.plot(list(curve), list(curve.values()), label=name)
    left.set(xlabel="step", ylabel="held-out loss, nats")
    for name, share in shares.items():
        right.plot(share, marker="o", label=name)
    right.set(xlabel="layer", ylabel="share of attention on depth")
    right.xaxis.get_major_locator().set_params(integer=True)
    left.legend()
    right.legend()
    figure.savefig(stem.with_suffix(".png"), dpi=100)
    report = {"held-out loss": losses, "depth share": shares, **figures}
    stem.with_suffix(".json").write_text(json.dumps(report, indent=1) + "\n")
    print(f"wrote {stem}.png and {stem}.json")

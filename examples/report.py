"""An example's common arguments, and the plot and JSON that it leaves."""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from examples import outputs

Curves = dict[str, dict[int, float]]


def within(kind: type[int] | type[float], least: int, most: int) -> Callable[[str], float]:
    """An argument type for argparse. It refuses NaN too."""
    noun = "a whole number" if kind is int else "a number"

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        raise argparse.ArgumentTypeError(f"must be {noun} from {least} to {most}, got {text!r}")

    return parse


def parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    add = arguments.add_argument
    add("--steps", type=within(int, 1, 10**9), default=steps, help="default %(default)s")
    # PyTorch's CPU generator reads only 32 bits of a seed.
    add("--seed", type=within(int, 0, 2**32 - 1), default=0)
    add("--out", type=Path, default=Path("results"), help="folder for the plot")
    return arguments


def prepare(stem: Path) -> None:
    """Called before training, so that a bad path loses no work."""
    outputs.prepare(stem.parent, f"{stem.name}.png", f"{stem.name}.json")


def save(
    stem: Path, losses: Curves, shares: dict[str, list[float]],
    by_slot: list[list[float]] | None = None, **figures: Any,
) -> None:  # fmt: skip
    """`by_slot` has each layer's share of attention on each slot, for the paper's heat map."""
    panels = 2 if by_slot is None else 3
    figure = Figure(figsize=(4.5 * panels, 3.4), layout="constrained")
    left, right, *rest = figure.subplots(1, panels)
    for axes in rest:
        cells = axes.imshow([[x or math.nan for x in row] for row in by_slot or ()], aspect="auto")
        axes.set(xlabel="slot", ylabel="layer that reads it")
        axes.locator_params(integer=True)
        figure.colorbar(cells, label="share of attention")
        figures["share on each slot"] = by_slot
    for name, curve in losses.items():
        left.plot(list(curve), list(curve.values()), label=name)
    left.set(xlabel="step", ylabel="held-out loss, nats")
    for name, share in shares.items():
        right.plot(share, marker="o", label=name)
    right.set(xlabel="layer", ylabel="share of attention on depth")
    right.xaxis.get_major_locator().set_params(integer=True)
    left.legend()
    right.legend()
    report = {"held-out loss": losses, "depth share": shares, **figures}
    with (
        outputs.replacing(stem.with_suffix(".json")) as numbers,
        outputs.replacing(stem.with_suffix(".png")) as picture,
    ):
        numbers.write_text(json.dumps(report, indent=1) + "\n")
        figure.savefig(picture, dpi=100)
    print(f"wrote {stem}.png and {stem}.json")

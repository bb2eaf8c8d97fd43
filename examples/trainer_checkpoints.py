"""Keeps the `Trainer`'s checkpoints so that stopping at any moment loses no saved work.

A run saves into `unfinished/`. Only its last checkpoint moves up beside that folder, and takes the
place of the run before's. The `Trainer`'s own `save_total_limit` would delete by name alone.
"""

import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback

from examples import outputs

UNFINISHED = "unfinished"
_STATE = "trainer_state.json"
_OUR_FILES = ".written_by_the_example.json"


class Checkpoint(NamedTuple):
    path: Path
    step: int
    is_finished: bool
    settings: dict[str, Any]  # the log's first entry


def _whole_ones(folder: Path) -> list[Checkpoint]:
    """The Trainer writes its state last, so a checkpoint with a readable one is whole."""
    found = []
    for step, path in outputs.numbered(folder, "checkpoint-"):
        try:
            state = json.loads((path / _STATE).read_bytes())
            settings = state["log_history"][0]
            if state["global_step"] == step and "original_loss" in settings:  # ours, and no copy
                found.append(Checkpoint(path, step, step >= state["max_steps"], settings))
        except (OSError, ValueError, LookupError, TypeError):
            continue
    return found


def _is_listed(checkpoint: Checkpoint) -> bool:
    return (checkpoint.path / _OUR_FILES).exists()


def latest(folder: Path) -> Checkpoint | None:
    # One with no list of files is never deleted, so it may be older than one with fewer steps.
    found = _whole_ones(folder / UNFINISHED) or sorted(_whole_ones(folder), key=_is_listed)
    return found[-1] if found else None


def _list_files(path: Path) -> None:
    """Notes which files are ours to delete later, once they are safely on the disk."""
    files = [each for each in path.rglob("*") if each.is_file()]
    for each in files:
        with each.open("rb+") as file:
            os.fsync(file.fileno())
    with outputs.replacing(path / _OUR_FILES) as draft:
        draft.write_text(json.dumps([str(each.relative_to(path)) for each in files]))


def _remove(checkpoint: Checkpoint) -> None:
    if _is_listed(checkpoint):
        names = json.loads((checkpoint.path / _OUR_FILES).read_bytes())
        # The state goes late, so that a removal that was stopped is found and finished.
        outputs.remove(checkpoint.path, [*sorted(names, key=_STATE.__eq__), _OUR_FILES])


def _move_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.kept-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        print(f"moved what was in the way at {path} to {kept}")


def tidy(folder: Path) -> None:
    """Deletes what the newest whole checkpoint replaces. It can be stopped, and called again."""
    if not (found := _whole_ones(folder / UNFINISHED)):
        return
    *older, newest = found
    if not _is_listed(newest):
        _list_files(newest.path)
    for each in older + (_whole_ones(folder) if newest.is_finished else []):
        _remove(each)
    if newest.is_finished:
        _move_aside(folder / newest.path.name)
        newest.path.rename(folder / newest.path.name)
        outputs.remove(folder / UNFINISHED, [])


class Tidy(TrainerCallback):
    """Goes after any callback that asks for a save."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:  # The Trainer would mix its files with those of a save cut short.
            draft = self.folder / UNFINISHED / f"checkpoint-{state.global_step}"
            shutil.rmtree(draft, ignore_errors=True)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tidy(self.folder)

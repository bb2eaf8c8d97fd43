"""Distributed checkpoints, which resume under any layout."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from examples import outputs


class Checkpoints:
    """`settings` are what a run must share with the one that it goes on from."""

    def __init__(
        self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, settings: Any
    ) -> None:
        self.folder, self.model, self.optimizer, self.settings = folder, model, optimizer, settings

    def _whole_ones(self) -> list[Path]:
        """Oldest first. The metadata is written last."""
        found = outputs.numbered(self.folder, "step-")
        return [path for _, path in found if (path / ".metadata").is_file()]

    def save(self, curve: dict[int, float]) -> None:
        weights, optimizer = get_state_dict(self.model, self.optimizer)
        state = {"model": weights, "moments": optimizer["state"]}
        state["run"] = (self.settings, curve)  # type: ignore[assignment]
        path = self.folder / f"step-{max(curve)}"
        try:
            dcp.save(state, checkpoint_id=path)
        except dcp.CheckpointException as error:
            raise SystemExit(f"cannot write a checkpoint in {self.folder}: {error}") from None
        if not dist.is_initialized() or dist.get_rank() == 0:
            found = self._whole_ones()
            for older in found[: found.index(path)]:
                outputs.remove(older, [".metadata", *(x.name for x in older.glob("__*.distcp"))])

    def resume(self) -> dict[int, float]:
        """Returns the held-out losses so far, by step."""
        if not (found := self._whole_ones()):
            return {}
        run: dict[str, Any] = {"run": None}
        self._load(run, found[-1])
        settings, curve = run["run"]
        if other := [name for name in settings if settings[name] != self.settings.get(name)]:
            raise SystemExit(f"cannot resume: {found[-1]} was trained with another {other[0]}")
        # Not the optimizer's options, some of which depend on the layout.
        weights, optimizer = get_state_dict(self.model, self.optimizer)
        self._load({"model": weights, "moments": optimizer["state"]}, found[-1])
        set_state_dict(
            self.model, self.optimizer, model_state_dict=weights, optim_state_dict=optimizer
        )
        return dict(curve)

    @staticmethod
    def _load(state: dict[str, Any], path: Path) -> None:
        try:
            dcp.load(state, checkpoint_id=path)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise SystemExit(f"cannot resume from {path}: {cause}") from None

"""Trains the same classifier with and without depth, in one process or under torchrun."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from examples import report
from moda_dispatch.nn import record_depth_share

ON_GPU = torch.cuda.is_available()
EVALUATIONS = 12
Batch = tuple[Tensor, Tensor]  # inputs and their classes


class Task(NamedTuple):
    name: str
    build: Callable[[bool], nn.Module]  # takes whether to use depth
    draw_batch: Callable[[torch.Generator], Batch]
    held_out: Batch
    learning_rate: float


@contextlib.contextmanager
def _process_group() -> Iterator[torch.device]:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else None
    if device is not None:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if ON_GPU else "gloo")
    try:
        yield device or torch.device("cpu")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _loss(model: nn.Module, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the loss and the accuracy."""
    inputs, classes = (x.to(device) for x in batch)
    with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU):
        logits = model(inputs).flatten(0, -2).float()
    classes = classes.flatten()
    return F.cross_entropy(logits, classes), (logits.argmax(-1) == classes).float().mean()


def _train(
    model: nn.Module, name: str, task: Task, args: argparse.Namespace, device: torch.device
) -> dict[int, float]:
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    data = torch.Generator().manual_seed(args.seed * 2**16 + _rank())
    curve = {}
    with tqdm(range(1, args.steps + 1), name, mininterval=1, disable=_rank() > 0) as progress:
        for step in progress:
            done = (step - 0.5) / args.steps
            schedule = min(10 * done, (1 + math.cos(math.pi * done)) / 2)
            optimizer.param_groups[0]["lr"] = task.learning_rate * schedule
            _loss(trained, task.draw_batch(data), device)[0].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if (args.steps - step) % max(1, args.steps // EVALUATIONS) == 0:
                with torch.no_grad():
                    curve[step] = float(_loss(model, task.held_out, device)[0])
                progress.set_postfix_str(f"held-out loss {curve[step]:.3f}", refresh=False)
    return curve


@torch.no_grad()
def _depth_shares(model: nn.Module, task: Task, device: torch.device) -> list[float]:
    with record_depth_share(model) as shares:
        _loss(model, task.held_out, device)
    return [float(share.mean()) for share in shares]


def compare(task: Task, args: argparse.Namespace) -> None:
    """Both models start from the same weights and see the same batches."""
    report.make_folder(args.out)
    torch.manual_seed(args.seed)
    with _process_group() as device:
        moda, plain = task.build(True).to(device), task.build(False).to(device)
        plain.load_state_dict(moda.state_dict(), strict=False)
        models = {"with depth": moda, "without": plain}
        shares = {"before training": _depth_shares(moda, task, device)}
        losses = {name: _train(model, name, task, args, device) for name, model in models.items()}
        shares["after"] = _depth_shares(moda, task, device)
        if _rank() > 0:
            return
    accuracies = {}
    for name, model in models.items():
        with torch.no_grad():
            loss, accuracies[name] = map(float, _loss(model, task.held_out, device))
        size = sum(x.numel() for x in model.parameters())
        print(f"{name:<10}  loss {loss:.3f}  accuracy {accuracies[name]:.1%}  {size:,} weights")
    print("share of attention on depth, by layer:", *(f"{x:.2f}" for x in shares["after"]))
    report.save(args.out / task.name, losses, shares, accuracy=accuracies)

"""Trains the same classifier with and without depth, in one process or under torchrun."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from examples import outputs, report
from examples.layout import Layout, clip_gradients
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
    data: str = ""  # tells its checkpoints from those on other data


@contextlib.contextmanager
def _process_group() -> Iterator[torch.device]:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else None
    if device is not None:
        torch.cuda.set_device(device)
    if starts := dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if ON_GPU else "gloo")
    try:
        yield device or torch.device("cpu")
    finally:
        if starts:
            dist.destroy_process_group()


def _loss(model: nn.Module, batch: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the loss and the accuracy."""
    inputs, classes = (x.to(device) for x in batch)
    with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU):
        logits = model(inputs).flatten(0, -2).float()
    classes = classes.flatten()
    return F.cross_entropy(logits, classes), (logits.argmax(-1) == classes).float().mean()


@torch.no_grad()
def _evaluate(model: nn.Module, task: Task, layout: Layout) -> tuple[float, float, Tensor]:
    """The held-out loss and accuracy, and each layer's share of attention on each slot."""
    layout.share_tokens(model, None)
    with record_depth_share(model, per_slot=True) as shares:
        loss, accuracy = _loss(model, task.held_out, layout.device)
    means = pad_sequence([share.flatten(0, -2).mean(0) for share in shares], batch_first=True)
    return float(loss), float(accuracy), layout.mean_over_heads(means)


def _train(
    model: nn.Module, name: str, task: Task, args: argparse.Namespace, layout: Layout
) -> dict[int, float]:
    trained = layout.apply(model)
    # One fused step cannot take DTensors from different meshes.
    speed: Any = {"fused": True} if layout.heads_mesh is None else {"foreach": False}
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), **speed)
    data = torch.Generator().manual_seed(args.seed * 2**16 + layout.data_rank)
    curve, saved = {}, None
    if getattr(args, "checkpoints", None):
        from examples.checkpoints import Checkpoints

        settings = {"seed": args.seed, "number of steps": args.steps, "text": task.data}
        saved = Checkpoints(args.checkpoints / name.replace(" ", "-"), model, optimizer, settings)
        curve = saved.resume()
    resumed = max(curve, default=0)
    with tqdm(range(1, args.steps + 1), name, mininterval=1, disable=layout.rank > 0) as progress:
        for step in progress:
            batch = task.draw_batch(data)
            if step <= resumed:
                continue
            done = (step - 0.5) / args.steps
            schedule = min(10 * done, (1 + math.cos(math.pi * done)) / 2)
            optimizer.param_groups[0]["lr"] = task.learning_rate * schedule
            _loss(trained, layout.share_tokens(model, batch), layout.device)[0].backward()
            clip_gradients(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if (args.steps - step) % max(1, args.steps // EVALUATIONS) == 0:
                layout.share_tokens(model, None)
                with torch.no_grad():
                    curve[step] = float(_loss(model, task.held_out, layout.device)[0])
                progress.set_postfix_str(f"held-out loss {curve[step]:.3f}", refresh=False)
                if saved is not None:
                    saved.save(curve)
    return curve


def compare(task: Task, args: argparse.Namespace) -> None:
    """Both models start from the same weights and see the same batches."""
    report.prepare(args.out / task.name)
    if getattr(args, "checkpoints", None):
        outputs.prepare(args.checkpoints)
    torch.manual_seed(args.seed)
    with _process_group() as device:
        layout = Layout(args, device)
        moda, plain = task.build(True).to(device), task.build(False).to(device)
        plain.load_state_dict(moda.state_dict(), strict=False)
        models = {"with depth": moda, "without": plain}
        shares = {"before training": _evaluate(moda, task, layout)[2].sum(1).tolist()}
        losses = {name: _train(model, name, task, args, layout) for name, model in models.items()}
        results = {name: _evaluate(model, task, layout) for name, model in models.items()}
    if layout.rank > 0:
        return
    for name, (loss, accuracy, _) in results.items():
        size = sum(x.numel() for x in models[name].parameters())
        print(f"{name:<10}  loss {loss:.3f}  accuracy {accuracy:.1%}  {size:,} weights")
    by_slot = results["with depth"][2]
    shares["after"] = by_slot.sum(1).tolist()
    print("share of attention on depth, by layer:", *(f"{x:.2f}" for x in shares["after"]))
    accuracies = {name: accuracy for name, (_, accuracy, _) in results.items()}
    report.save(args.out / task.name, losses, shares, by_slot.tolist(), accuracy=accuracies)

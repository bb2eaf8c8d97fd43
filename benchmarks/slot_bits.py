"""What 8-bit slots cost a model: a byte-level one, trained on Python's standard library."""

import itertools
import multiprocessing
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contenders import relative_error
from examples.trunk import Trunk

LAYERS, DIM, STEPS, BATCH, TOKENS, RATE = 16, 384, 500, 32, 256, 7e-4
BLOCK: dict[str, Any] = {"heads": 6, "kv_heads": 2, "qk_norm": True, "post_norm": True}
KINDS = {"no depth": (False, None), "bfloat16": (True, None), "8 bits": (True, 8)}
SEEDS = (0, 1)


def _train(kind: str, seed: int) -> dict[str, float]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(file.read_bytes() for file in files))
    data = torch.frombuffer(text, dtype=torch.uint8).cuda()
    torch.manual_seed(seed)  # Every kind gets the same weights and batches.
    trunk = Trunk(LAYERS, DIM, **BLOCK)
    trunk.depth, trunk.slot_bits = KINDS[kind]
    model = nn.Sequential(nn.Embedding(256, DIM), trunk, nn.Linear(DIM, 256)).cuda()

    def loss(starts: Tensor, narrow: bool = True) -> Tensor:
        runs = data[starts[:, None] + torch.arange(TOKENS + 1, device="cuda")].long()
        with torch.autocast("cuda", torch.bfloat16, narrow):
            return F.cross_entropy(model(runs[:, :-1]).flatten(0, 1), runs[:, 1:].flatten())

    seen = len(data) * 9 // 10
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, STEPS, pct_start=0.15, cycle_momentum=False
    )
    for starts in torch.randint(seen - TOKENS, (STEPS, BATCH)).cuda():
        optimizer.zero_grad()
        loss(starts).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    held_out = torch.linspace(seen, len(data) - TOKENS - 2, 8 * BATCH).long().cuda()
    with torch.no_grad():
        report = {"held-out loss": float(loss(held_out))}
    if trunk.depth:

        def gradient(narrow: bool) -> Tensor:
            grads = torch.autograd.grad(loss(held_out[::8], narrow), list(model.parameters()))
            return torch.cat([grad.flatten() for grad in grads])

        got, trunk.slot_bits = gradient(True), None
        exact = gradient(False)
        report["gradient's distance from float32"] = relative_error(got, exact)
    return report


def run() -> dict[str, Any]:
    """The runs are bound by the host, so they share the GPU."""
    jobs = list(itertools.product(KINDS, SEEDS))
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        reports = pool.map(_train, *zip(*jobs, strict=True))
        return {f"{kind}, seed {seed}": x for (kind, seed), x in zip(jobs, reports, strict=True)}

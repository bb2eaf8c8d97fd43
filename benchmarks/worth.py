"""Does depth pay? Trains small language models with and without it, and repeats no batch."""

import functools
import gc
import math
import statistics
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import contenders, corpus
from benchmarks.timing import Step, graphed, graphed_together, median_ms, progress
from examples.trunk import Trunk

LAYERS, DIM, VOCABULARY = 24, 256, 8192
BLOCK: dict[str, Any] = {"heads": 4, "kv_heads": 2, "ffn": 768, "qk_norm": True}
BATCH, TOKENS, STEPS, HELD_OUT_BATCHES = 32, 512, 1200, 48
WARM_UP, DECAY = 0.08, 0.6  # shares of the steps
MATRIX_RATE, EMBEDDING_RATE, OTHER_RATE = 0.012, 5e-2, 3e-3
POST_NORM_FACTORS = (1.0, 0.4, 0.15)  # on those rates. The model with no depth picks one.
SEEDS = {"pre-norm": (0, 1), "post-norm": (0,)}


class Variant(NamedTuple):
    writers: int | None  # evenly spaced blocks, of two slots each; None is all of them
    value_residual: bool = False
    steps: float = 1.0  # times STEPS


BASELINE, LONGER = "no depth", "no depth, 20% more steps"
VARIANTS = {
    BASELINE: Variant(0),
    LONGER: Variant(0, steps=1.2),
    "all slots": Variant(None),
    "8 slots": Variant(4),
    "value residual": Variant(0, True),
    "value residual and 8 slots": Variant(4, True),
}


class MixedValues(nn.Module):
    """A value residual (Zhou et al., 2024): a learnt mix of a layer's values and the first's."""

    def __init__(self, projection: nn.Module, first: list[Tensor]) -> None:
        super().__init__()
        self.projection, self.first = projection, first
        self.mix = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        own: Tensor = self.projection(x)
        mix = self.mix.to(own.dtype)
        return torch.addcmul(mix[0] * own, mix[1], self.first[0])


def build(variant: Variant, post_norm: bool, seed: int) -> nn.Sequential:
    """A weight's first values depend on the seed and its name, so the variants share them."""
    count = variant.writers
    writers = None if count is None else [LAYERS * i // count for i in range(count)]
    trunk = Trunk(LAYERS, DIM, slot_layers=writers, post_norm=post_norm, **BLOCK)
    model = nn.Sequential(nn.Embedding(VOCABULARY, DIM), trunk, nn.Linear(DIM, VOCABULARY, False))
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            ends_branch = name.endswith(("o_proj.weight", "down_proj.weight"))
            std = (
                0.6 * DIM**-0.5 if not ends_branch else 0.6 * (2 * LAYERS * weight.shape[1]) ** -0.5
            )
            std = {"0.weight": 1.0, "2.weight": 0.3 * std}.get(name, std)
            generator = torch.Generator(weight.device)
            generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            nn.init.normal_(weight, std=std, generator=generator)
    if variant.value_residual:
        first, *rest = (block.attention for block in trunk.blocks)
        values: list[Tensor] = []
        first.v_proj.register_forward_hook(lambda _, __, out: values.append(out))
        # Held longer, they would keep the last step's graph alive.
        trunk.register_forward_hook(lambda *_: values.clear())
        for attention in rest:
            attention.v_proj = MixedValues(attention.v_proj, values)
    return model


def _orthogonal(x: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration, on a batch of matrices."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).bfloat16()
    for _ in range(5):
        square = x @ x.mT
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return x.float()


class Trainer:
    """Muon for the blocks' matrices, and AdamW for the rest.

    `torch.optim.Muon` takes one matrix at a time, which is thousands of small launches here.
    """

    def __init__(self, variant: Variant, post_norm: bool, seed: int, device: str) -> None:
        with torch.device(device):
            self.model = build(variant, post_norm, seed)
            self.text = torch.randint(VOCABULARY, (BATCH, TOKENS + 1))
            self.factor = torch.zeros(())  # on the rates
        embed, trunk, head = self.model
        by_shape: dict[Any, list[Any]] = defaultdict(list)
        for weight in trunk.parameters():
            by_shape[weight.shape if weight.ndim == 2 else None].append(weight)
        others: Any = [embed.weight], [head.weight, *by_shape.pop(None)]
        self.matrices = [(x, torch.zeros_like(torch.stack(x))) for x in by_shape.values()]
        self.adam = torch.optim.AdamW(
            [{"params": x, "lr": self.factor.clone()} for x in others],
            betas=(0.9, 0.95), weight_decay=0, fused=True, capturable=device == "cuda",
        )  # fmt: skip

    def loss(self, text: Tensor) -> Tensor:
        with torch.autocast(text.device.type, torch.bfloat16, cache_enabled=False):
            return F.cross_entropy(self.model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())

    def step(self) -> None:
        self.model.zero_grad()
        self.loss(self.text).backward()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            rates = (EMBEDDING_RATE, OTHER_RATE)
            for group, rate in zip(self.adam.param_groups, rates, strict=True):
                group["lr"].copy_(self.factor * rate)
            self.adam.step()
            for weights, momentum in self.matrices:
                grad = torch.stack([x.grad for x in weights])
                update = _orthogonal(grad.lerp(momentum.lerp_(grad, 0.05), 0.95))
                rate = MATRIX_RATE * max(1, grad.shape[1] / grad.shape[2]) ** 0.5
                torch._foreach_sub_(weights, list(update.contiguous() * (self.factor * rate)))


def rows_needed() -> int:
    return BATCH * (HELD_OUT_BATCHES + round(STEPS * VARIANTS[LONGER].steps))


def held_out_loss(rows: Tensor, name: str, norm: str, seed: int, factor: float) -> float:
    gc.collect()
    held_out, rows = rows.tensor_split([HELD_OUT_BATCHES * BATCH])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    trainer = Trainer(VARIANTS[name], norm == "post-norm", seed, rows.device.type)
    step = graphed(trainer.step) if rows.is_cuda else trainer.step  # Its rehearsal has a rate of 0.
    steps = round(STEPS * VARIANTS[name].steps)
    for index, batch in enumerate(order.to(rows.device).split(BATCH)[:steps]):
        trainer.text.copy_(rows[batch])
        rising, falling = (index + 1) / (WARM_UP * STEPS), (steps - index) / (DECAY * steps)
        trainer.factor.fill_(factor * min(rising, 1, falling))
        step()
    with torch.no_grad():
        loss = statistics.mean(trainer.loss(x.long()).item() for x in held_out.split(BATCH))
    progress(f"  {norm}, {name}, seed {seed}, rates times {factor}: {loss:.4f}")
    return loss if math.isfinite(loss) else math.inf


def losses(rows: Tensor, norm: str) -> dict[str, Any]:
    train = functools.cache(functools.partial(held_out_loss, rows))
    factors = POST_NORM_FACTORS if norm == "post-norm" else (1.0,)
    factor = min(factors, key=lambda each: train(BASELINE, norm, 0, each))
    by_seed = {
        f"seed {seed}": {name: train(name, norm, seed, factor) for name in VARIANTS}
        for seed in SEEDS[norm]
    }
    mean = {name: statistics.mean(x[name] for x in by_seed.values()) for name in VARIANTS}
    return {"rates times": factor, **by_seed, "loss": mean}


def costs(norm: str) -> dict[str, float]:
    """Each variant's training time over the baseline's, from steps that take turns."""
    steps: dict[str, Step] = {
        name: Trainer(variant, norm == "post-norm", 0, "cuda").step
        for name, variant in VARIANTS.items()
        if name != LONGER
    }
    times = median_ms(graphed_together(steps), round_ms=100)
    times[LONGER] = times[BASELINE] * VARIANTS[LONGER].steps
    return {name: times[name] / times[BASELINE] for name in VARIANTS}


def rows_of(path: Path | None) -> Tensor:
    return corpus.tokens(path, rows_needed() * (TOKENS + 1), VOCABULARY).view(-1, TOKENS + 1)


def run(path: Path | None, norm: str) -> dict[str, Any]:
    if not contenders.peer("tokenizers"):
        return {"skipped": "it needs tokenizers"}
    return {norm: losses(rows_of(path).cuda(), norm) | {"cost": costs(norm)}}

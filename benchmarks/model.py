"""A training step of the paper's 700M language model, with weights and AdamW in bfloat16."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from benchmarks import contenders
from benchmarks.timing import Step, graphed, median_ms, progress
from examples.trunk import Trunk
from moda_dispatch import moda_attention
from moda_dispatch.nn import DepthStream

LAYERS, DIM, TOKENS, VOCABULARY = 36, 1024, 4096, 50_304
BLOCK: dict[str, Any] = {
    "heads": 16,
    "kv_heads": 8,
    "ffn": 4096,
    "qk_norm": True,
    "post_norm": True,
}
BATCHES = (1, 2, 4)
LARGEST_LEGACY_BATCH = 2  # Concatenation's memory is quadratic in layers.
CHECKED_LAYERS = 12  # enough slots for a ledger
GRADIENT_TOLERANCE = 5e-2  # between two bfloat16 runs
_CACHED = ("cached_k", "cached_v")


def _directly(
    attend: Callable[..., Tensor], stream: Any, *qkv: Tensor, **_: Any
) -> tuple[Tensor, Any]:
    return attend(*qkv), stream


def _legacy(module: ModuleType, q: Tensor, k: Tensor, v: Tensor, *depth: Tensor) -> Tensor:
    group = q.shape[2] // k.shape[2]
    cached = {name: x.flatten(1, 2) for name, x in zip(_CACHED, depth, strict=False)}
    q = rearrange(q, "b t (h g) d -> b (t g) h d", g=group)
    out: Tensor = module.parallel_moda(q, k, v, moda_group_num=group, warn_shape=False, **cached)
    return rearrange(out, "b (t g) h d -> b t (h g) d", g=group)


def _concatenating(attention: Callable[..., Tensor]) -> dict[str, Any]:
    """The stream is a list of (keys, values) pieces, which each block concatenates once."""

    def attend(stream: list[Any], *qkv: Tensor, **_: Any) -> tuple[Tensor, Any]:
        depth = [torch.cat(pieces, 2) for pieces in zip(*stream, strict=True)]
        return attention(*qkv, *depth), [depth] if depth else []

    return {
        "empty": lambda capacity: [],
        "append": lambda stream, k, v: [*stream, (k.unsqueeze(2), v.unsqueeze(2))],
        "attend": attend,
    }


def _variants(batch: int) -> dict[str, tuple[bool, dict[str, Any]]]:
    """For each contender, whether it has depth, and what replaces `DepthStream`'s functions."""
    variants: dict[str, tuple[bool, dict[str, Any]]] = {
        "MoDA": (True, {}),
        "no depth, auto": (False, {}),
    }
    calls = contenders.depth_free_calls(causal=True)
    for label, name in (("cuDNN", "SDPA cuDNN"), ("flash-attn 4", "flash-attn 4")):
        if name in calls:
            attend = functools.partial(_directly, calls[name])
            variants[f"no depth, {label}"] = False, {"attend": attend}
    if batch <= LARGEST_LEGACY_BATCH and (legacy := contenders.peer("legacy_moda")):
        functions = _concatenating(functools.partial(_legacy, legacy))
        variants["legacy with concatenation"] = True, functions
    return variants


class Trainer:
    def __init__(self, layers: int, batch: int, depth: bool = True) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.trunk = Trunk(layers, DIM, depth, **BLOCK)
            ends = nn.Embedding(VOCABULARY, DIM), nn.Linear(DIM, VOCABULARY, bias=False)
            self.model = nn.Sequential(ends[0], self.trunk, ends[1]).bfloat16()
            self.text = torch.randint(VOCABULARY, (batch, TOKENS + 1))
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=1e-5, fused=True, capturable=True
        )

    def backward(self, depth: bool, functions: dict[str, Any]) -> None:
        self.optimizer.zero_grad()
        self.trunk.depth = depth
        with _replaced(functions):
            logits = self.model(self.text[:, :-1])
        F.cross_entropy(logits.flatten(0, 1), self.text[:, 1:].flatten()).backward()

    def step(self, depth: bool, functions: dict[str, Any]) -> None:
        self.backward(depth, functions)
        self.optimizer.step()


def _replaced(functions: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.multiple(DepthStream, **functions) if functions else contextlib.nullcontext()


def check(batch: int) -> None:
    trainer, first = Trainer(CHECKED_LAYERS, batch), dict[bool, Tensor]()
    variants = {"concatenation": (True, _concatenating(moda_attention))} | _variants(batch)
    for name, (depth, functions) in variants.items():
        progress(f"  checking {name}")
        trainer.backward(depth, functions)
        grads = [x.grad.flatten() for x in trainer.trunk.parameters() if x.grad is not None]
        gradient = torch.cat(grads).float()
        expected = first.setdefault(depth, gradient)
        contenders.require_within(f"{name}: the gradient", gradient, expected, GRADIENT_TOLERANCE)


def _peak_gb(layers: int, batch: int, depth: bool, functions: dict[str, Any]) -> float:
    before = torch.cuda.memory_allocated()
    trainer = Trainer(layers, batch, depth)
    trainer.step(depth, functions)
    torch.cuda.reset_peak_memory_stats()
    trainer.step(depth, functions)
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def _over_no_depth(figures: dict[str, float]) -> float:
    return figures["MoDA"] / min(x for name, x in figures.items() if name.startswith("no depth"))


def _timed(steps: Mapping[str, Step]) -> dict[str, Any]:
    times = median_ms(steps, rounds=3, round_ms=300)
    report = {"step ms": times, "time / fastest without depth": _over_no_depth(times)}
    if "legacy with concatenation" in times:
        report["speed-up over legacy"] = times["legacy with concatenation"] / times["MoDA"]
    return report


def _one_batch_size(batch: int) -> dict[str, Any]:
    check(batch)
    variants = _variants(batch)
    memory = {name: _peak_gb(LAYERS, batch, *variant) for name, variant in variants.items()}
    trainer = Trainer(LAYERS, batch)
    steps = {name: functools.partial(trainer.step, *variant) for name, variant in variants.items()}
    report = _timed(steps)
    report |= {"peak GB": memory, "memory / least without depth": _over_no_depth(memory)}
    if batch == 1:  # where the host is slower than the GPU
        pool = torch.cuda.graph_pool_handle()
        report["in a CUDA graph"] = _timed({name: graphed(x, pool) for name, x in steps.items()})
    return report


def run() -> dict[str, Any]:
    report = {f"B={batch}": _one_batch_size(batch) for batch in BATCHES}
    shallow, deep = (_peak_gb(n, 1, True, {}) - _peak_gb(n, 1, False, {}) for n in (36, 72))
    return report | {"depth GB": {"36 layers": shallow, "72 layers": deep, "ratio": deep / shallow}}

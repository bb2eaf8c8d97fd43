"""A language model's training step, with weights and AdamW in bfloat16."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from benchmarks import contenders
from benchmarks.timing import Step, graphed_together, median_ms, progress
from examples.trunk import Trunk
from moda_dispatch import moda_attention
from moda_dispatch.nn.heads import norm_and_rotate

VOCABULARY = 50_304
BLOCK: dict[str, Any] = {"qk_norm": True, "post_norm": True}
LARGEST_LEGACY_BATCH = 2  # Concatenation's memory is quadratic in layers.
CHECKED_LAYERS = 12  # enough to fill a ledger
GRADIENT_TOLERANCE = 5e-2  # between two bfloat16 runs
_CACHED = ("cached_k", "cached_v")


class Run(NamedTuple):
    layers: int
    dim: int
    ffn: int
    batch: int
    compiled: bool = False  # each block, and the loss
    sharded: bool = False  # each block, by FSDP2 in a world of one
    device: str = "cuda"
    tokens: int = 4096
    heads: int = 16
    kv_heads: int = 8


RUNS = {
    "700M, B=4, compiled": Run(36, 1024, 4096, 4, compiled=True),
    "1.7B, B=2, compiled": Run(28, 2048, 6144, 2, compiled=True),
    "deep, B=8, compiled": Run(64, 768, 2048, 8, True, tokens=2048, heads=12, kv_heads=12),
    "700M, B=4, eager": Run(36, 1024, 4096, 4),
    "700M, B=1, eager": Run(36, 1024, 4096, 1),
}


class Variant(NamedTuple):
    depth: bool = True
    slot_bits: int | None = None
    replaced: Mapping[str, Any] = {}  # functions of `moda_dispatch.nn`, by their paths in it
    few: bool = False  # two slots from each of four evenly spaced blocks


def _directly(
    attend: Callable[..., Tensor], stream: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> tuple[Tensor, Any]:
    return attend(_transformed("q", q, options), _transformed("k", k, options), v), stream


def _transformed(name: str, x: Tensor, options: dict[str, Any]) -> Tensor:
    return norm_and_rotate(x, options[f"{name}_norm"], options["rotation"], options["backend"])


def _legacy(module: ModuleType, q: Tensor, k: Tensor, v: Tensor, *depth: Tensor) -> Tensor:
    group = q.shape[2] // k.shape[2]
    cached = {name: x.flatten(1, 2) for name, x in zip(_CACHED, depth, strict=False)}
    q = rearrange(q, "b t (h g) d -> b (t g) h d", g=group)
    out: Tensor = module.parallel_moda(q, k, v, moda_group_num=group, warn_shape=False, **cached)
    return rearrange(out, "b (t g) h d -> b t (h g) d", g=group)


def _concatenating(attention: Callable[..., Tensor]) -> dict[str, Any]:
    """The stream is a list of (keys, values) pieces, which each block concatenates once."""

    def attend(stream: list[Any], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        depth = [torch.cat(pieces, 2) for pieces in zip(*stream, strict=True)]
        q, k = _transformed("q", q, options), _transformed("k", k, options)
        stream = [depth] * bool(depth) + [(k[:, :, None], v[:, :, None])] * options["append"]
        return attention(q, k, v, *depth), stream

    def append(stream: list[Any], both: Tensor, _: None, **options: Any) -> list[Any]:
        k, v = both.unbind(2)
        return [*stream, (_transformed("k", k, options)[:, :, None], v[:, :, None])]

    return {
        "DepthStream.empty": lambda capacity, slot_bits=None: [],
        "DepthStream.append": append,
        "DepthStream.attend": attend,
        "block.head_sizes": lambda stream: stream[-1][1].shape[3:],
    }


def variants(run: Run) -> dict[str, Variant]:
    field = {"MoDA": Variant(), "8-bit slots": Variant(slot_bits=8), "no depth": Variant(False)}
    field["8 slots"] = Variant(few=True)
    if run.compiled:
        return field
    calls = contenders.depth_free_calls(causal=True)
    for label, name in (("cuDNN", "SDPA cuDNN"), ("flash-attn 4", "flash-attn 4")):
        if name in calls:
            attend = functools.partial(_directly, calls[name])
            field[f"no depth, {label} called directly"] = Variant(
                False, None, {"DepthStream.attend": attend}
            )
    if run.batch <= LARGEST_LEGACY_BATCH and (legacy := contenders.peer("legacy_moda")):
        field["legacy"] = Variant(replaced=_concatenating(functools.partial(_legacy, legacy)))
    return field


def _loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), targets.flatten())


@contextlib.contextmanager
def _replacing(functions: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path, function in functions.items():
            stack.enter_context(mock.patch(f"moda_dispatch.nn.{path}", function))
        yield


class Trainer:
    def __init__(self, run: Run, depth: bool = True, few: bool = False) -> None:
        torch.manual_seed(0)
        options = BLOCK | {"ffn": run.ffn, "heads": run.heads, "kv_heads": run.kv_heads}
        writers = [run.layers * i // 4 for i in range(4)] if few else None
        with torch.device(run.device):
            self.trunk = Trunk(run.layers, run.dim, depth, slot_layers=writers, **options)
            self.embed = nn.Embedding(VOCABULARY, run.dim)
            self.head = nn.Linear(run.dim, VOCABULARY, bias=False)
            self.text = torch.randint(VOCABULARY, (run.batch, run.tokens + 1))
        ends = nn.ModuleList([self.embed, self.head]).bfloat16()
        for module in (*self.trunk.bfloat16().blocks, self.trunk):
            if run.sharded:
                fully_shard(module)
        groups: list[dict[str, Any]] = [{"params": x.parameters()} for x in (self.trunk, ends)]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-5, fused=True, capturable=True)
        self.loss = torch.compile(_loss, fullgraph=True, dynamic=False) if run.compiled else _loss
        for block in self.trunk.blocks if run.compiled else ():
            block.compile(fullgraph=True, dynamic=False)

    def backward(self, variant: Variant) -> None:
        self.optimizer.zero_grad()
        self.trunk.depth, self.trunk.slot_bits = variant.depth, variant.slot_bits
        with _replacing(variant.replaced):
            x = self.trunk(self.embed(self.text[:, :-1]))
            self.loss(x, self.head.weight, self.text[:, 1:]).backward()

    def step(self, variant: Variant) -> None:
        self.backward(variant)
        self.optimizer.step()

    def gradient(self, variant: Variant) -> Tensor:
        self.backward(variant)
        grads = [x.grad.flatten() for x in self.trunk.parameters() if x.grad is not None]
        return torch.cat(grads).float()


def check(run: Run) -> None:
    """Against eager mode, with the slots concatenated."""
    capacity, run = 2 * run.layers - 2, run._replace(layers=CHECKED_LAYERS)

    @functools.cache
    def expected(depth: bool, few: bool) -> Tensor:
        plain = Variant(depth, replaced=_concatenating(moda_attention) if depth else {})
        return Trainer(run._replace(compiled=False), few=few).gradient(plain)

    for name, variant in variants(run).items():
        progress(f"  checking {name}")
        exact = expected(variant.depth, variant.few)
        trainer = Trainer(run, few=variant.few)
        if not variant.few:  # so that these are the compiled graphs that get timed
            trainer.trunk.capacity = capacity
        got = trainer.gradient(variant)
        contenders.require_within(f"{name}: the gradient", got, exact, GRADIENT_TOLERANCE)


def peak_gb(run: Run, variant: Variant) -> float:
    gc.collect()  # An earlier model that was freed midway would count against the peak.
    before = torch.cuda.memory_allocated()
    trainer = Trainer(run, variant.depth, variant.few)
    trainer.step(variant)
    gc.collect()  # Compiling leaves tensors in reference cycles.
    torch.cuda.reset_peak_memory_stats()
    trainer.step(variant)
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def _with_ratios(unit: str, figures: dict[str, float]) -> dict[str, Any]:
    ratios = {name: x / figures["no depth"] for name, x in figures.items() if name != "no depth"}
    return {unit: figures, f"{unit} over no depth": ratios}


def _timed(steps: Mapping[str, Step], rounds: int = 5) -> dict[str, Any]:
    return _with_ratios("ms", median_ms(steps, rounds, round_ms=400))


def steps_of(run: Run) -> dict[str, Step]:
    trainers = {few: Trainer(run, few=few) for few in (False, True)}
    return {name: functools.partial(trainers[x.few].step, x) for name, x in variants(run).items()}


def measure(run: Run) -> dict[str, Any]:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    check(run)
    field = variants(run)
    memory = {name: peak_gb(run, x) for name, x in field.items() if x.depth or not x.replaced}
    steps = steps_of(run)
    report = _timed(steps) | _with_ratios("peak GB", memory)
    graphs = graphed_together({name: x for name, x in steps.items() if "directly" not in name})
    return report | {"in a CUDA graph": _timed(graphs, rounds=3)}


def under_fsdp() -> dict[str, Any]:
    """Depth's cost with and without `fully_shard`, on one GPU."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    report = {}
    try:
        for name, sharded in (("unsharded", False), ("fully_shard", True)):
            run = RUNS["700M, B=4, eager"]._replace(sharded=sharded)
            steps = {
                label: functools.partial(Trainer(run, depth).step, Variant(depth))
                for label, depth in (("MoDA", True), ("no depth", False))
            }
            report[name] = _timed(steps)
    finally:
        dist.destroy_process_group()
    return report


def run() -> dict[str, Any]:
    with torch._dynamo.config.patch(recompile_limit=16):  # Each variant has up to three graphs.
        report = {name: measure(each) for name, each in RUNS.items()}
    runs = (RUNS["700M, B=1, eager"]._replace(layers=layers) for layers in (36, 72))
    shallow, deep = (peak_gb(each, Variant()) - peak_gb(each, Variant(False)) for each in runs)
    return report | {"depth GB": {"36 layers": shallow, "72 layers": deep, "ratio": deep / shallow}}

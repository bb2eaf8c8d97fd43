"""A step of OLMo-core's own train module on the paper's model: with 8 slots, and as it comes."""

import contextlib
import dataclasses
import functools
import gc
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import contenders
from benchmarks.timing import Step, median_ms, progress
from examples import one_process

OURS, MODEL, BATCH = "8 slots", "700M-8-slots", 4
LAYOUTS = {
    "unsharded": ["train_module.dp_config=null", "train_module.autocast_precision=bfloat16"],
    "FSDP2, in a world of one": [],
}


def _step(trainer: Any, ids: torch.Tensor) -> None:
    trainer.global_step += 1
    trainer.train_module.train_batch({"input_ids": ids})
    trainer.train_module.optim_step()
    trainer.train_module.zero_grads()


def step_of(name: str, folder: Path, overrides: list[str]) -> Step:
    """Any name but ours is that of one of OLMo-core's attention backends."""
    from olmo_core.nn.transformer import TransformerConfig

    from examples.olmo import configs
    from examples.olmo.__main__ import trainer_for, write_tokens

    progress(f"  building {name}")
    write_tokens(tokens := folder / "tokens.npy")
    config = configs.experiment(MODEL, folder, tokens, torch.cuda.is_available()).merge(overrides)
    if name != OURS:
        fields = dataclasses.fields(TransformerConfig)
        stock = TransformerConfig(**{x.name: getattr(config.model, x.name) for x in fields})
        config.model = stock.merge([f"block.sequence_mixer.backend={name}"])
    with mock.patch("olmo_core.distributed.parallel._WORLD_MESH", None):  # It allows only one.
        trainer = trainer_for(config)
    ids = torch.randint(config.model.vocab_size, (BATCH, config.dataset.sequence_length))
    return functools.partial(_step, trainer, ids.to(trainer.device))


def _stock_backends() -> list[str]:
    from olmo_core.nn.attention import AttentionBackendName

    found = []
    # flash-attn 4 has the same module as 2, so OLMo-core takes it for that too.
    has_flash_2 = hasattr(contenders.peer("flash_attn"), "flash_attn_func")
    for name in ("torch", *["flash_2"] * has_flash_2, "flash_3", "flash_4"):
        with contextlib.suppress(RuntimeError):
            AttentionBackendName(name).assert_supported()
            found.append(name)
    return found


def measure(overrides: list[str]) -> dict[str, Any]:
    torch.compiler.reset()
    gc.collect()
    with tempfile.TemporaryDirectory() as folder, torch._dynamo.config.patch(recompile_limit=16):
        steps = {x: step_of(x, Path(folder), overrides) for x in (OURS, *_stock_backends())}
        for step in steps.values():
            step()
        times = median_ms(steps, rounds=5, round_ms=600)
    fastest = min(x for name, x in times.items() if name != OURS)
    return {"ms": times, "over the fastest stock model": times[OURS] / fastest}


def run() -> dict[str, Any]:
    if not contenders.peer("olmo_core"):
        return {"skipped": "it needs OLMo-core"}
    one_process.start_unless_launched()
    return {name: measure(overrides) for name, overrides in LAYOUTS.items()}

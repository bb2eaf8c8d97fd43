"""Tokens a second in vLLM: a Qwen3 from `add_depth`, beside vLLM's own Qwen3."""

import contextlib
import copy
import functools
import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.generation import NEW, check, turned_up
from benchmarks.timing import median_ms, progress

QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
_FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {
    "0.6B": dict(zip(_FIELDS, (1024, 3072, 28, 16), strict=True), tie_word_embeddings=True),
    "8B": dict(zip(_FIELDS, (4096, 12288, 36, 32), strict=True)),
}
MODELS = "stock", "all slots", "8 slots"
PREFILL, CONTEXT, REQUESTS = (32, 1024), 192, (8, 128)
ROUNDS = 9
ENGINE = {"dtype": "bfloat16", "max_model_len": 2048, "max_num_seqs": max(REQUESTS)}
ENGINE |= {"kv_cache_memory_bytes": 5 * 2**30, "gpu_memory_utilization": 0.01}  # to share the GPU
ENGINE |= {"skip_tokenizer_init": True}

_engine: Any = None  # Each has a process of its own, so that they start together.


def _start(folder: Path, settings: dict[str, Any]) -> None:
    from vllm import LLM

    global _engine
    _engine = LLM(str(folder), **settings)


def _stop() -> None:
    if _engine is not None:
        _engine.llm_engine.engine_core.shutdown()


def _prompts(size: tuple[int, int], seed: int | None) -> torch.Tensor:
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randint(QWEN3["vocab_size"], size, generator=generator)


def _generate(size: tuple[int, int], seed: int | None, new: int) -> list[list[int]]:
    """Prompts with a seed repeat, so they come from the prefix cache and leave only decoding."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    requests = [{"prompt_token_ids": x} for x in _prompts(size, seed).tolist()]
    return [x.outputs[0].token_ids for x in _engine.generate(requests, greedy, use_tqdm=False)]


def _saved(shape: dict[str, Any], root: Path, device: str) -> dict[str, Any]:
    """The models share their weights, in memory and on disk."""
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, Qwen3Config

    from moda_dispatch.hf import add_depth

    torch.manual_seed(0)
    with torch.device(device):
        stock = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3 | shape), dtype=torch.bfloat16)
    stock.eval().save_pretrained(root / "stock", max_shard_size="100GB")
    models, layers = {"stock": stock}, shape["num_hidden_layers"]
    budget = sorted({n * layers // 8 for n in range(8)})
    for name, slot_layers in (("all slots", None), ("8 slots", budget)):
        model = copy.deepcopy(stock, {id(x): x for x in stock.parameters()})
        ids = _prompts((1, 16), 0).to(device)
        models[name] = turned_up(add_depth(model, input_ids=ids, slot_layers=slot_layers))
        model.config.save_pretrained(root / name)
        (root / name / "model.safetensors").symlink_to(root / "stock/model.safetensors")
        depth = {key: x for key, x in model.state_dict().items() if ".depth_" in key}
        save_file(depth, root / name / "depth.safetensors")
    return {name: model.cpu() for name, model in models.items()}


def _ask(engine: Executor, *job: Any) -> list[list[int]]:
    return engine.submit(_generate, *job).result()


def _race(engines: dict[str, Executor], tokens: int, *job: Any) -> dict[str, Any]:
    steps = {name: functools.partial(_ask, engine, *job) for name, engine in engines.items()}
    times = median_ms(steps, rounds=ROUNDS, on_host=True)
    ratios = {name: times["stock"] / times[name] for name in MODELS[1:]}
    progress(f"  {job}: {ratios}")
    return {"stock, tokens a second": tokens / times["stock"] * 1e3} | ratios


def _one(shape: dict[str, Any], device: str) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines: dict[str, Executor] = {}
        for name in MODELS:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            engines[name] = stack.enter_context(pool)
            stack.callback(pool.submit, _stop)
            pool.submit(exec, "from vllm import LLM", {})  # while the models are made
        models = _saved(shape, root, device)
        torch.cuda.empty_cache()
        for started in [x.submit(_start, root / name, ENGINE) for name, x in engines.items()]:
            started.result()
        sample = (min(REQUESTS), CONTEXT), 1
        tokens = {name: _ask(engine, *sample, NEW) for name, engine in engines.items()}
        report = {"prefill": _race(engines, PREFILL[0] * PREFILL[1], PREFILL, None, 1)}
        for count in REQUESTS:
            report[f"decoding {count}"] = _race(engines, count * NEW, (count, CONTEXT), 0, NEW)
    for name, model in models.items():  # Only now is there room for it.
        chosen = torch.tensor(tokens[name], device=device)
        check(name, model.to(device), _prompts(*sample).to(device), chosen)
    return report


def run(device: str = "cuda") -> dict[str, Any]:
    if not importlib.util.find_spec("vllm"):
        return {"skipped": "it needs vLLM"}
    # Otherwise vLLM opens a socket towards a public address, and reports its use.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    return {name: _one(shape, device) for name, shape in SHAPES.items()}

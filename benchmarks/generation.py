"""Tokens a second, in transformers' `generate`, beside a Llama of the same shape."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders
from benchmarks.timing import median_ms, progress

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32_000}
PROMPT, NEW = 512, 64
ROUNDS = 15  # of one generation each, whose time varies widely with the host
# Depth must take a real share of attention, or tokens would be right without it.
DEPTH_BIAS = 4.0
# Rounding breaks near ties either way, so a token may trail the best by this many standard
# deviations of the logits. In a deep model it may trail by twice what transformers' own tokens do.
TOLERANCE = 0.25

Generate = Callable[[Tensor], Tensor]


def turned_up(converted: Any) -> Any:
    for name, parameter in converted.named_parameters():
        if name.endswith(("depth_bias", "depth_gate")):
            parameter.detach().fill_(DEPTH_BIAS if name.endswith("bias") else 0.5)
    return converted


def _models(device: str) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from moda_dispatch.hf import MoDAConfig, add_depth

    torch.manual_seed(0)
    build = functools.partial(AutoModelForCausalLM.from_config, dtype=torch.bfloat16)
    with torch.device(device):
        llama = build(LlamaConfig(**SHAPE, eos_token_id=None)).eval()
        ours = build(MoDAConfig(**SHAPE, eos_token_id=None, depth_bias=DEPTH_BIAS)).eval()
    converted = add_depth(copy.deepcopy(llama), input_ids=_prompts(1, device))
    return {"Llama": llama, "MoDA": ours, "add_depth": turned_up(converted)}


def _prompts(count: int, device: str) -> Tensor:
    return torch.randint(SHAPE["vocab_size"], (count, PROMPT), device=device)


@torch.no_grad()
def check(name: str, model: Any, prompts: Tensor, tokens: Tensor) -> None:
    """Against one forward pass over the finished text, in float32 and with no cache."""
    text = torch.cat([prompts, tokens[:, :-1]], 1)
    rounded, exact = (
        x(text, use_cache=False, logits_to_keep=NEW).logits
        for x in (model, copy.deepcopy(model).float())
    )
    behind = (exact.amax(-1, keepdim=True) - exact) / exact.std(-1, keepdim=True)
    worst, plain = (
        float(behind.gather(-1, x[..., None]).max()) for x in (tokens, rounded.argmax(-1))
    )
    progress(f"  {name}: a token is {worst:.3g} behind the best; in one pass, {plain:.3g}")
    if tokens.shape[1] != NEW or not worst < max(TOLERANCE, 2 * plain):
        raise SystemExit(f"{name} gave {tokens.shape[1]} tokens, one {worst:.3g} behind the best")


def _race(models: dict[str, Any], field: dict[str, Generate], prompts: Tensor) -> dict[str, Any]:
    for name, generate in field.items():
        progress(f"  checking {name}")
        generate(prompts)  # CUDA graphs are replayed only after a first run.
        check(name, models[name], prompts, generate(prompts).to(prompts.device))
    steps = {name: functools.partial(generate, prompts) for name, generate in field.items()}
    times = median_ms(steps, rounds=ROUNDS, on_host=True)
    return {
        "tokens a second": {name: len(prompts) * NEW / ms * 1e3 for name, ms in times.items()},
        "over Llama's": {x: times["Llama"] / ms for x, ms in times.items() if x != "Llama"},
    }


def _in_transformers(model: Any, cache: str | None, prompts: Tensor) -> Tensor:
    options = {"max_new_tokens": NEW, "do_sample": False, "cache_implementation": cache}
    text: Tensor = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    return text[:, PROMPT:].cpu()


def in_transformers(device: str = "cuda") -> dict[str, Any]:
    if not contenders.peer("transformers"):
        return {"skipped": "it needs transformers"}
    models, report = _models(device), {}
    for label, cache in (("eager", None), ("compiled, static cache", "static")):
        field: dict[str, Generate] = {
            name: functools.partial(_in_transformers, x, cache) for name, x in models.items()
        }
        report[label] = _race(models, field, _prompts(8, device))
    return report

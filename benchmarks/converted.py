"""A training step of a Qwen3 from `add_depth`, beside the stock model on each attention it has."""

import contextlib
import copy
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import contenders
from benchmarks.timing import median_ms, progress

BATCH, TOKENS = 2, 4096
MOST_SPREAD = 0.08  # On an H200 it is 0.055.
QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_1_7B |= {"vocab_size": 151_936, "tie_word_embeddings": True, "use_cache": False}

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def _stock_attentions() -> dict[str, tuple[str, Context]]:
    """Each one's name in transformers, and what to run it under."""
    found: dict[str, tuple[str, Context]] = {
        "stock, SDPA flash-attn 2": ("sdpa", lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
        "stock, SDPA cuDNN": ("sdpa", lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION)),
    }
    if contenders.peer("flash_attn.cute"):
        found["stock, flash-attn 4"] = ("flash_attention_4", contextlib.nullcontext)
    return found


def _twin(model: Any) -> Any:
    """A copy that shares the weights, since four models of this size would not fit in 80 GB."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


class Trainer:
    def __init__(
        self, model: Any, optimizer: Any, text: Tensor, context: Context, compiled: bool
    ) -> None:
        self.model, self.optimizer = model.train(), optimizer
        self.text, self.context = text, context
        if compiled:
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
            for layer in model.model.layers:
                layer.compile(dynamic=False)

    def backward(self) -> None:
        with self.context():
            self.model(self.text, labels=self.text).loss.backward()

    def gradient(self) -> Tensor:
        """The first layer's, which passes through all the rest."""
        self.backward()
        grads = [x.grad.flatten() for x in self.model.model.layers[0].mlp.parameters()]
        self.optimizer.zero_grad()
        return torch.cat(grads)

    def step(self) -> None:
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def checked_trainers(stock: Any, text: Tensor, compiled: bool) -> dict[str, Trainer]:
    from moda_dispatch.hf import add_depth

    converted, field = add_depth(_twin(stock), input_ids=text[:, :256]), {}
    optimizer = torch.optim.AdamW(converted.parameters(), lr=1e-5, fused=True)
    for name, (implementation, context) in _stock_attentions().items():
        (model := _twin(stock)).set_attn_implementation(implementation)
        field[name] = Trainer(model, optimizer, text, context, compiled)
    expected, *others = (x.gradient() for x in field.values())
    # Rounding alone sets the stock attentions apart, by more with each layer.
    spread = max(contenders.relative_error(x, expected) for x in others)
    if not spread < MOST_SPREAD:
        raise SystemExit(f"the stock attentions' gradients differ by {spread:.3g} of their norm")
    ours = Trainer(converted, optimizer, text, contextlib.nullcontext, compiled)
    progress(f"  checking add_depth, where the stock gradients differ by {spread:.3g}")
    contenders.require_within("add_depth: the gradient", ours.gradient(), expected, 2 * spread)
    return field | {"add_depth": ours}


def measure(transformers: Any, compiled: bool) -> dict[str, Any]:
    """On a new model, so that the check does not depend on how many steps were timed before."""
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**QWEN3_1_7B)
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        text = torch.randint(config.vocab_size, (BATCH, TOKENS))
    field = checked_trainers(stock, text, compiled)
    for trainer in field.values():
        trainer.step()
    times = median_ms({name: x.step for name, x in field.items()}, rounds=3, round_ms=600)
    fastest = min(x for name, x in times.items() if name != "add_depth")
    return {"ms": times, "over the fastest stock model": times["add_depth"] / fastest}


def run() -> dict[str, Any]:
    if not (transformers := contenders.peer("transformers")):
        return {"skipped": "it needs transformers"}
    return {"eager": measure(transformers, False), "compiled": measure(transformers, True)}

"""Holds vLLM's transformers back end to the family's own code.

It builds attention and experts from the config's usual fields, and would serve another model in
silence where a family reads them otherwise.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

ATTENTION = "moda_vllm"


class Options(NamedTuple):
    """What vLLM built a layer with, and does not keep on it."""

    scale: float
    softcap: float | None
    longest: int  # of the requests


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> Any:
    """vLLM's attention function, which ignores the options that it is given."""
    layer = module.attn
    scale, softcap, longest = layer.built
    windows = given.get("sliding_window"), layer.sliding_window
    asked_and_built = {
        "heads": (q.shape[1], layer.num_heads),
        "KV heads": (k.shape[1], layer.num_kv_heads),
        "head size": (q.shape[3], layer.head_size),
        "scale": (given.get("scaling") or q.shape[3] ** -0.5, scale),
        "softcap": (given.get("softcap") or 0, softcap or 0),
        "window": tuple(min(x or longest, longest) for x in windows),
    }
    for name, (asked, built) in asked_and_built.items():
        if not math.isclose(asked, built, rel_tol=1e-6):
            raise ValueError(
                f"{type(module).__name__} cannot be served: for its {name} it asks for {asked}, "
                f"but vLLM's transformers back end reads {built} from its config"
            )
    out, _ = ALL_ATTENTION_FUNCTIONS["vllm"](module, q, k, v, mask, **given)
    return out.view(1, q.shape[2], q.shape[1], -1), None  # Some families count on this shape.


AttentionInterface.register(ATTENTION, _attend)


def check_experts(model: nn.Module) -> None:
    """vLLM gives all experts a SwiGLU, but for gpt-oss's."""
    gate, up = torch.linspace(-20, 20, 32, dtype=torch.float32, device="cpu").view(16, 2).T
    for experts in model.modules():
        name = type(experts).__name__
        if hasattr(experts, "_apply_gate") and name != "GptOssExperts":
            own = experts._apply_gate(torch.cat([gate, up])[None])  # type: ignore[operator]
            if not torch.allclose(own[0], F.silu(gate) * up, atol=1e-4):
                raise ValueError(
                    f"{name} cannot be served: its activation is no plain SwiGLU, which vLLM's "
                    "transformers back end would give it"
                )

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


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **given: Any) -> Any:
    """vLLM's attention function, which ignores the options that it is given."""
    layer = module.attn
    scale, softcap, longest = layer.built
    windows = given.get("sliding_window"), layer.sliding_window
    asked_and_built = {
        "heads": (q.shape[1], layer.num_heads),
        "KV heads": (k.shape[1], layer.num_kv_heads),
        "head size": (max(q.shape[3], v.shape[3]), layer.head_size),  # It pads narrower values.
        "causality": (getattr(module, "is_causal", True), True),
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
    out, _ = ALL_ATTENTION_FUNCTIONS["vllm"](module, q, k, v, *mask, **given)
    return out.view(1, q.shape[2], q.shape[1], -1), None  # Some families count on this shape.


AttentionInterface.register(ATTENTION, _attend)


def _is_swiglu(experts: Any) -> bool:
    gate, up = torch.linspace(-20, 20, 32, dtype=torch.float32, device="cpu").view(16, 2).T
    own = experts._apply_gate(torch.cat([gate, up])[None])[0]
    return torch.allclose(own, F.silu(gate) * up, atol=1e-4)


def check(decoder: nn.Module) -> None:
    for module in decoder.modules():
        name = type(module).__name__
        if hasattr(module, "create_position_ids_from_input_ids"):
            raise ValueError(f"{name} cannot be served: vLLM counts positions from 0, unlike it")
        if hasattr(module, "_apply_gate") and name != "GptOssExperts" and not _is_swiglu(module):
            raise ValueError(
                f"{name} cannot be served: its activation is no plain SwiGLU, which vLLM's "
                "transformers back end gives all experts but gpt-oss's"
            )

"""The entry point of Mamba-2's scan, which is simple GLA with grouped heads."""

import math
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.core import autocast
from moda_backends.core.tensors import wide_dtype
from moda_dispatch import arguments
from moda_dispatch.compat.options import require_false
from moda_dispatch.gla import gla_attention

# transformers' mixers pass their model's keywords on to the scan. These cannot change its result.
_PASSED_ON = {"use_cache", "return_dict", "num_items_in_batch", "cache_position", "position_ids"}
_PASSED_ON |= {"output_attentions", "output_hidden_states", "output_router_logits"}
_PASSED_ON |= {"position_embeddings", "max_length_q", "max_length_k", "is_causal"}
_PASSED_ON |= {"labels", "shift_labels", "token_type_ids", "logits_to_keep"}
_PACKING = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")


def _check_tensors(x: Tensor, B: Tensor, given: dict[str, Any]) -> None:
    arguments.tensor("x", x, ("batch", "T", "H", "P"))
    arguments.floating("x", x)
    arguments.tensor("B", B, ("batch", "T", "groups", "N"))
    sizes = dict(zip(("batch", "T", "H", "P", "groups", "N"), x.shape + B.shape[2:], strict=True))
    layouts = {
        "dt": "batch T H",
        "A": "H",
        "dt_bias": "H",
        "z": "batch T H P",
        "seq_idx": "batch T",
    }
    layouts |= {"B": "batch T groups N", "C": "batch T groups N", "initial_states": "batch H P N"}
    layouts["D"] = "H P" if getattr(given["D"], "ndim", 1) == 2 else "H"
    for name, value in given.items():
        if value is not None or name in ("dt", "A", "C"):
            layout = tuple(layouts[name].split())
            arguments.tensor(name, value, layout)
            arguments.shape(name, value, layout, tuple(sizes[axis] for axis in layout))
            arguments.same_device(name, value, x.device)
            if name != "seq_idx":
                arguments.floating(name, value)
    if not sizes["groups"] or sizes["H"] % sizes["groups"]:
        raise ValueError(
            f"B's groups must divide x's heads, got {sizes['groups']} and {sizes['H']}"
        )


def _check_keywords(others: dict[str, Any], is_packed: bool) -> None:
    for name, value in others.items():
        if name not in _PASSED_ON and name not in _PACKING:
            raise TypeError(f"mamba_chunk_scan_combined() got an unexpected argument {name!r}")
        if name in _PACKING and value is not None and not is_packed:
            raise ValueError(f"{name} does not keep sequences apart: pass seq_idx too")


def _check_limits(limits: Any) -> None:
    is_pair = isinstance(limits, (tuple, list)) and len(limits) == 2
    if not (
        is_pair and all(isinstance(x, numbers.Real) for x in limits) and limits[0] <= limits[1]
    ):
        raise ValueError(f"dt_limit must be two numbers, the lower first, got {limits!r}")


def _by_tokens(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's convolution keeps each channel's tokens together, which is slow to scan."""
    if tensor.stride(-1) == 1:
        return tensor.to(dtype)
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns out, or (out, the final states). `chunk_size` does not affect the maths."""
    require_false(return_varlen_states=return_varlen_states)
    _check_keywords(others | {"cu_seqlens": cu_seqlens}, seq_idx is not None)
    optional = {"D": D, "z": z, "dt_bias": dt_bias, "initial_states": initial_states}
    _check_tensors(x, B, {"dt": dt, "A": A, "B": B, "C": C, "seq_idx": seq_idx} | optional)
    _check_limits(dt_limit)
    dt_softplus = arguments.flag("dt_softplus", dt_softplus)

    wide = wide_dtype(x.dtype)
    step = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    gates = step * A
    if seq_idx is not None:  # A gate of -inf resets the state. The initial one is sequence 0's.
        is_first = seq_idx != F.pad(seq_idx, (1, 0))[:, :-1]
        gates = gates.masked_fill(is_first[..., None], -math.inf)
    # Steps are small, and float16 lacks the range for their products with x.
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    q, k, v = (_by_tokens(each, dtype) for each in (C, B, x * step[..., None]))
    with autocast.off(x.device):
        result = gla_attention(
            q, k, v, gates, scale=1.0,
            initial_state=None if initial_states is None else initial_states.mT,
            return_state=bool(return_final_states),
        )  # fmt: skip
    out, states = result if return_final_states else (result, None)
    if D is not None:
        out = torch.addcmul(out, x, (D if D.ndim == 2 else D[:, None]).to(wide))
    if z is not None:
        out = out * F.silu(z.to(wide))
    return out.to(x.dtype) if states is None else (out.to(x.dtype), states.mT.contiguous())

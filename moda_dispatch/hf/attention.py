"""The attention and mask functions that `add_depth` gives a model, through transformers' hooks."""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moda_dispatch.hf import batching, masks
from moda_dispatch.hf.patterns import Mask, chunk_starts, describe_mask
from moda_dispatch.moda import moda_attention
from moda_dispatch.nn import DepthStream
from moda_dispatch.nn.attention import PER_HEAD, depth_options
from moda_dispatch.nn.sharding import is_distributed
from moda_dispatch.softmax_tools import merge_attention

NAME = "moda"


class Layout(NamedTuple):
    """What the model's arguments say for all its layers."""

    packing: masks.Visible
    unmasked: bool  # The user gave no mask, and we made one of all ones.
    heads: int  # of queries, on all ranks together, unless a layer has its own number
    paged: Any  # the cache of continuous batching, or None


class Turn:
    """Lives for one call of a layer. `given` never changes, so a checkpoint may attend again."""

    def __init__(
        self, given: Tensor, layout: Layout, names: Collection[str], writes: bool, heads: int
    ) -> None:
        self.given, self.layout, self.writes = given, layout, writes
        self.heads = heads  # of queries, on all ranks together
        self.names = names  # of the layer's keyword arguments
        self.result: Tensor | None = None


def _refuse_unsupported(
    module: nn.Module, mask: Any, causal: bool, turn: Turn | None, given: Any
) -> None:
    name = type(module).__name__
    if turn is None:
        raise ValueError(
            f"{name} got no depth stream. The model must come from add_depth or an Auto class, "
            "and its layers must pass their keyword arguments on to their attention. To add a "
            "layer, copy one of the model's own."
        )
    if isinstance(mask, Mask) and mask.causal and mask.first_key is None and not causal:
        raise ValueError(f"{name} is not causal, but its mask is: set the config's is_causal")
    if mask is not None and not isinstance(mask, Mask):
        raise ValueError(f"{name} got a ready-made mask: only 2D attention masks are supported")
    for option, value in given.items():  # such as a bias on the logits
        is_known = option in turn.names or option == "position_ids" or option in batching.ARGUMENTS
        if not is_known and isinstance(value, Tensor):
            raise ValueError(f"MoDA's attention takes no {option}, which {name} gives it")


def _visible(mask: Mask, layout: Layout) -> masks.Visible:
    _, _, first_key, cu_seqlens = layout.packing
    kv_start, key_mask, _, _ = masks.Visible() if layout.unmasked else mask.padding
    if not mask.causal:
        return masks.Visible(kv_start, key_mask, None, cu_seqlens)
    if mask.first_key is None:
        return masks.for_backend(masks.Visible(kv_start, key_mask, first_key, cu_seqlens))
    if first_key is None:
        first_key = mask.first_key
    elif mask.chunk is None:
        first_key = first_key.maximum(mask.first_key)
    else:  # Each packed sequence counts its own chunks.
        origin = first_key if kv_start is None else first_key.maximum(kv_start[:, None])
        token = torch.arange(first_key.shape[1], device=first_key.device)
        first_key = chunk_starts(token, origin, mask.chunk).maximum(first_key)
    return masks.Visible(kv_start, key_mask, first_key)


def _both_ways(
    stream: Tensor, q: Tensor, k: Tensor, v: Tensor, own: Tensor, ahead: Tensor, options: Any
) -> tuple[Tensor, Tensor]:
    """Where queries also see later tokens. Reversed, those are one more causal call.

    `own` has the places of the queries' own tokens among the keys.
    """
    if options["dropout_p"]:
        raise ValueError("attention dropout is not supported where some tokens attend both ways")
    logits = {"scale": options["scale"], "softcap": options["softcap"]}
    depth = {name: options.pop(name, None) for name in PER_HEAD}
    del options["cu_seqlens"]
    earlier, earlier_lse = moda_attention(q, k, v, return_lse=True, **options)
    later, real = own[1:].flip(0), options["key_mask"]
    out, lse = moda_attention(
        q.flip(1), k[:, later], v[:, later], return_lse=True, **logits,
        first_key=torch.arange(own.shape[0], device=own.device) - ahead.flip(1),
        key_mask=None if real is None else real[:, later],
    )  # fmt: skip
    partial = merge_attention(earlier, earlier_lse, out.flip(1), lse.flip(2))
    return DepthStream.attend_depth(stream, q, partial=partial, **logits, **depth)


def _mesh(module: Any, heads: int, all_heads: int) -> Any:
    """The one over which the family's `tp_plan` shares out the heads, if it does."""
    if heads == all_heads:
        return None
    meshes = (weight.device_mesh for weight in module.parameters() if is_distributed(weight))
    mesh = next((each for each in meshes if each.ndim == 1), None)
    if mesh is None or heads * mesh.size() != all_heads:
        raise ValueError(
            f"{type(module).__name__} attends with {heads} heads, but its config has {all_heads}"
        )
    return mesh


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None,
    dropout: float = 0.0, is_causal: bool | None = None, moda_turn: Any = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """A layer's slot is its new tokens' keys and values, as they come here: [B, H, T, D]."""
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    moda_turn = moda_turn or getattr(attention_mask, "turn", None)
    _refuse_unsupported(module, attention_mask, causal, moda_turn, kwargs)
    is_unsaid = attention_mask is None or attention_mask.causal is None
    mask = Mask(causal, None) if is_unsaid else attention_mask
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, tokens, heads, _ = q.shape
    kv_start, key_mask, first_key, cu_seqlens = _visible(mask, moda_turn.layout)
    options: dict[str, Any] = {
        "kv_start": kv_start, "key_mask": key_mask, "first_key": first_key, "kv_end": mask.end,
        "cu_seqlens": cu_seqlens, "causal": mask.causal, "window": mask.window,
        "scale": scaling, "softcap": softcap or None, "sinks": s_aux, "dropout_p": dropout or 0.0,
        **depth_options(module, _mesh(module, heads, moda_turn.heads)),
    }  # fmt: skip
    writes, slot = moda_turn.writes, None  # None if the call's own tokens are the last of k and v
    if (paged := moda_turn.layout.paged) is not None:
        q, slot = q[0], batching.newest(k[0], v[0], tokens, kwargs) if writes else None
        k, v, bounds = batching.keys(k[0], v[0], kwargs)
        options |= bounds | {"window": batching.window(paged, module.layer_idx)}
    elif cu_seqlens is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    elif mask.ahead is not None or (mask.end is not None and writes):
        end = k.shape[1] if mask.end is None else mask.end[0]
        own = torch.arange(-tokens, 0, device=k.device) + end
        slot = (k.index_select(1, own), v.index_select(1, own)) if writes else None
    if mask.ahead is None:
        options["append"] = writes and slot is None
        out, stream = DepthStream.attend(moda_turn.given, q, k, v, **options)
    else:
        out, stream = _both_ways(moda_turn.given, q, k, v, own, mask.ahead, options)
    moda_turn.result = stream if slot is None else DepthStream.append(stream, *slot)
    return (out.view(batch, tokens, heads, out.shape[2]) if q.ndim == 3 else out), None


def _stock_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, seen: Any, **given: Any) -> Any:
    if given.get("s_aux") is None and not given.get("softcap"):  # which SDPA would leave out
        return sdpa_attention_forward(module, q, k, v, seen, **given)
    if seen is None:  # SDPA's mask is None where its causal flag is enough.
        seen = q.new_ones((1, 1, q.shape[2], k.shape[2]), dtype=torch.bool)
        seen = seen.tril() if q.shape[2] > 1 and module.is_causal else seen
    mask = q.new_zeros(seen.shape).masked_fill(~seen, torch.finfo(q.dtype).min)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, q, k, v, mask, **given)


def _mask_function(config: Any = None, **kwargs: Any) -> Any:
    function = describe_mask if getattr(config, "has_depth", False) else masking_utils.sdpa_mask
    return function(config=config, **kwargs)


def _attention_function(module: Any, *args: Any, **kwargs: Any) -> Any:
    """TRL loads a reference model from the original's folder, and gives it our attention's name."""
    if "moda_turn" not in kwargs:
        config = getattr(module, "config", None)
        if config is not None and not getattr(config, "has_depth", False):
            return _stock_attention(module, *args, **kwargs)
    return attend(module, *args, **kwargs)


AttentionInterface.register(NAME, _attention_function)
AttentionMaskInterface.register(NAME, _mask_function)

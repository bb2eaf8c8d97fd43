"""The attention and mask functions that `add_depth` gives a model, through transformers' hooks."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moda_dispatch.hf import batching, masks
from moda_dispatch.nn import DepthStream
from moda_dispatch.nn.attention import depth_options
from moda_dispatch.nn.sharding import is_distributed

NAME = "moda"
_PLAIN = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)
_OVERLAY = "this model's mask has a pattern besides causality, a window, padding and packing"


class Mask(NamedTuple):
    """What the model's mask says for one kind of layer."""

    causal: bool
    window: int | None
    padding: masks.Visible = masks.Visible()
    end: Tensor | None = None  # of the keys, if a static cache has room after them


class Layout(NamedTuple):
    """What the model's arguments say for all its layers."""

    packing: masks.Visible
    unmasked: bool  # The user gave no mask, and we made one of all ones.
    heads: int  # of queries, on all ranks together
    paged: Any  # the cache of continuous batching, or None


class Turn:
    """Lives for one call of a layer. `given` never changes, so a checkpoint may attend again."""

    def __init__(self, given: Tensor, layout: Layout, names: Collection[str], writes: bool) -> None:
        self.given, self.layout, self.writes = given, layout, writes
        self.names = names  # of the layer's keyword arguments
        self.result: Tensor | None = None


def _check_pattern(
    visible: Callable[..., Tensor], causal: bool, batch: int, tokens: int, first: Any, device: Any
) -> None:
    """Blocks that attend both ways, and packing that is not causal, both show at their edges."""
    if masks.can_read(torch.empty(0, device=device)):
        # On the host a window costs no wait. Only a pattern made of the GPU's tensors does.
        device, first = "cpu", int(first)
    sample = torch.arange(batch, device=device)[:, None]
    queries = torch.arange(tokens, device=device) + first
    sees_next = visible(sample, sample.new_zeros(()), queries[None, :-1], queries[None, 1:])
    masks.require((sees_next != causal).all(), _OVERLAY)


def describe_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0,
    mask_function: Any = _PLAIN[0], attention_mask: Tensor | None = None,
    local_size: int | None = None, use_vmap: bool = False, device: Any = None, config: Any = None,
    **kwargs: Any,
) -> Mask:  # fmt: skip
    causal = "allow_is_bidirectional_skip" not in kwargs
    if use_vmap:  # which transformers needs only for a model's own overlays
        raise ValueError(_OVERLAY)
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise ValueError("attention in chunks is not supported")
    if q_length > 1 and mask_function is not _PLAIN[0] and mask_function is not _PLAIN[1]:
        _check_pattern(mask_function, causal, batch_size, q_length, q_offset, device)
    # A window that looks both ways includes its ends.
    mask = Mask(causal, None if local_size is None else local_size + (not causal))
    end = q_offset + q_length - kv_offset
    if isinstance(end, Tensor) or end != kv_length:
        mask = mask._replace(end=torch.zeros(batch_size, dtype=torch.long, device=device) + end)
    if attention_mask is None:
        return mask
    # Negative padding cuts off the tokens that a sliding cache has dropped.
    spare = kv_offset + kv_length - attention_mask.shape[1]
    real = F.pad(masks.real_tokens(attention_mask), (-kv_offset, spare))
    return mask._replace(padding=masks.padded(real))


def _refuse_unsupported(
    module: nn.Module, mask: Any, causal: bool, turn: Turn | None, given: Any
) -> None:
    name = type(module).__name__
    if turn is None:
        raise ValueError(
            f"{name} got no depth stream. The model must come from add_depth or an Auto class, "
            "and its layers must pass their keyword arguments on to their attention."
        )
    if isinstance(mask, Mask) and mask.causal and not causal:
        raise ValueError(f"{name} is not causal, but its mask is: set the config's is_causal")
    if mask is not None and not isinstance(mask, Mask):
        raise ValueError(f"{name} got a ready-made mask: only 2D attention masks are supported")
    if given.get("dropout"):
        raise ValueError(
            f"MoDA has no attention dropout, but {name} asks for {given['dropout']}: "
            "load the model with that option of its config set to 0"
        )
    for option, value in given.items():  # such as a bias on the logits
        is_known = option in turn.names or option == "position_ids" or option in batching.ARGUMENTS
        if not is_known and isinstance(value, Tensor):
            raise ValueError(f"MoDA's attention takes no {option}, which {name} gives it")


def _visible(mask: Mask, layout: Layout) -> masks.Visible:
    _, _, first_key, cu_seqlens = layout.packing
    padding = masks.Visible() if layout.unmasked else mask.padding
    first_key = first_key if mask.causal else None
    visible = masks.Visible(padding.kv_start, padding.key_mask, first_key, cu_seqlens)
    return masks.for_backend(visible) if mask.causal else visible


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
    is_causal: bool | None = None, moda_turn: Any = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """A layer's slot is its new tokens' keys and values, as they come here: [B, H, T, D]."""
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    _refuse_unsupported(module, attention_mask, causal, moda_turn, kwargs)
    mask = Mask(causal, None) if attention_mask is None else attention_mask
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, tokens, heads, _ = q.shape
    kv_start, key_mask, first_key, cu_seqlens = _visible(mask, moda_turn.layout)
    options: dict[str, Any] = {
        "kv_start": kv_start, "key_mask": key_mask, "first_key": first_key, "kv_end": mask.end,
        "cu_seqlens": cu_seqlens, "causal": mask.causal, "window": mask.window,
        "scale": scaling, "softcap": softcap or None, "sinks": s_aux,
        **depth_options(module, _mesh(module, heads, moda_turn.layout.heads)),
    }  # fmt: skip
    writes, slot = moda_turn.writes, None  # None if the call's own tokens are the last of k and v
    if (paged := moda_turn.layout.paged) is not None:
        q, slot = q[0], batching.newest(k[0], v[0], tokens, kwargs) if writes else None
        k, v, bounds = batching.keys(k[0], v[0], kwargs)
        options |= bounds | {"window": batching.window(paged, module.layer_idx)}
    elif cu_seqlens is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    elif mask.end is not None and writes:
        places = torch.arange(-tokens, 0, device=k.device) + mask.end[0]
        slot = k.index_select(1, places), v.index_select(1, places)
    options["append"] = writes and slot is None
    out, stream = DepthStream.attend(moda_turn.given, q, k, v, **options)
    moda_turn.result = stream if slot is None else DepthStream.append(stream, *slot)
    return out.view(batch, tokens, heads, out.shape[-1]), None


def _mask_function(config: Any = None, **kwargs: Any) -> Any:
    function = describe_mask if getattr(config, "has_depth", False) else masking_utils.sdpa_mask
    return function(config=config, **kwargs)


def _attention_function(module: Any, *args: Any, **kwargs: Any) -> Any:
    """TRL loads a reference model from the original's folder, and gives it our attention's name."""
    if "moda_turn" not in kwargs and kwargs.get("s_aux") is None:
        config = getattr(module, "config", None)
        if config is not None and not getattr(config, "has_depth", False):
            return sdpa_attention_forward(module, *args, **kwargs)
    return attend(module, *args, **kwargs)


AttentionInterface.register(NAME, _attention_function)
AttentionMaskInterface.register(NAME, _mask_function)

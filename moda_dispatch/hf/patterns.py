"""The mask function that `add_depth` gives a model. It describes a mask, and does not make one."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from moda_dispatch.hf import masks

_PLAIN = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)
_UNKNOWN = "this model's mask has a pattern besides one run of keys for each query, and padding"


class Mask(NamedTuple):
    """What the model's mask says for one kind of layer."""

    causal: bool | None  # None leaves it to the attention
    window: int | None
    padding: masks.Visible = masks.Visible()
    end: Tensor | None = None  # of the keys, if a static cache has room after them
    real: Tensor | None = None  # the 2D mask that it was made from
    chunk: int | None = None  # A query sees only its own run of this many tokens.
    first_key: Tensor | None = None  # [B, T]
    ahead: Tensor | None = None  # [B, T]: the later tokens that each sees, as in an image
    turn: Any = None  # its layer's


def chunk_starts(position: Tensor, origin: Any, chunk: int) -> Tensor:
    starts: Tensor = position - (position - origin) % chunk
    return starts


def _sees_next(visible: Any, batch: int, tokens: int, first: Any, device: Any) -> Tensor:
    """Blocks that attend both ways, and packing that is not causal, both show at their edges."""
    sample = torch.arange(batch, device=device)[:, None]
    queries = torch.arange(tokens, device=device) + first
    seen: Tensor = visible(sample, sample.new_zeros(()), queries[None, :-1], queries[None, 1:])
    return seen


def _spelt_out(mask: Mask, position: Tensor, **sizes: Any) -> Mask:
    """For a family's own pattern, which only transformers' dense mask can show."""
    seen = masking_utils.sdpa_mask(**sizes, allow_is_causal_skip=False)[:, 0]
    first, count = seen.to(torch.int8).argmax(-1), seen.sum(-1)
    last = seen.shape[-1] - 1 - seen.flip(-1).to(torch.int8).argmax(-1)
    is_run = (last - first + 1 == count) & (first <= position) & (position <= last)
    masks.require(is_run.all(), _UNKNOWN)
    ahead = last.clamp(max=position[-1]) - position
    is_causal = len(position) == 1 or (masks.can_read(ahead) and not ahead.any())
    return mask._replace(window=None, first_key=first, ahead=None if is_causal else ahead)


def describe_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0,
    mask_function: Any = _PLAIN[0], attention_mask: Tensor | None = None,
    local_size: int | None = None, use_vmap: bool = False, device: Any = None, config: Any = None,
    **kwargs: Any,
) -> Mask:  # fmt: skip
    causal = "allow_is_bidirectional_skip" not in kwargs
    # A window that looks both ways includes its ends.
    mask = Mask(causal, None if local_size is None else local_size + (not causal))
    end = q_offset + q_length - kv_offset
    if isinstance(end, Tensor) or end != kv_length:
        mask = mask._replace(end=torch.zeros(batch_size, dtype=torch.long, device=device) + end)
    if attention_mask is not None:
        # Negative padding cuts off the tokens that a sliding cache has dropped.
        real = masks.real_tokens(attention_mask)
        shown = F.pad(real, (-kv_offset, kv_offset + kv_length - real.shape[1]))
        mask = mask._replace(real=real, padding=masks.padded(shown))

    # transformers needs vmap only for a family's own overlays, and an "or" only for blocks.
    is_own = use_vmap or mask_function.__name__ == "or_mask"
    is_plain = mask_function is _PLAIN[0] or mask_function is _PLAIN[1]
    is_chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    if not is_own and not is_plain and q_length > 1:
        # On the host a window costs no wait. Chunks are made of the device's tensors.
        on_host = not is_chunked and masks.can_read(torch.empty(0, device=device))
        place = (int(q_offset), "cpu") if on_host else (q_offset, device)
        as_said = (_sees_next(mask_function, batch_size, q_length, *place) != causal).all()
        if not (is_own := masks.can_read(as_said) and not as_said):
            masks.require(as_said, _UNKNOWN)
    if not is_own and not is_chunked:
        return mask
    position = torch.arange(-q_length, 0, device=device) + end  # among the keys
    if is_own:
        return _spelt_out(
            mask._replace(causal=True), position, batch_size=batch_size, q_length=q_length,
            kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, use_vmap=use_vmap, device=device,
        )  # fmt: skip
    assert local_size is not None
    left = 0 if mask.real is None else masks.first_real(mask.real)[:, None]
    first_key = chunk_starts(position, left - kv_offset, local_size).expand(batch_size, -1)
    return mask._replace(window=None, chunk=local_size, first_key=first_key)

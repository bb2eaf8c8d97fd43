"""Translates transformers' masks, positions and caches into what our blocks take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_dispatch.nn import KVCache

# Options that our blocks or other models take, and that this model would let pass unnoticed.
_NOT_TAKEN = {
    "backend": "set MODA_BACKEND",
    "causal": "it is always causal",
    "context_parallel": "use moda_dispatch.nn's blocks",
    "cu_seqlens": "pack with position_ids",
    "kv_end": "pass an attention_mask",
    "kv_start": "pass an attention_mask",
    "rotation": "pass position_ids",
    "sliding_window": "set it to None, since Llama's mask has no window",
    "window": "use moda_dispatch.nn's blocks",
}


class LayerCache(KVCache):
    """One layer of a transformers cache, which stores heads first."""

    def __init__(self, cache: Any, layer: int, length: int) -> None:
        super().__init__()
        self._cache, self._layer, self.length = cache, layer, length

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.length += k.shape[1]
        k, v = self._cache.update(k.transpose(1, 2), v.transpose(1, 2), self._layer)
        if k.shape[2] < self.length:
            raise ValueError(
                f"the cache must keep every token, but it returned {k.shape[2]} of {self.length}"
            )
        return k.transpose(1, 2)[:, : self.length], v.transpose(1, 2)[:, : self.length]


def left_padding(mask: Any, batch: int, keys: int) -> Tensor | None:
    """Each sample's first real token, or None if none is padded on the left.

    Padding on the right needs nothing, since the causal mask hides it.
    """
    if not isinstance(mask, Tensor) or mask.shape != (batch, keys):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be [batch, cached + new tokens] = {[batch, keys]}, got {got}. "
            "4D masks, which generate() makes for a static cache, are not supported."
        )
    real = mask != 0
    starts = real & ~F.pad(real, (1, 0))[:, :-1]
    first = starts.int().argmax(1)
    facts = [(mask != real).any(), (starts.sum(1) > 1).any(), first.any()]
    has_other_values, has_gap, is_padded = torch.stack(facts).tolist()
    if has_other_values:
        raise ValueError("attention_mask must hold only 0 and 1; position_ids can pack sequences")
    if has_gap:
        raise ValueError(
            "attention_mask has a gap between real tokens. To generate from a batch, pad it on "
            "the left: tokenizer.padding_side = 'left'. If a prompt holds the pad token, pass a "
            "mask of ones."
        )
    return first if is_padded else None


def packed_offsets(position_ids: Tensor, mask: Tensor | None, batch: int) -> Tensor | None:
    """A real token whose position does not rise starts a new sequence. None if there is none."""
    tokens = position_ids.shape[-1]
    if tokens == 1:
        return None
    restarts = (position_ids.diff(dim=-1) <= 0).expand(batch, -1)
    real = torch.ones_like(position_ids) != 0 if mask is None else mask[:, -tokens:] != 0
    if not (restarts & real[..., 1:] & real[..., :-1]).any():
        return None
    starts = F.pad(restarts | real.diff(dim=-1), (1, 0), value=True).flatten()
    return F.pad(starts.nonzero().flatten(), (0, 1), value=len(starts))


def refuse_unsupported(options: dict[str, Any], position_ids: Tensor | None) -> None:
    """`options` are a call's keywords and its configuration, both of which accept any name."""
    for name, advice in _NOT_TAKEN.items():
        if options.get(name) is not None:
            raise ValueError(f"a MoDA transformers model takes no {name}: {advice}")
    if options.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported")
    if options.get("cu_seq_lens_q") is not None and position_ids is None:
        raise ValueError("packed sequences need position_ids, and not only cu_seq_lens_q")

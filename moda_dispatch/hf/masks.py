"""Turns transformers' masks and positions into our attention's options, for every kind of model.

The work is done on the device, in shapes that are known beforehand, so it breaks no compiled graph
and does not wait for the GPU.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import is_capturing
from moda_dispatch import arguments, dispatch, moda

CACHE_CANNOT_PACK = "position_ids pack several sequences, which a cache cannot hold"


class Visible(NamedTuple):
    """Options of `DepthStream.attend`."""

    kv_start: Tensor | None = None
    key_mask: Tensor | None = None
    first_key: Tensor | None = None
    cu_seqlens: Tensor | None = None


def can_read(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or x.is_meta or is_capturing(x))


def require(holds: Tensor, message: str) -> None:
    """Raises, after waiting for the GPU. A graph cannot wait, so in one the device asserts it."""
    if not can_read(holds):
        private.assert_on_device(holds, message)
    elif not holds:
        raise ValueError(message)


def real_tokens(mask: Any) -> Tensor:
    """Whatever is not 0, as in transformers, which takes 1, 1, 2, 2 for one sequence too."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        got = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be [batch, cached + new tokens], got {got}. "
            "4D masks are not supported."
        )
    return mask.bool()


def first_real(real: Tensor) -> Tensor:
    return real.to(torch.int8).argmax(1)


def padded(real: Tensor) -> Visible:
    """`kv_start` adds nothing to the mask, but lets the kernels skip the padding on the left."""
    return Visible(first_real(real), real.contiguous())


def _restarts(position_ids: Tensor, real: Tensor | None) -> Tensor:
    """For each token but the first: whether it is real and starts a later sequence."""
    falls = position_ids.diff() <= 0
    if real is None:
        return falls
    # The positions of padding mean nothing, so after some, only 0 is a fresh start.
    follows_gap = (position_ids[:, 1:] == 0) & (real[:, :-1].cumsum(1) > 0)
    return real[:, 1:] & torch.where(real[:, :-1], falls, follows_gap)


def packed(
    position_ids: Tensor | None, real: Tensor | None, offsets: Any, batch: int, refusal: str | None
) -> Visible:
    """Keeps apart the sequences in a row, or given a `refusal`, makes sure that there is one.

    `offsets` are transformers' `cu_seq_lens_q`, with which flash-attn can take the call.
    """
    if position_ids is None:
        if offsets is not None:
            raise ValueError("packed sequences need position_ids, and not only cu_seq_lens_q")
        return Visible()
    if position_ids.ndim not in (1, 2):
        raise ValueError(f"position_ids must be [B, T], got shape {list(position_ids.shape)}")
    if (tokens := position_ids.shape[-1]) <= 1:
        return Visible()
    offsets = torch.as_tensor(offsets) if offsets is not None and batch == 1 else None
    if offsets is not None and real is None and refusal is None:
        return Visible(cu_seqlens=offsets)
    if real is not None:
        real = real[:, -tokens:].to(position_ids.device)
    restarts = _restarts(position_ids.reshape(-1, tokens), real)
    token = torch.arange(tokens, dtype=torch.int32, device=restarts.device)
    if offsets is not None:
        restarts |= (token[1:, None] == arguments.sent(offsets[:-1], token.device)).any(1)
    if refusal is not None:
        require(~restarts.any(), refusal)
        return Visible()
    first_key = (F.pad(restarts, (1, 0)) * token).cummax(1).values
    return Visible(first_key=first_key.expand(batch, -1).contiguous())


def note_packing(cache: Any, visible: Visible) -> None:
    """For a cache that nobody asked for. Only going on from it would be wrong."""
    if visible.first_key is not None:
        cache.moda_is_packed = visible.first_key.any()
    elif visible.cu_seqlens is not None:
        cache.moda_is_packed = torch.tensor(len(visible.cu_seqlens) > 2)


def refuse_packed(cache: Any) -> None:
    if (is_packed := getattr(cache, "moda_is_packed", None)) is not None:
        require(~is_packed, CACHE_CANNOT_PACK)
        cache.moda_is_packed = None


def for_backend(visible: Visible, request: str = dispatch.AUTO) -> Visible:
    """For a causal call that only backends with no `key_mask` or `first_key` may run.

    It reads the tensors, to restate them as key ranges or offsets. Results differ only on padding.
    """
    _, real, first_key, _ = visible
    if real is None and first_key is None:
        return visible
    backends = moda.REGISTRY.backends
    for name in moda.REGISTRY.requested(request):
        if name == dispatch.AUTO or {"key_mask", "first_key"} <= set(backends[name].supports):
            return visible
    if real is not None and ((real & ~F.pad(real, (1, 0))[:, :-1]).sum(1) > 1).any():
        return visible  # Only `key_mask` can describe a gap, so the backends will object.
    return as_offsets(visible)


def as_offsets(visible: Visible) -> Visible:
    """Reads a mask that has no gaps, and `first_key`."""
    kv_start, real, first_key, _ = visible
    if real is None and first_key is None:
        return visible
    if first_key is None or not first_key.any():
        return Visible(kv_start if kv_start is not None and kv_start.any() else None)
    starts = first_key == torch.arange(first_key.shape[1], device=first_key.device)
    if real is not None:
        starts[:, 1:] |= real.diff()
    offsets = F.pad(starts.flatten().nonzero().flatten(), (0, 1), value=starts.numel())
    return Visible(cu_seqlens=offsets)

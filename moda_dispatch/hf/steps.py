"""Notices that a forward was interrupted after it had extended only part of a cache.

A static cache counts its tokens on the GPU, so reading the counts in every step would wait for it.
Instead a step marks the cache while it runs, and only a step that finds a mark reads them.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from moda_dispatch.hf import masks

_INTERRUPTED = (
    "the caches' lengths differ, from layer to layer or from before a step that was interrupted: "
    "start again with an empty cache"
)


def _has_layers(cache: Any) -> bool:
    return hasattr(cache, "get_seq_length") and hasattr(cache, "layers")


def _refuse_interrupted(cache: Any, layers: int | None, before: Any) -> None:
    attending = (x for x in cache.layers[:layers] if isinstance(x, CacheLayerMixin))
    lengths = [layer.get_seq_length() for layer in attending]
    checks = [length == lengths[0] for length in lengths[1:]]
    if before is not None:  # They may all have grown, or the first may be a convolution's.
        checks.append(cache.get_seq_length() <= before)
    on_device = None
    for holds in checks:
        if isinstance(holds, Tensor):
            on_device = holds if on_device is None else on_device & holds
        elif not holds:
            raise ValueError(_INTERRUPTED)
    if on_device is not None:
        masks.require(on_device, _INTERRUPTED)


def begin(cache: Any, layers: int | None) -> None:
    """`layers` is how many of them run, which for an early exit is fewer than the cache has."""
    if not _has_layers(cache):
        return
    before = getattr(cache, "moda_step_began_at", None)
    # A graph writes to a static cache as it runs, but sets no mark until it has ended.
    if before is not None or (torch.compiler.is_compiling() and cache.is_compileable):
        _refuse_interrupted(cache, layers, before)
    length = cache.get_seq_length()
    cache.moda_step_began_at = length.clone() if isinstance(length, Tensor) else length


def end(cache: Any) -> None:
    if _has_layers(cache):
        cache.moda_step_began_at = None

"""Continuous batching: transformers' paged cache, as options of our attention."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import continuous_batching

# What the manager adds to a forward's keyword arguments, besides `cu_seq_lens_q`.
ARGUMENTS = ("cu_seq_lens_k", "block_table", "k_cache", "v_cache")
AS_FLASH = "moda_flash"
_PAGED = continuous_batching.PagedAttentionCache


def is_paged(cache: Any) -> bool:
    return isinstance(cache, _PAGED)


def window(cache: Any, layer: int) -> int | None:
    return getattr(cache.layer_to_allocator[layer], "sliding_window", None)


def _write(pages: Tensor, new: Tensor, page: Tensor, place: Tensor, source: Tensor) -> Tensor:
    pages[page, place] = new[source]
    return pages


def _on_pages(k: Tensor, v: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
    """Every request has one new token, which the cache leaves to the kernel to store."""
    table, lengths = given["block_table"], given["cu_seq_lens_k"].diff()
    size = given["k_cache"].shape[1]
    # Rows that only pad the batch have no page. They repeat the first row's write.
    row = torch.arange(len(lengths), device=k.device) * (lengths > 0)
    last = lengths[row].long() - 1
    where = table[row, last // size].long(), last % size, row
    k, v = _write(given["k_cache"], k, *where), _write(given["v_cache"], v, *where)
    return k, v, {"block_table": table, "kv_end": lengths}


def keys(k: Tensor, v: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """From what the cache returned, as [total, Hkv, D], and the arguments that it changed."""
    options = {"cu_seqlens": given["cu_seq_lens_q"]}
    if given.get("block_table") is None:
        return k, v, options | {"cu_seqlens_k": given["cu_seq_lens_k"]}
    k, v, paging = _on_pages(k, v, given)
    return k, v, options | paging


def newest(k: Tensor, v: Tensor, tokens: int, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The step's own tokens, which end each request's keys."""
    if given.get("block_table") is not None:
        return k, v
    q_ends, k_ends = given["cu_seq_lens_q"][1:], given["cu_seq_lens_k"][1:]
    token = torch.arange(tokens, dtype=q_ends.dtype, device=k.device)
    request = torch.searchsorted(q_ends, token, right=True).clamp_(max=len(q_ends) - 1)
    place = (token + (k_ends - q_ends)[request]).clamp_(0, len(k) - 1)
    return k.index_select(0, place), v.index_select(0, place)


@contextlib.contextmanager
def _passing_for_flash(config: Any) -> Iterator[None]:
    """The manager knows attention that needs no mask, and can be in a graph, only by this word."""
    config._attn_implementation_internal = AS_FLASH
    try:
        yield
    finally:
        config._attn_implementation_internal = "moda"


def manager(model: Any, make: Callable[..., Any], generation_config: Any, config: Any) -> Any:
    if "kwargs" not in inspect.signature(_PAGED.update).parameters:
        raise NotImplementedError(
            "continuous batching of a MoDA model needs transformers 5.25 or later, "
            f"got {transformers.__version__}"
        )
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        raise NotImplementedError("continuous batching makes no mask for attention in chunks")
    # The manager allows a block table only to flash-attn itself, and warns if it is asked for one.
    pages = None if config is None else config.max_blocks_per_request
    if pages is not None:
        config = copy.copy(config)
        config.max_blocks_per_request = None
    with _passing_for_flash(model.config):
        made = make(generation_config, config)
    # A cache of latents holds no keys to page. The manager itself rules out sliding windows.
    if made.batch_processor is None and not hasattr(model.config, "kv_lora_rank"):
        settled = made.continuous_batching_config
        room = -(-model.config.max_position_embeddings // settled.page_size)
        settled.max_blocks_per_request = room if pages is None else pages
    return made

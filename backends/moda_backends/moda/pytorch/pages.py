"""Reads a cache of keys, paged or not, with PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.core.tensors import GPU_LOGITS, ceil_div, is_capturing
from moda_backends.moda.call import MoDACall


def without_spare_room(call: MoDACall) -> MoDACall:
    """The same call, less the keys or pages past the longest row, which would all be copied."""
    if (ends := call.kv_end) is None or not ends.numel() or ends.is_meta:
        return call
    # On a GPU, only a large copy is worth the wait.
    is_large = len(ends) * call.k_total * call.k.shape[2] * call.k.shape[3] > GPU_LOGITS
    if not ends.is_cpu and (not is_large or is_capturing(ends)):
        return call
    keys = max(int(ends.max()), 1)
    if call.block_table is None:
        call = call._replace(k=call.k[:, :keys], v=call.v[:, :keys])
    else:
        call = call._replace(block_table=call.block_table[:, : ceil_div(keys, call.k.shape[1])])
    mask = call.key_mask
    return call if mask is None else call._replace(key_mask=mask[:, : call.k_total])


def key_ranges(call: MoDACall) -> tuple[Tensor, Tensor]:
    """For each row of the table, the first key that any query sees, and the end of its keys."""
    assert call.kv_end is not None
    end = call.kv_end.long().clamp(0, call.k_total)
    queries = torch.full_like(end, call.q.shape[1])
    if call.cu_seqlens_q is not None:
        queries = call.cu_seqlens_q.diff().long()
    first = (end - queries - call.reach[0]).clamp(min=0)
    if call.kv_start is not None:
        first = first.maximum(call.kv_start)
    return torch.where(queries > 0, first, end), end


def _gathered(call: MoDACall, row: Tensor, key: Tensor) -> MoDACall:
    """Keys that no query sees are zeros, and those on a page that does not exist are NaN."""
    assert call.block_table is not None
    (first, end), (all_pages, size, _, _) = key_ranges(call), call.k.shape
    page = call.block_table[row, key // size].long()
    seen, exists = (key >= first[row]) & (key < end[row]), (page >= 0) & (page < all_pages)
    page, unread = page.masked_fill(~exists, 0), ~(seen & exists)[..., None, None]
    pools = (x if all_pages else x.new_zeros(1, *x.shape[1:]) for x in (call.k, call.v))
    k, v = (pool[page, key % size].masked_fill_(unread, 0) for pool in pools)
    k.masked_fill_((seen & ~exists)[..., None, None], math.nan)
    return call._replace(k=k, v=v, block_table=None)


def unpaged(call: MoDACall) -> MoDACall:
    """The same call, on a copy of its keys and values."""
    assert call.block_table is not None
    _, end = key_ranges(call)
    rows, room, device = len(end), call.k_total, end.device
    if call.cu_seqlens_q is None:
        row, key = torch.arange(rows, device=device), torch.arange(room, device=device)
        return _gathered(call, row[:, None], key[None])
    offsets = F.pad(end.cumsum(0), (1, 0))
    # Lengths on a GPU cannot be read without waiting for it.
    place = torch.arange(int(offsets[-1]) if end.is_cpu else rows * room, device=device)[None]
    row = (torch.searchsorted(offsets, place, right=True) - 1).clamp(max=rows - 1)
    call = _gathered(call, row, (place - offsets[row]).clamp(max=room - 1))
    return call._replace(cu_seqlens_k=offsets, kv_end=None)

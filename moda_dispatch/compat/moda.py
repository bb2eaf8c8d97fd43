"""The entry points of the original MoDA kernels, with their signatures and folded layouts.

With G = `moda_group_num`, q and out are [B, T * G, H, D], `cached_k` and `cached_v` are
[B, T * L, H, D], and lse is [B, T * G, H] in base 2. Tile arguments are accepted and ignored.
"""

import functools
import math
import warnings
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from moda_dispatch import arguments
from moda_dispatch.compat.options import also_named, require_none
from moda_dispatch.moda import depth_attention, moda_attention

# The original's depth chunk is however many tokens fit in its query tile.
_CHUNK_VISIBLE_ROWS = 64


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():  # A warning would break the graph.
        warnings.warn(message, stacklevel=4)


def _time_first(name: str, tensor: Tensor, head_first: bool) -> Tensor:
    arguments.tensor(name, tensor, ("B", "H", "T", "D") if head_first else ("B", "T", "H", "D"))
    return tensor.transpose(1, 2) if head_first else tensor


def _unfold_queries(q: Tensor, group: int, head_first: bool, warn_shape: bool) -> Tensor:
    q = _time_first("q", q, head_first)
    rows, heads = q.shape[1:3]
    if rows % arguments.integer("moda_group_num", group, 1):
        raise ValueError(f"q must have T * moda_group_num rows, got {rows} for a group of {group}")
    if head_first:
        _warn("head_first=True returns head-first results; the original returned them time-first")
    elif warn_shape and rows < heads:
        _warn(f"q has {rows} rows but {heads} heads: is it head-first? warn_shape=False if not")
    return rearrange(q, "b (t g) h d -> b t (h g) d", g=group)


def _unfold_depth(name: str, cached: Any, tokens: int, head_first: bool) -> Tensor:
    cached = _time_first(name, cached, head_first)
    slots = cached.shape[1] // max(tokens, 1)
    if slots * tokens != cached.shape[1]:
        raise ValueError(f"{name} must have T * L rows with T = {tokens}, got {cached.shape[1]}")
    return torch.unflatten(cached, 1, (tokens, slots))


def _attend(
    q: Tensor,
    sequence: tuple[Tensor, Tensor] | None,
    cached_k: Tensor | None,
    cached_v: Tensor | None,
    group: int,
    head_first: bool,
    need_lse: bool,
    warn_shape: bool,
    **options: Any,
) -> Any:
    q = _unfold_queries(q, group, head_first, warn_shape)
    tensors = []
    if sequence is not None:
        tensors.append(_time_first("k", sequence[0], head_first))
        tensors.append(_time_first("v", sequence[1], head_first))
        if q.shape[1] > tensors[0].shape[1]:
            raise ValueError(
                f"q must have at most T * moda_group_num rows, got {q.shape[1] * group} "
                f"for T = {tensors[0].shape[1]} keys and moda_group_num={group}"
            )
    if sequence is None or cached_k is not None or cached_v is not None:
        tensors.append(_unfold_depth("cached_k", cached_k, q.shape[1], head_first))
        tensors.append(_unfold_depth("cached_v", cached_v, q.shape[1], head_first))
    elif options.pop("current_depth", None) is not None:
        _warn("current_depth has no effect without cached_k and cached_v")
    operator: Any = depth_attention if sequence is None else moda_attention
    result = operator(q, *tensors, return_lse=bool(need_lse), **options)

    folded = "b h (t g)" if head_first else "b (t g) h"
    out = rearrange(result[0] if need_lse else result, f"b t (h g) d -> {folded} d", g=group)
    if not need_lse:
        return out.contiguous()
    lse = rearrange(result[1], f"b (h g) t -> {folded}", g=group)
    return out.contiguous(), lse.contiguous() / math.log(2)


def parallel_moda_v17(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    cached_k: Tensor | None = None,
    cached_v: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    moda_group_num: int = 1,
    is_causal: bool = True,
    head_first: bool = False,
    need_lse: bool = False,
    return_depth_grads: bool = True,
    warn_shape: bool = True,
    current_depth: int | None = None,
    customized_BT: int | None = None,
    customized_BS: int | None = None,
    customized_BT_backward: int | None = None,
    customized_BS_backward: int | None = None,
    group_bs: int | None = None,
    group_warps: int | None = None,
    depth_bs: int | None = None,
    depth_warps: int | None = None,
) -> Any:
    """`moda_attention`. Returns out, or (out, lse) if `need_lse`."""
    require_none(g=g, cu_seqlens=cu_seqlens)
    layout = (moda_group_num, head_first, need_lse, warn_shape)
    options: dict[str, Any] = {"causal": bool(is_causal), "current_depth": current_depth}
    return _attend(q, (k, v), cached_k, cached_v, *layout, scale=scale, **options)


@functools.wraps(parallel_moda_v17, assigned=())  # for its signature
def parallel_moda(*args: Any, **kwargs: Any) -> Any:
    """`parallel_moda_v17`, whose 15th argument is a tile size in the original of this name."""
    if len(args) > 14:
        raise TypeError("pass current_depth and the tile arguments of parallel_moda by keyword")
    return parallel_moda_v17(*args, **kwargs)


def parallel_moda_chunk_visible(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    cached_k: Tensor | None = None,
    cached_v: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    moda_group_num: int = 1,
    head_first: bool = False,
    need_lse: bool = False,
    return_depth_grads: bool = True,
    warn_shape: bool = True,
    customized_BT: int | None = None,
    customized_BS: int | None = None,
    customized_BT_backward: int | None = None,
    customized_BS_backward: int | None = None,
) -> Any:
    """`moda_attention` with `depth_chunk = 64 // moda_group_num`."""
    require_none(g=g, cu_seqlens=cu_seqlens)
    layout = (moda_group_num, head_first, need_lse, warn_shape)
    chunk = max(1, _CHUNK_VISIBLE_ROWS // arguments.integer("moda_group_num", moda_group_num, 1))
    return _attend(q, (k, v), cached_k, cached_v, *layout, scale=scale, depth_chunk=chunk)


@also_named("moda_group_num", "dsa_group_num")
def parallel_fda(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    g: Tensor | None = None,
    cached_k: Tensor | None = None,
    cached_v: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    moda_group_num: int = 1,
    head_first: bool = False,
    need_lse: bool = False,
    return_depth_grads: bool = True,
    warn_shape: bool = True,
    customized_BT: int | None = None,
    customized_BS: int | None = None,
    customized_BT_backward: int | None = None,
    customized_BS_backward: int | None = None,
    group_bs: int | None = None,
    group_warps: int | None = None,
    depth_bs: int | None = None,
    depth_warps: int | None = None,
) -> Any:
    """`depth_attention`."""
    require_none(k=k, v=v, g=g, cu_seqlens=cu_seqlens)
    layout = (moda_group_num, head_first, need_lse, warn_shape)
    return _attend(q, None, cached_k, cached_v, *layout, scale=scale)

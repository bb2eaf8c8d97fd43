"""Validates the MoDA functions' arguments and turns them into a `MoDACall`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.moda.call import MoDACall
from moda_dispatch import arguments, paging


class _Layouts(NamedTuple):
    q: tuple[str, ...]
    k: tuple[str, ...]
    v: tuple[str, ...]
    depth_k: tuple[str, ...]
    depth_v: tuple[str, ...]


def _layouts(queries: tuple[str, ...], keys: tuple[str, ...]) -> _Layouts:
    return _Layouts(
        (*queries, "Hq", "D"),
        (*keys, "Hkv", "D"),
        (*keys, "Hkv", "Dv"),
        (*queries, "L", "Hkv", "D"),
        (*queries, "L", "Hkv", "Dv"),
    )


_DENSE = _layouts(("B", "Tq"), ("B", "Tk"))
_PACKED = _layouts(("total_q",), ("total_k",))
_PAGES = ("all_pages", "page_size")
_DENSE_ON_PAGES, _PACKED_ON_PAGES = _layouts(("B", "Tq"), _PAGES), _layouts(("total_q",), _PAGES)
_SMALLEST_SCALE = 1e-30
_SOFTCAPS = 1e-20, 1e20  # Beyond these, no logit's weight would change.


def _check_shapes(
    q: Tensor, k: Tensor, v: Tensor, depth_k: Any, depth_v: Any, layouts: _Layouts
) -> int:
    """Returns the number of depth slots."""
    arguments.local_tensor("q", q, layouts.q)
    arguments.local_tensor("k", k, layouts.k)
    arguments.local_tensor("v", v, layouts.v)
    *batch, tokens, heads, dim = q.shape
    *pages, keys, kv_heads, _ = k.shape
    v_dim, outer = v.shape[-1], pages if layouts.k[0] == _PAGES[0] else batch
    arguments.shape("k", k, layouts.k, (*outer, keys, kv_heads, dim))
    arguments.shape("v", v, layouts.v, (*outer, keys, kv_heads, v_dim))
    if heads == 0 or kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(
            "q's heads must be a positive multiple of the keys' heads, "
            f"got Hq={heads} and Hkv={kv_heads}; q is [{', '.join(layouts.q)}]"
        )
    if dim == 0 or v_dim == 0:
        raise ValueError(f"head sizes must be at least 1, got D={dim} and Dv={v_dim}")
    if depth_k is None and depth_v is None:
        return 0
    if depth_k is None or depth_v is None:
        given = "depth_v" if depth_k is None else "depth_k"
        raise ValueError(f"depth_k and depth_v must be given together, got only {given}")
    arguments.local_tensor("depth_k", depth_k, layouts.depth_k)
    arguments.local_tensor("depth_v", depth_v, layouts.depth_v)
    slots: int = depth_k.shape[-3]
    arguments.shape("depth_k", depth_k, layouts.depth_k, (*batch, tokens, slots, kv_heads, dim))
    arguments.shape("depth_v", depth_v, layouts.depth_v, (*batch, tokens, slots, kv_heads, v_dim))
    return slots


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Kernels take the largest logit before they scale it, and divide by the scale in float32."""
    factor, scale = (-1.0, -scale) if scale < -_SMALLEST_SCALE else (scale, 1.0)
    computable = q.float() if q.itemsize == 1 else q
    return (computable * factor).to(q.dtype), scale


def _with_masks(call: MoDACall, key_mask: Tensor | None, first_key: Tensor | None) -> MoDACall:
    if key_mask is not None:
        arguments.tensor("key_mask", key_mask, ("B", "Tk"))
        arguments.shape("key_mask", key_mask, ("B", "Tk"), (call.q.shape[0], call.k_total))
        if key_mask.dtype is not torch.bool:
            raise TypeError(f"key_mask must be bool, True for a visible key; got {key_mask.dtype}")
        arguments.same_device("key_mask", key_mask, call.q.device)
    if first_key is not None:
        arguments.indices("first_key", first_key, "B", "Tq")
        arguments.shape("first_key", first_key, ("B", "Tq"), tuple(call.q.shape[:2]))
        arguments.same_device("first_key", first_key, call.q.device)
    return call._replace(key_mask=key_mask, first_key=first_key)


def needs_grad(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def _call(
    layouts: _Layouts,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None,
    depth_v: Tensor | None,
    *,
    causal: bool = True,
    scale: float | None = None,
    current_depth: int | None = None,
    window: int | None = None,
    depth_bias: Tensor | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    depth_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    is_differentiated: bool = False,
) -> MoDACall:
    """Checks the options that every layout takes.

    `is_differentiated` says that something else needs a gradient, such as a stream.
    """
    slots = _check_shapes(q, k, v, depth_k, depth_v, layouts)
    live = slots if current_depth is None else arguments.integer("current_depth", current_depth, 0)
    if live > slots:
        raise ValueError(f"current_depth must be at most the {slots} depth slots, got {live}")
    causal = arguments.flag("causal", causal)
    return_lse = arguments.flag("return_lse", return_lse)
    scale = q.shape[-1] ** -0.5 if scale is None else arguments.finite("scale", scale, q.dtype)
    if window is not None:
        window = min(arguments.integer("window", window, 1), 2**62)
    if depth_bias is not None:
        arguments.per_head("depth_bias", depth_bias, "Hq", q)
    if sinks is not None:
        arguments.per_head("sinks", sinks, "Hq", q)
    if depth_gate is not None:
        arguments.per_head("depth_gate", depth_gate, "Hq", q)
        if return_lse:
            raise ValueError("depth_gate mixes two softmaxes, so there is no lse to return")
    dropout_p = arguments.chance("dropout_p", dropout_p)
    if softcap is not None:
        softcap = min(max(arguments.positive("softcap", softcap), _SOFTCAPS[0]), _SOFTCAPS[1])

    tensors = {"q": q}
    if depth_k is not None and depth_v is not None:
        tensors.update(depth_k=depth_k, depth_v=depth_v)
    tensors.update(k=k, v=v)
    dtype = arguments.common_dtype(tensors)
    if dtype is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        if depth_k is not None and depth_v is not None:
            if depth_k.dtype is not dtype or depth_v.dtype is not dtype:
                depth_k, depth_v = (x.narrow(-3, 0, live).to(dtype) for x in (depth_k, depth_v))
    if scale < _SMALLEST_SCALE:
        q, scale = _with_positive_scale(q, scale)
    inputs = (q, k, v, depth_k, depth_v, depth_bias, sinks, depth_gate)
    return MoDACall(
        q, k, v, depth_k, depth_v, depth_bias,
        cu_seqlens_q=None, cu_seqlens_k=None, kv_start=None, kv_end=None, depth_chunk=1,
        current_depth=live, scale=scale, causal=causal, window=window, return_lse=return_lse,
        needs_grad=is_differentiated or needs_grad(inputs), softcap=softcap, sinks=sinks,
        depth_gate=depth_gate, dropout_p=dropout_p or None,
    )  # fmt: skip


def seeded(call: MoDACall) -> MoDACall:
    """The last step before a run, so that `explain` leaves PyTorch's generator alone."""
    if call.dropout_p is None:
        return call
    seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=call.q.device)
    return call._replace(dropout_seed=seed)


def dense_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None = None,
    depth_v: Tensor | None = None,
    *,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    depth_chunk: int = 1,
    key_mask: Tensor | None = None,
    first_key: Tensor | None = None,
    block_table: Tensor | None = None,
    **options: Any,
) -> MoDACall:
    layouts = _DENSE if block_table is None else _DENSE_ON_PAGES
    call = _call(layouts, q, k, v, depth_k, depth_v, **options)
    if kv_start is not None or kv_end is not None:
        for name, bound in (("kv_start", kv_start), ("kv_end", kv_end)):
            if bound is not None:
                arguments.indices(name, bound, "B")
                arguments.shape(name, bound, ("B",), (q.shape[0],))
                arguments.same_device(name, bound, q.device)
        call = call._replace(kv_start=kv_start, kv_end=kv_end)
    if block_table is not None:
        call = paging.with_table(call, block_table, kv_end, "B", q.shape[0])
    if key_mask is not None or first_key is not None:
        call = _with_masks(call, key_mask, first_key)
    depth_chunk = arguments.integer("depth_chunk", depth_chunk, 1)
    if depth_chunk > 1:
        if not call.causal or q.shape[1] != call.k_total:
            raise ValueError(
                f"depth_chunk={depth_chunk} needs causal=True and Tq = Tk, "
                f"got causal={call.causal}, Tq={q.shape[1]} and Tk={call.k_total}"
            )
        call = call._replace(depth_chunk=min(depth_chunk, 2**62))
    return call


def _as_batch(call: MoDACall, names: tuple[str, ...]) -> MoDACall:
    return call._replace(
        **{x: getattr(call, x)[None] for x in names if getattr(call, x) is not None}
    )


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None = None,
    depth_v: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_table: Tensor | None = None,
    kv_end: Tensor | None = None,
    **options: Any,
) -> MoDACall:
    layouts = _PACKED if block_table is None else _PACKED_ON_PAGES
    call = _call(layouts, q, k, v, depth_k, depth_v, **options)
    q_total, k_total = q.shape[0], k.shape[0]
    longest_q, longest_k = ("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)
    if block_table is not None:
        if cu_seqlens_k is not None:
            raise ValueError("block_table replaces cu_seqlens_k: give the keys' lengths as kv_end")
        cu_q = arguments.offsets("cu_seqlens_q", cu_seqlens_q, q_total, longest_q, q.device)
        call = _as_batch(call, ("q", "depth_k", "depth_v"))._replace(cu_seqlens_q=cu_q)
        return paging.with_table(call, block_table, kv_end, "N", cu_q.shape[0] - 1, max_seqlen_k)
    if kv_end is not None:
        raise ValueError("packed sequences take kv_end only with a block_table: use cu_seqlens_k")
    if cu_seqlens_k is None:
        if k_total != q_total:
            raise ValueError(
                f"cu_seqlens_k is needed when q and k differ in length, got {q_total} and {k_total}"
            )
        cu_seqlens_k = cu_seqlens_q
    cu_q = cu_k = arguments.offsets("cu_seqlens_q", cu_seqlens_q, q_total, longest_q, q.device)
    shared = cu_seqlens_k is cu_seqlens_q and k_total == q_total
    if not shared:
        cu_k = arguments.offsets("cu_seqlens_k", cu_seqlens_k, k_total, longest_k, q.device)
        arguments.shape("cu_seqlens_k", cu_k, ("N + 1",), tuple(cu_q.shape))
    elif max_seqlen_k is not None:
        arguments.integer("max_seqlen_k", max_seqlen_k, 0)
        if cu_seqlens_k.is_cpu:
            arguments.offsets("cu_seqlens_k", cu_seqlens_k, k_total, longest_k, cu_seqlens_k.device)
    return _as_batch(call, _Layouts._fields)._replace(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)


def _with_partial(call: MoDACall, partial: Any, layouts: _Layouts) -> MoDACall:
    if not isinstance(partial, (tuple, list)) or len(partial) != 2:
        raise TypeError(f"partial must be a pair (out, lse), got {type(partial).__name__}")
    (out, lse), q = partial, call.q
    *batch, tokens, heads, _ = q.shape
    *outer, along, _, _ = layouts.q
    for name, x, layout, shape in (
        ("partial's out", out, (*outer, along, "Hq", "Dv"), (*q.shape[:-1], call.v.shape[-1])),
        ("partial's lse", lse, (*outer, "Hq", along), (*batch, heads, tokens)),
    ):
        arguments.local_tensor(name, x, layout)
        arguments.shape(name, x, layout, shape)
        arguments.floating(name, x)
        arguments.same_device(name, x, q.device)
    out = out if out.dtype is q.dtype else out.to(call.lse_dtype)
    return call._replace(partial_out=out, partial_lse=lse.to(call.lse_dtype))


def call_without_keys(
    q: Tensor, sizes: Any, slots: tuple[Any, Any], partial: Any, stream: Any = None, **options: Any
) -> MoDACall:
    """Depth attention is MoDA over a sequence of no keys, so packing changes nothing.

    `sizes` are the slots' Hkv and Dv, or None if there are no slots.
    """
    layouts = _PACKED if isinstance(q, Tensor) and q.ndim == 3 else _DENSE
    arguments.local_tensor("q", q, layouts.q)
    before = partial if isinstance(partial, (tuple, list)) else ()
    like = before[0] if before and isinstance(before[0], Tensor) else q
    heads, v_dim = sizes or (q.shape[-2], like.shape[-1])
    k, v = (q.new_empty(*q.shape[:-3], 0, heads, size) for size in (q.shape[-1], v_dim))
    options["is_differentiated"] = needs_grad((stream, *before))
    call = _call(layouts, q, k, v, *slots, causal=False, **options)
    if partial is not None:
        call = _with_partial(call, partial, layouts)
        if sizes is not None:
            arguments.differentiable_lse("partial's lse", partial[1], partial[0])
    names = (*_Layouts._fields, "partial_out", "partial_lse")
    return _as_batch(call, names) if q.ndim == 3 else call


def depth_call(
    q: Tensor, depth_k: Tensor, depth_v: Tensor, *, partial: Any = None, **options: Any
) -> MoDACall:
    layouts = _PACKED if isinstance(q, Tensor) and q.ndim == 3 else _DENSE
    arguments.tensor("q", q, layouts.q)
    arguments.tensor("depth_k", depth_k, layouts.depth_k)
    arguments.tensor("depth_v", depth_v, layouts.depth_v)
    sizes = depth_k.shape[-2], depth_v.shape[-1]
    return call_without_keys(q, sizes, (depth_k, depth_v), partial, **options)

"""Validates the MoDA functions' arguments and turns them into a `MoDACall`."""

from typing import Any, NamedTuple

from torch import Tensor

from moda_backends.protocol import MoDACall
from moda_dispatch import arguments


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
_SMALLEST_SCALE = 1e-30


def _check_shapes(
    q: Tensor, k: Tensor, v: Tensor, depth_k: Any, depth_v: Any, layouts: _Layouts
) -> int:
    """Returns the number of depth slots."""
    arguments.tensor("q", q, layouts.q)
    arguments.tensor("k", k, layouts.k)
    arguments.tensor("v", v, layouts.v)
    *batch, tokens, heads, dim = q.shape
    *_, keys, kv_heads, _ = k.shape
    v_dim = v.shape[-1]
    arguments.shape("k", k, layouts.k, (*batch, keys, kv_heads, dim))
    arguments.shape("v", v, layouts.v, (*batch, keys, kv_heads, v_dim))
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
    arguments.tensor("depth_k", depth_k, layouts.depth_k)
    arguments.tensor("depth_v", depth_v, layouts.depth_v)
    slots: int = depth_k.shape[-3]
    arguments.shape("depth_k", depth_k, layouts.depth_k, (*batch, tokens, slots, kv_heads, dim))
    arguments.shape("depth_v", depth_v, layouts.depth_v, (*batch, tokens, slots, kv_heads, v_dim))
    return slots


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Kernels take the largest logit before they scale it, and divide by the scale in float32."""
    factor, scale = (-1.0, -scale) if scale < -_SMALLEST_SCALE else (scale, 1.0)
    computable = q.float() if q.itemsize == 1 else q
    return (computable * factor).to(q.dtype), scale


def _call(
    layouts: _Layouts,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None,
    depth_v: Tensor | None,
    causal: bool,
    scale: float | None,
    current_depth: int | None,
    window: int | None,
    depth_bias: Tensor | None,
    return_lse: bool,
) -> MoDACall:
    slots = _check_shapes(q, k, v, depth_k, depth_v, layouts)
    live = slots if current_depth is None else arguments.integer("current_depth", current_depth, 0)
    if live > slots:
        raise ValueError(f"current_depth must be at most the {slots} depth slots, got {live}")
    arguments.flag("causal", causal)
    arguments.flag("return_lse", return_lse)
    scale = q.shape[-1] ** -0.5 if scale is None else arguments.finite("scale", scale)
    if window is not None:
        window = min(arguments.integer("window", window, 1), 2**62)
    if depth_bias is not None:
        arguments.tensor("depth_bias", depth_bias, ("Hq",))
        arguments.shape("depth_bias", depth_bias, ("Hq",), (q.shape[-2],))
        arguments.floating("depth_bias", depth_bias)
        arguments.same_device("depth_bias", depth_bias, q.device)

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
    options = (live, scale, causal, window, 1, return_lse)
    return MoDACall(q, k, v, depth_k, depth_v, depth_bias, None, None, None, None, *options)


def dense_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None,
    depth_v: Tensor | None,
    causal: bool,
    scale: float | None,
    current_depth: int | None,
    window: int | None,
    kv_start: Tensor | None,
    kv_end: Tensor | None,
    depth_chunk: int,
    depth_bias: Tensor | None,
    return_lse: bool,
) -> MoDACall:
    options = (causal, scale, current_depth, window, depth_bias, return_lse)
    call = _call(_DENSE, q, k, v, depth_k, depth_v, *options)
    if kv_start is not None or kv_end is not None:
        for name, bound in (("kv_start", kv_start), ("kv_end", kv_end)):
            if bound is not None:
                arguments.indices(name, bound, "B")
                arguments.shape(name, bound, ("B",), (q.shape[0],))
                arguments.same_device(name, bound, q.device)
        call = call._replace(kv_start=kv_start, kv_end=kv_end)
    depth_chunk = arguments.integer("depth_chunk", depth_chunk, 1)
    if depth_chunk > 1:
        if not causal or q.shape[1] != k.shape[1]:
            raise ValueError(
                f"depth_chunk={depth_chunk} needs causal=True and Tq = Tk, "
                f"got causal={causal}, Tq={q.shape[1]} and Tk={k.shape[1]}"
            )
        call = call._replace(depth_chunk=min(depth_chunk, 2**62))
    return call


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    depth_k: Tensor | None,
    depth_v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    causal: bool,
    scale: float | None,
    current_depth: int | None,
    window: int | None,
    depth_bias: Tensor | None,
    return_lse: bool,
) -> MoDACall:
    options = (causal, scale, current_depth, window, depth_bias, return_lse)
    call = _call(_PACKED, q, k, v, depth_k, depth_v, *options)
    q_total, k_total = q.shape[0], k.shape[0]
    if cu_seqlens_k is None:
        if k_total != q_total:
            raise ValueError(
                f"cu_seqlens_k is needed when q and k differ in length, got {q_total} and {k_total}"
            )
        cu_seqlens_k = cu_seqlens_q
    longest_q, longest_k = ("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)
    cu_q = cu_k = arguments.offsets("cu_seqlens_q", cu_seqlens_q, q_total, longest_q, q.device)
    shared = cu_seqlens_k is cu_seqlens_q and k_total == q_total
    if not shared:
        cu_k = arguments.offsets("cu_seqlens_k", cu_seqlens_k, k_total, longest_k, q.device)
        arguments.shape("cu_seqlens_k", cu_k, ("N + 1",), tuple(cu_q.shape))
    elif max_seqlen_k is not None:
        arguments.integer("max_seqlen_k", max_seqlen_k, 0)
        if cu_seqlens_k.is_cpu:
            arguments.offsets("cu_seqlens_k", cu_seqlens_k, k_total, longest_k, cu_seqlens_k.device)
    batched = [None if x is None else x[None] for x in call[:5]]
    return MoDACall._make([*batched, depth_bias, cu_q, cu_k, *call[8:]])


def depth_call(
    q: Tensor,
    depth_k: Tensor,
    depth_v: Tensor,
    scale: float | None,
    current_depth: int | None,
    return_lse: bool,
) -> MoDACall:
    """Depth attention is MoDA over a sequence of no keys."""
    arguments.tensor("q", q, _DENSE.q)
    arguments.tensor("depth_k", depth_k, _DENSE.depth_k)
    arguments.tensor("depth_v", depth_v, _DENSE.depth_v)
    k = q.new_empty(q.shape[0], 0, depth_k.shape[3], q.shape[3])
    v = q.new_empty(q.shape[0], 0, depth_k.shape[3], depth_v.shape[4])
    options = (False, scale, current_depth, None, None, return_lse)
    return _call(_DENSE, q, k, v, depth_k, depth_v, *options)

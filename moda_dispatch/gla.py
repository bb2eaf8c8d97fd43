"""Gated linear attention."""

from typing import Any

from torch import Tensor

from moda_backends.gla.backends import TORCH, TRITON
from moda_backends.gla.call import GLACall
from moda_dispatch import arguments
from moda_dispatch.dispatch import Registry, triton_on_a_gpu

REGISTRY = Registry({backend.name: backend for backend in (TRITON, TORCH)}, triton_on_a_gpu)
_KEYS, _VALUES = ("B", "T", "Hk", "K"), ("B", "T", "H", "V")
_GATES, _STATE = ("B", "T", "H", "K"), ("N", "H", "K", "V")


def gla_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """S_t = diag(exp g_t) S_(t-1) + k_t v_t^T, and out_t = scale S_t^T q_t, in time linear in T.

    Args:
        q: [B, T, Hk, K]. Hk divides H, and each head serves H / Hk neighbouring heads of v.
        k: [B, T, Hk, K].
        v: [B, T, H, V].
        g: each step's log decay: [B, T, H, K] for each key channel, [B, T, H] for each head, or
            None for no decay. Any decay is exact, and -inf resets the state. Any floating dtype.
        scale: multiplies the output; 1 / sqrt(K) by default.
        initial_state: [N, H, K, V], with N the number of sequences, or B; zeros by default.
        return_state: also return the last state, which is differentiable.
        cu_seqlens: [N + 1] offsets of packed sequences, on q's device or the CPU. Needs B = 1.
            Rows after the last offset get zero output and zero gradients.
        backend: "auto", a backend's name, or a list of preferences.

    Returns:
        out [B, T, H, V], or (out, state), with the state in float32 (float64 for float64 inputs).
    """
    call = checked_call(q, k, v, g, scale, initial_state, return_state, cu_seqlens)
    out, state = REGISTRY.select(call, backend).run(call)
    return (out, state) if return_state else out


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None) -> None:
    arguments.tensor("q", q, _KEYS)
    arguments.tensor("k", k, _KEYS)
    arguments.tensor("v", v, _VALUES)
    (batch, tokens, key_heads, dim), heads = q.shape, v.shape[2]
    arguments.shape("k", k, _KEYS, (batch, tokens, key_heads, dim))
    arguments.shape("v", v, _VALUES, (batch, tokens, heads, v.shape[3]))
    if heads == 0 or dim == 0 or v.shape[3] == 0:
        raise ValueError(f"H, K and V must be at least 1, got {heads}, {dim} and {v.shape[3]}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"the heads of q and k must divide v's, got {key_heads} and {heads}")
    if g is not None:
        if isinstance(g, Tensor) and g.ndim not in (3, 4):
            raise ValueError(f"g must be [B, T, H, K] or [B, T, H], got shape {list(g.shape)}")
        layout = _GATES[: getattr(g, "ndim", 4)]
        arguments.tensor("g", g, layout)
        arguments.shape("g", g, layout, (batch, tokens, heads, dim)[: g.ndim])
        arguments.floating("g", g)
        arguments.same_device("g", g, q.device)


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    return_state: bool,
    cu_seqlens: Tensor | None,
) -> GLACall:
    _check_shapes(q, k, v, g)
    return_state = arguments.flag("return_state", return_state)
    scale = q.shape[3] ** -0.5 if scale is None else arguments.finite("scale", scale, q.dtype)
    if dtype := arguments.common_dtype({"q": q, "k": k, "v": v}):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if cu_seqlens is not None:
        if q.shape[0] != 1:
            raise ValueError(
                f"cu_seqlens needs the sequences packed as B = 1, got B = {q.shape[0]}"
            )
        cu_seqlens = arguments.offsets("cu_seqlens", cu_seqlens, q.shape[1], ("", None), q.device)
    call = GLACall(q, k, v, g, None, cu_seqlens, scale, return_state)
    if initial_state is None:
        return call
    arguments.tensor("initial_state", initial_state, _STATE)
    arguments.shape("initial_state", initial_state, _STATE, call.state_shape)
    arguments.floating("initial_state", initial_state)
    arguments.same_device("initial_state", initial_state, q.device)
    return call._replace(initial_state=initial_state.to(call.state_dtype))

"""Carries each token's keys and values from layer to layer."""

import torch
from torch import Tensor

from moda_backends import ops
from moda_backends.protocol import MoDACall
from moda_dispatch import arguments, checks, moda
from moda_dispatch.nn import slot_store, stream_ops

_SLOT = ("B", "T", "Hkv", "D")


class DepthStream:
    """Functions on the depth slots written so far in one forward pass.

    The stream itself is a plain tensor, so that checkpointing, `torch.compile` and FSDP all follow
    its gradient, but only these functions can read it. A stream never changes: `attend` and
    `append` return the one to go on with.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("start a stream with DepthStream.empty(capacity)")

    @staticmethod
    def empty(capacity: int) -> Tensor:
        """A stream with room for `capacity` slots. The first one sets the shape and dtype."""
        return torch.empty(0, arguments.integer("capacity", capacity, 0))

    @staticmethod
    def append(stream: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Adds a slot. k and v are [B, T, Hkv, D], or [total, Hkv, D] if packed."""
        _check_stream(stream)
        layout = _SLOT[1:] if isinstance(k, Tensor) and k.ndim == 3 else _SLOT
        arguments.keys_and_values(k, v, layout)
        if dtype := arguments.common_dtype({"k": k, "v": v}):
            k, v = k.to(dtype), v.to(dtype)
        if k.ndim == 3:
            k, v = k[None], v[None]
        if not slot_store.is_empty(stream):
            _check_fit(stream, k, k.shape)
        longer: Tensor = stream_ops.append(stream, k, v)
        return longer

    @staticmethod
    def attend(
        stream: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = True,
        scale: float | None = None,
        window: int | None = None,
        kv_start: Tensor | None = None,
        kv_end: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        depth_chunk: int = 1,
        depth_bias: Tensor | None = None,
        first_token: int | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """`moda_attention` over the stream's slots. Returns (out, the stream to go on with).

        Args:
            cu_seqlens: makes it `moda_attention_varlen`, with these offsets for q and k.
            first_token: where q starts among the stream's tokens, if it is only a run of them.
        """
        _check_stream(stream)
        options = (causal, scale, None, window)
        if cu_seqlens is None:
            ranges = (kv_start, kv_end, depth_chunk)
            call = checks.dense_call(q, k, v, None, None, *options, *ranges, depth_bias, False)
        elif kv_start is None and kv_end is None and depth_chunk == 1:
            offsets = (cu_seqlens, None, None, None)
            call = checks.packed_call(q, k, v, None, None, *offsets, *options, depth_bias, False)
        else:
            raise ValueError("cu_seqlens cannot be combined with kv_start, kv_end or depth_chunk")
        if slot_store.is_empty(stream):
            out, _ = moda.REGISTRY.select(call, backend).run(call)
        else:
            out, stream = _attend(stream, call, first_token, backend)
        return out if cu_seqlens is None else out.squeeze(0), stream

    @staticmethod
    def read(stream: Tensor) -> tuple[Tensor, Tensor]:
        """A differentiable copy of the slots, as depth_k and depth_v of [B, T, L, Hkv, D].

        It breaks a compiled graph.
        """
        _check_stream(stream)
        if slot_store.is_empty(stream):
            raise ValueError("this DepthStream has no slots to read yet")
        return slot_store.keys_and_values(stream_ops.read(stream), 0, stream.shape[1])


def _check_stream(stream: object) -> None:
    dims = stream.ndim if isinstance(stream, Tensor) else 0
    if not isinstance(stream, Tensor) or not (dims == 6 or (dims == 2 and stream.shape[0] == 0)):
        got = f"shape {list(stream.shape)}" if isinstance(stream, Tensor) else type(stream).__name__
        raise TypeError(f"stream must come from DepthStream.empty(capacity) or a layer, got {got}")


def _check_fit(stream: Tensor, like: Tensor, shape: tuple[int, ...]) -> None:
    batch, tokens, _, _, heads, dim = stream.shape
    if tuple(shape) != (batch, tokens, heads, dim):
        advice = "Start a new stream for each forward pass."
        if tuple(shape[2:]) != (heads, dim):
            advice = "Layers that share a stream need the same kv_heads and head_dim."
        raise ValueError(
            f"this DepthStream's slots are [B, T, Hkv, D] = {[batch, tokens, heads, dim]}, but the "
            f"call needs {list(shape)}. {advice}"
        )
    if like.dtype != stream.dtype or like.device != stream.device:
        if not torch.compiler.is_compiling():
            slot_store.count(stream)  # Raises if it is the stream that was cast or moved.
        raise TypeError(
            f"this DepthStream's slots are {stream.dtype} on {stream.device}, "
            f"but the call is in {like.dtype} on {like.device}"
        )


def _attend(
    stream: Tensor, call: MoDACall, first_token: int | None, request: str
) -> tuple[Tensor, Tensor]:
    batch, tokens, _, dim = call.q.shape
    if call.v.shape[3] != dim:
        raise ValueError(f"a DepthStream needs Dv = D, got {call.v.shape[3]} and {dim}")
    first = 0 if first_token is None else arguments.integer("first_token", first_token, 0)
    held = tokens if first_token is None else max(first + tokens, stream.shape[1])
    _check_fit(stream, call.q, (batch, held, call.k.shape[2], dim))

    # Objections read only metadata, so they can be shown the handle, as if it were full.
    backend = moda.REGISTRY.select(slot_store.with_slots(call, stream, first), request)
    if backend.name not in ops.PASSES:  # a user's own, which cannot add to a shared gradient
        return backend.run(slot_store.with_slots(call, stream_ops.read(stream), first))[0], stream
    out, _, renewed = stream_ops.attend(stream, backend.name, first, *call)
    return out, renewed if stream.requires_grad else stream

"""Carries each token's keys and values from layer to layer."""

from typing import Any, cast

import torch
from torch import Tensor

from moda_backends.moda.call import MoDABackend, MoDACall
from moda_backends.stream import operators, store
from moda_backends.stream.call import UNCHANGED, Choice, QueryNorm, Slot, Transform
from moda_dispatch import arguments, checks, moda
from moda_dispatch.nn.plain_stream import PlainStream

Checked = tuple[MoDACall, MoDABackend]
_SLOT = ("B", "T", "Hkv", "D")
_SLOTS = ("B", "T", "L", "Hkv", "D")
_NO_NORM = QueryNorm(None, 0.0)
_ATTEND = operators.Attend(moda.REGISTRY.backends)


class DepthStream:
    """Functions on the depth slots written so far in one forward pass.

    The stream itself is a plain tensor, so that checkpointing, `torch.compile` and FSDP all follow
    its gradient, but only these functions can read it. A stream never changes: `attend` and
    `append` return the one to go on with.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("start a stream with DepthStream.empty(capacity)")

    @staticmethod
    def empty(capacity: int, *, slot_bits: int | None = None) -> Tensor:
        """A stream with room for `capacity` slots. The first one sets the shape and dtype.

        Args:
            slot_bits: 8 stores the slots in 8 bits, with a scale for each token, slot and head.
                Their gradients pass straight through the rounding.
        """
        capacity = arguments.integer("capacity", capacity, 0)
        dtype = torch.float32 if checked_slot_bits(slot_bits) is None else torch.int8
        # Not the default device, which would take part in choosing where the first append runs.
        return torch.empty(0, capacity, dtype=dtype, device="cpu")

    @staticmethod
    def from_slots(
        depth_k: Tensor, depth_v: Tensor, capacity: int, *, slot_bits: int | None = None
    ) -> Tensor:
        """The differentiable inverse of `read`: a stream that starts with these slots.

        They are [B, T, L, Hkv, D], or [total, L, Hkv, D] if packed. `capacity` counts them too.
        """
        stream = DepthStream.empty(capacity, slot_bits=slot_bits)
        layout = _SLOTS[1:] if isinstance(depth_k, Tensor) and depth_k.ndim == 4 else _SLOTS
        arguments.tensor("depth_k", depth_k, layout)
        arguments.tensor("depth_v", depth_v, layout)
        arguments.shape("depth_v", depth_v, layout, tuple(depth_k.shape))
        arguments.common_dtype({"depth_k": depth_k, "depth_v": depth_v})
        if (slots := depth_k.shape[-3]) > capacity:
            raise ValueError(f"capacity must be at least the {slots} slots given, got {capacity}")
        for k, v in zip(depth_k.unbind(-3), depth_v.unbind(-3), strict=True):
            stream = DepthStream.append(stream, k, v)
        return stream

    @staticmethod
    def append(stream: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Adds a slot. k and v are [B, T, Hkv, D], or [total, Hkv, D] if packed."""
        _check_stream(stream)
        return _append(stream, Slot(*_checked_slot(k, v)), UNCHANGED)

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
        key_mask: Tensor | None = None,
        first_key: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        depth_chunk: int = 1,
        depth_bias: Tensor | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        block_table: Tensor | None = None,
        first_token: int | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """`moda_attention` over the stream's slots. Returns (out, the stream to go on with).

        Args:
            cu_seqlens: makes it `moda_attention_varlen`, with these offsets for q and k.
            cu_seqlens_k: the keys' offsets, if they differ.
            first_token: where q starts among the stream's tokens, if it is only a run of them.
        """
        _check_stream(stream)
        call = _call(
            q, k, v, causal=causal, scale=scale, window=window, kv_start=kv_start, kv_end=kv_end,
            key_mask=key_mask, first_key=first_key, cu_seqlens=cu_seqlens, depth_chunk=depth_chunk,
            depth_bias=depth_bias, softcap=softcap, sinks=sinks, cu_seqlens_k=cu_seqlens_k,
            block_table=block_table, also_reads=(stream,),
        )  # fmt: skip
        if isinstance(stream, PlainStream) and stream.slots is not None:
            keys, values = stream.slots.unbind(3)
            call = call._replace(depth_k=keys, depth_v=values, current_depth=keys.shape[2])
        if isinstance(stream, PlainStream) or store.is_empty(stream):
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
        if not has_slots(stream):
            raise ValueError("this DepthStream has no slots to read yet")
        if isinstance(stream, PlainStream):
            return stream.slots[:, :, :, 0].clone(), stream.slots[:, :, :, 1].clone()
        keys, values = operators.read(stream)
        return keys, values


def has_slots(stream: Any) -> bool:
    return (
        stream.slots is not None if isinstance(stream, PlainStream) else not store.is_empty(stream)
    )


def checked_slot_bits(slot_bits: Any) -> int | None:
    if slot_bits is not None and arguments.integer("slot_bits", slot_bits, 0) != 8:
        raise ValueError(f"slot_bits must be 8, or None for the layers' dtype; got {slot_bits}")
    return None if slot_bits is None else 8


def append_stacked(stream: Tensor, both: Tensor, by: Transform) -> Tensor:
    """`append` for keys and values in one tensor, [..., T, 2, Hkv, D], with the keys' transform."""
    _check_stream(stream)
    return _append(stream, Slot(both[None] if both.ndim == 4 else both, None, True), by)


def attend_and_append(
    stream: Tensor, q: Tensor, k: Tensor, v: Tensor, q_by: Transform, k_by: Transform, backend: str,
    **options: Any,
) -> tuple[Tensor, Tensor] | None:  # fmt: skip
    """`attend`, then `append` of the same k and v, which are then kept only once, as the slot.

    q and k first go through their transforms, which share a rotation. Returns None if the backend
    is a user's own, or the stream a plain one.
    """
    options["also_reads"] = stream, q_by.weight, k_by.weight
    if (checked := _checked_layer(stream, q, k, v, backend, options)) is None:
        return None
    call, chosen = checked
    choice, norm = Choice(chosen.name, 0, True), QueryNorm(q_by.weight, q_by.eps)
    out, _, _, longer = _ATTEND(operators.stream_of(stream), choice, k_by, norm, call)
    return out if options["cu_seqlens"] is None else out.squeeze(0), longer


def _checked_layer(
    stream: Tensor, q: Tensor, k: Tensor, v: Tensor, backend: str, options: dict[str, Any]
) -> Checked | None:
    _check_stream(stream)
    if isinstance(stream, PlainStream):
        return None
    call = _call(q, k, v, **options)
    if not store.is_empty(stream):
        _check_fit(stream, call.q, call.k.shape)
    chosen = _select(stream, call, 0, backend)
    return None if chosen._passes is None else (call, chosen)


def attend_then_append(
    stream: Tensor, q: Tensor, k: Tensor, v: Tensor, slot: tuple[Tensor, Tensor], backend: str,
    **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`attend`, then `append` of another k and v, such as a cache's newest."""
    is_inference = not torch.compiler.is_compiling() and not torch.is_grad_enabled()
    if is_inference and (step := _checked_step(stream, q, k, v, backend, options, *slot)):
        new = Slot(*slot) if slot[0].ndim == 4 else Slot(slot[0][None], slot[1][None])
        if result := operators.step(stream, *step, new):
            return result if options["cu_seqlens"] is None else (result[0].squeeze(0), result[1])
    out, stream = DepthStream.attend(stream, q, k, v, backend=backend, **options)
    return out, DepthStream.append(stream, *slot)


def _checked_step(
    stream: Tensor, q: Tensor, k: Tensor, v: Tensor, backend: str, options: dict[str, Any],
    *slot: Tensor,
) -> Checked | None:  # fmt: skip
    """None for anything unusual, which `attend` and `append` then judge."""
    _check_stream(stream)
    call = _call(q, k, v, **options)
    (k, _), q = _checked_slot(*slot), call.q
    batch, tokens, _, dim = q.shape
    fits = k.shape == (batch, tokens, call.k.shape[2], dim) and call.v.shape[3] == dim
    alike = k.device == q.device and all(x.dtype == q.dtype for x in slot)
    if isinstance(stream, PlainStream) or not fits or not alike:
        return None
    if not store.is_empty(stream):
        _check_fit(stream, k, k.shape)
    chosen = _select(stream, call, 0, backend)
    # With no slots, the `torch` backend's own run can hand the call to SDPA.
    if chosen._passes is None or (store.is_empty(stream) and not chosen._passes.depth_kernel):
        return None
    return call, chosen


def _checked_slot(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    layout = _SLOT[1:] if isinstance(k, Tensor) and k.ndim == 3 else _SLOT
    arguments.keys_and_values(k, v, layout)
    if dtype := arguments.common_dtype({"k": k, "v": v}):
        k, v = k.to(dtype), v.to(dtype)
    return (k[None], v[None]) if k.ndim == 3 else (k, v)


def _call(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, **options: Any) -> MoDACall:
    if cu_seqlens is None:
        if options.pop("cu_seqlens_k", None) is not None:
            raise ValueError("cu_seqlens_k needs cu_seqlens")
        return checks.dense_call(q, k, v, **options)
    ranges = [options.pop(name, None) for name in ("kv_start", "key_mask", "first_key")]
    if options.get("block_table") is None:
        ranges.append(options.pop("kv_end", None))
    if any(x is not None for x in ranges) or options.pop("depth_chunk", 1) != 1:
        raise ValueError(
            "cu_seqlens cannot be combined with kv_start, kv_end or depth_chunk, "
            "nor with key_mask or first_key"
        )
    return checks.packed_call(q, k, v, cu_seqlens_q=cu_seqlens, **options)


def _append(stream: Any, slot: Slot, by: Transform) -> Tensor:
    if isinstance(stream, PlainStream):
        assert slot.v is not None and by.does_nothing
        return cast(Tensor, stream.with_slot(slot.k, slot.v))  # Layers only pass it on.
    if not store.is_empty(stream):
        _check_fit(stream, slot.k, (*slot.k.shape[:2], *slot.k.shape[-2:]))
    longer: Tensor = operators.append(operators.stream_of(stream), by, slot)[0]
    return longer


def _check_stream(stream: object) -> None:
    if isinstance(stream, PlainStream):
        return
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
            store.slots_of(stream)  # Raises if it is the stream that was cast or moved.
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

    backend = _select(stream, call, first, request)
    if backend._passes is None:  # a user's own, which cannot add to a shared gradient
        keys, values = (x.narrow(1, first, tokens) for x in operators.read(stream))
        call = call._replace(depth_k=keys, depth_v=values, current_depth=keys.shape[2])
        return backend.run(call)[0], stream
    choice = Choice(backend.name, first, False)
    out, _, _, renewed = _ATTEND(operators.stream_of(stream), choice, UNCHANGED, _NO_NORM, call)
    return out, renewed if stream.requires_grad else stream


def _select(stream: Tensor, call: MoDACall, first_token: int, request: str) -> MoDABackend:
    """Objections read only metadata, so they can be shown the handle, as if it were full."""
    if not store.is_empty(stream):
        slots = stream.select(3, 0)
        if (tokens := call.q.shape[1]) != stream.shape[1]:
            slots = slots.narrow(1, first_token, tokens)
        call = call._replace(depth_k=slots, depth_v=slots, current_depth=slots.shape[2])
    return moda.REGISTRY.select(call, request)

"""Carries each token's keys and values from layer to layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moda_backends.core import private
from moda_backends.moda.call import MoDABackend, MoDACall
from moda_backends.stream import decoding, handles, operators
from moda_backends.stream.call import UNCHANGED, Choice, Slot, SlotShape, Transform
from moda_backends.stream.tiles import FEW_SLOTS
from moda_dispatch import arguments, checks, moda
from moda_dispatch.nn import depth_share, plain_stream, plans
from moda_dispatch.nn.heads import fused_transforms, norm_and_rotate, transformed
from moda_dispatch.nn.rotary import Rotation

_ATTEND = operators.Attend(moda.REGISTRY.backends)
_ATTENTIONS = ["stream_attention", *(f"moda_in_{name}" for name in moda.REGISTRY.backends)]
# For the policy of a selective checkpoint: with these saved, no attention runs twice.
SAVED_OPERATORS = tuple(getattr(torch.ops.moda_dispatch, name).default for name in _ATTENTIONS)


class DepthStream:
    """Functions on the depth slots written so far in one forward pass.

    The stream itself is a small tensor, so that checkpointing, `torch.compile` and FSDP all follow
    its gradient, but only these functions can read it. A stream never changes: each function
    returns the one to go on with.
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
        dtype = torch.int16 if checked_slot_bits(slot_bits) is None else torch.int8
        # On the CPU whatever the default device, so that k alone decides where the slots go.
        stream = torch.empty(arguments.integer("capacity", capacity, 0), dtype=dtype, device="cpu")
        return plain_stream.instead_of(stream) if plain_stream.suits(capacity) else stream

    @staticmethod
    def from_slots(
        depth_k: Tensor, depth_v: Tensor, capacity: int, *, slot_bits: int | None = None
    ) -> Tensor:
        """The differentiable inverse of `read`: a stream that starts with these slots.

        They are [B, T, L, Hkv, D], or [total, L, Hkv, D] if packed. `capacity` counts them too.
        """
        stream = DepthStream.empty(capacity, slot_bits=slot_bits)
        _checked_pair("depth_k", depth_k, "depth_v", depth_v, "L", "Hkv")
        if (slots := depth_k.shape[-3]) > capacity:
            raise ValueError(f"capacity must be at least the {slots} slots given, got {capacity}")
        for k, v in zip(depth_k.unbind(-3), depth_v.unbind(-3), strict=True):
            stream = DepthStream.append(stream, k, v)
        return stream

    @staticmethod
    def append(
        stream: Tensor, k: Tensor, v: Tensor | None, *, k_norm: nn.Module | None = None,
        rotation: Rotation | None = None, backend: str = "auto",
    ) -> Tensor:  # fmt: skip
        """Adds a slot. k is [B, T, Hkv, D] and v [B, T, Hkv, Dv], without B if they are packed.

        Args:
            v: None if k has both, as [B, T, 2, Hkv, D]. That spares the backward a copy.
            k_norm: as in `attend`, and so are `rotation` and `backend`.
        """
        _check_stream(stream)
        both = None
        if v is None:
            if not isinstance(k, Tensor) or k.ndim < 4 or k.shape[-3] != 2:
                raise ValueError("with v=None, k must be a tensor of [B, T, 2, Hkv, D]")
            both, (k, v) = k[None] if k.ndim == 4 else k, k.unbind(-3)
        if (by := _fused(stream, [k], v, [k_norm], rotation, backend)) is None:
            k, by, both = norm_and_rotate(k, k_norm, rotation, backend), [UNCHANGED], None
        k, v = _checked_pair("k", k, "v", v, "Hkv")
        if plain_stream.is_one(stream):
            if k.shape == v.shape or stream.ndim > 2:
                return plain_stream.with_slot(stream, k, v)
            stream = stream[:, 0]  # Only a handle can hold two head sizes.
        _check_dtype(stream, k)
        slot = Slot(k, v, False) if both is None else Slot(both.to(k.dtype), None, True)
        shape = SlotShape._make((*k.shape, v.shape[3]))
        longer: Tensor = operators.append(operators.stream_of(stream), shape, by[0], slot)[0]
        return longer

    @staticmethod
    def attend(
        stream: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        append: bool = False,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        rotation: Rotation | None = None,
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
        depth_gate: Tensor | None = None,
        dropout_p: float = 0.0,
        block_table: Tensor | None = None,
        first_token: int | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """`moda_attention` over the stream's slots. Returns (out, the stream to go on with).

        Args:
            append: k and v also become the next slot, and are kept only once. If they have earlier
                tokens too, as a cache's do, the slot is their last Tq.
            q_norm: applied to each head of q first. A `HeadNorm` and the rotation share the
                stream's own passes, which is faster than applying them yourself.
            k_norm: the same for k.
            rotation: applied to q and k, after their norms.
            cu_seqlens: makes it `moda_attention_varlen`, with these offsets for q, and for k
                unless there is a `cu_seqlens_k`.
            first_token: where q starts among the stream's tokens, if it is only a run of them.
        """
        _check_stream(stream)
        append, by = arguments.flag("append", append), None
        # Validation multiplies q by a scale that is not positive, which must follow its norm.
        # With no slots to read or write, a compiler fuses the norms by itself.
        if scale is None and (append or stream.ndim > 2 or not torch.compiler.is_compiling()):
            by = _fused(stream, (q, k), v, (q_norm, k_norm), rotation, backend)
        if by is None:
            q = norm_and_rotate(q, q_norm, rotation, backend)
            k = norm_and_rotate(k, k_norm, rotation, backend)
        q_by, k_by = by or (UNCHANGED, UNCHANGED)
        given: dict[str, Any] = {
            "q": q, "k": k, "v": v, "causal": causal, "scale": scale, "window": window,
            "kv_end": kv_end, "depth_bias": depth_bias, "softcap": softcap, "sinks": sinks,
            "depth_gate": depth_gate, "dropout_p": dropout_p, "block_table": block_table,
            "is_differentiated": checks.needs_grad((stream, q_by.weight, k_by.weight)),
        }  # fmt: skip
        masks = {"kv_start": kv_start, "key_mask": key_mask, "first_key": first_key}
        check: Callable[..., MoDACall] = checks.dense_call
        if cu_seqlens is None and cu_seqlens_k is None:
            given.update(masks, depth_chunk=depth_chunk)
        elif cu_seqlens is None:
            raise ValueError("cu_seqlens_k needs cu_seqlens")
        elif depth_chunk != 1 or any(x is not None for x in masks.values()):
            raise ValueError(f"cu_seqlens cannot be combined with depth_chunk, {', '.join(masks)}")
        else:
            given.update(cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens_k)
            check = checks.packed_call
        if first_token is not None:
            first_token = arguments.integer("first_token", first_token, 0)
        if handles.has_slots(stream):
            call, chosen = plans.planned(stream, backend, given, check, _backend)
        else:
            call = check(**given)
            chosen = _backend(stream, call, backend, first_token)
        if append:
            _check_appendable(call, first_token)
        return _attend(stream, call, chosen, q.ndim == 3, first_token, append, q_by, k_by)

    @staticmethod
    def attend_depth(
        stream: Tensor,
        q: Tensor,
        *,
        partial: tuple[Tensor, Tensor] | None = None,
        scale: float | None = None,
        depth_bias: Tensor | None = None,
        softcap: float | None = None,
        depth_gate: Tensor | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """`depth_attention` over the stream's slots. Returns (out, the stream to go on with).

        Args:
            partial: the (out, lse) of any kernel's attention over the sequence, which makes this
                MoDA. To train, that kernel must take a gradient for its lse.
        """
        _check_stream(stream)
        sizes = head_sizes(stream)
        options: dict[str, Any] = {"scale": scale, "softcap": softcap}
        options |= {"depth_bias": depth_bias, "depth_gate": depth_gate}
        call = checks.call_without_keys(q, sizes, (None, None), partial, stream, **options)
        if sizes is not None or partial is None:
            return _attend(stream, call, _backend(stream, call, backend), q.ndim == 3)
        if depth_share.is_recording():
            depth_share.observe(call, q.ndim == 3)
        # Their gradients are zeros here, but DDP objects to a parameter that gets none.
        zeros = [x[:0].sum() for x in (depth_bias, depth_gate) if x is not None and x.requires_grad]
        return sum(zeros, partial[0]), stream

    @staticmethod
    def read(stream: Tensor) -> tuple[Tensor, Tensor]:
        """A differentiable copy of the slots, as depth_k and depth_v of [B, T, L, Hkv, D].

        It breaks a compiled graph.
        """
        _check_stream(stream)
        if head_sizes(stream) is None:
            raise ValueError("this DepthStream has no slots to read yet")
        keys, values, _ = _read(stream)
        return keys, values


def checked_slot_bits(slot_bits: Any) -> int | None:
    if slot_bits is not None and arguments.integer("slot_bits", slot_bits, 0) != 8:
        raise ValueError(f"slot_bits must be 8, or None for the layers' dtype; got {slot_bits}")
    return None if slot_bits is None else 8


def _check_stream(stream: object) -> None:
    if isinstance(stream, Tensor) and (handles.may_be(stream) or plain_stream.is_one(stream)):
        return
    got = f"shape {list(stream.shape)}" if isinstance(stream, Tensor) else type(stream).__name__
    raise TypeError(f"stream must come from DepthStream.empty(capacity) or a layer, got {got}")


def _check_dtype(stream: Tensor, like: Tensor) -> None:
    if not handles.is_empty(stream) and (like.dtype, like.device) != (stream.dtype, stream.device):
        if not torch.compiler.is_compiling():
            handles.slots_of(stream)  # Raises if it is the stream that was cast or moved.
        raise TypeError(
            f"this DepthStream's slots are {stream.dtype} on {stream.device}, "
            f"but the call is in {like.dtype} on {like.device}"
        )


def _check_appendable(call: MoDACall, first_token: int | None) -> None:
    tokens, keys = call.q.shape[1], call.k.shape[1]
    are_last = call.kv_end is None and call.cu_seqlens_q is None and keys > tokens
    is_scattered = call.block_table is not None or call.cu_seqlens_k is not call.cu_seqlens_q
    if first_token is not None or is_scattered or not (keys == tokens or are_last):
        raise ValueError(
            "append=True needs k and v to end with the queries' own tokens, and those to be all of "
            "the stream's: call DepthStream.append with the new keys and values"
        )


def _checked_pair(k_name: str, k: Any, v_name: str, v: Any, *axes: str) -> tuple[Tensor, Tensor]:
    """In autocast's dtype, and if they are packed, as a batch of one."""
    is_packed = isinstance(k, Tensor) and k.ndim == len(axes) + 2
    axes = ("total", *axes) if is_packed else ("B", "T", *axes)
    arguments.local_tensor(k_name, k, (*axes, "D"))
    arguments.local_tensor(v_name, v, (*axes, "Dv"))
    arguments.shape(v_name, v, (*axes, "Dv"), (*k.shape[:-1], v.shape[-1]))
    if dtype := arguments.common_dtype({k_name: k, v_name: v}):
        k, v = k.to(dtype), v.to(dtype)
    return (k[None], v[None]) if is_packed else (k, v)


def _fused(
    stream: Any, tensors: Sequence[Any], v: Any, norms: Sequence[Any], rotation: Any, backend: str
) -> list[Transform] | None:
    """How the stream's own kernels would apply the norms and the rotation, if they can."""
    if rotation is None and all(norm is None for norm in norms):
        return [UNCHANGED] * len(norms)
    if not all(isinstance(x, Tensor) for x in (*tensors, v)) or v.ndim < 3:
        return None
    fits = all(x.shape[:-2] == v.shape[:-2] and x.shape[-1] == v.shape[-1] for x in tensors)
    fits = fits and not plain_stream.is_one(stream)
    return fused_transforms(tensors, norms, rotation, backend) if fits else None


def head_sizes(stream: Any) -> Any:
    """Hkv and Dv, or None if there are no slots."""
    if stream.ndim <= 2:
        return None
    return tuple(stream.shape[1:3] if handles.has_slots(stream) else stream.shape[4:6])


def _read(stream: Any) -> Any:
    """Returns depth_k, depth_v and the stream to go on with."""
    if plain_stream.is_one(stream):
        return *plain_stream.slots(stream), stream
    if torch.compiler.is_compiling():  # which cannot know their shapes
        return torch.compiler.disable(operators.read)(stream)
    return operators.read(stream)


def _spelt_out(
    stream: Any, call: MoDACall, first_token: int | None, q_by: Transform, k_by: Transform
) -> tuple[MoDACall, Any]:
    """The call with its slots as ordinary tensors, and the stream to go on with."""
    if q_by is not UNCHANGED:
        call = call._replace(q=transformed(call.q, q_by), k=transformed(call.k, k_by))
    if head_sizes(stream) is None:
        return call, stream
    (keys, values, stream), (batch, tokens, _, dim) = _read(stream), call.q.shape
    if first_token is not None:
        keys, values = (x.narrow(1, first_token, tokens) for x in (keys, values))
    needed = (batch, tokens, keys.shape[2], call.k.shape[2])
    for name, x, size in (("keys", keys, dim), ("values", values, call.v.shape[3])):
        arguments.shape(f"the stream's {name}", x, ("B", "T", "L", "Hkv", "D"), (*needed, size))
    return call._replace(depth_k=keys, depth_v=values, current_depth=keys.shape[2]), stream


def _backend(
    stream: Tensor, call: MoDACall, request: str, first_token: int | None = None
) -> MoDABackend:
    if not handles.has_slots(stream):
        shown, _ = _spelt_out(stream, call, first_token, UNCHANGED, UNCHANGED)
        return moda.REGISTRY.select(shown, request)
    _check_dtype(stream, call.q)
    # Backends choose by metadata alone, so they are shown a stand-in for a full stream.
    (batch, tokens, _, dim), (_, _, heads, v_dim) = call.q.shape, call.v.shape
    size = (batch, tokens, capacity := stream.shape[0], heads)
    depth_k = stream.as_strided((*size, dim), (0,) * 5)
    depth_v = depth_k if dim == v_dim else stream.as_strided((*size, v_dim), (0,) * 5)
    shown = call._replace(depth_k=depth_k, depth_v=depth_v, current_depth=capacity)
    # A few slots cost about the same on every backend, so the sequence part alone decides.
    return moda.REGISTRY.select(shown, request, call if capacity <= FEW_SLOTS else shown)


def _under_no_grad() -> bool:
    """A layer that only reads must not detach the slots there. A checkpoint's forward differs: it
    turns forward-mode differentiation off too, and its backward needs the new stream.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return bool(private.forward_ad_enabled()) or torch.is_inference_mode_enabled()


def _attend(
    stream: Tensor, call: MoDACall, backend: MoDABackend, is_packed: bool,
    first_token: int | None = None, append: bool = False, q_by: Transform = UNCHANGED,
    k_by: Transform = UNCHANGED,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, tokens, _, dim), (_, keys, heads, v_dim) = call.q.shape, call.v.shape
    if depth_share.is_recording():
        if first_token is not None:
            raise ValueError("attention cannot be observed under context parallelism")
        with torch.no_grad():
            depth_share.observe(_spelt_out(stream, call, None, q_by, k_by)[0], is_packed)

    call = checks.seeded(call)
    # The attention's backward can add a slot's gradient to dk and dv only if they match.
    at_once = append and (keys == tokens or not call.needs_grad)
    is_stream_work = handles.has_slots(stream) or (at_once and handles.is_empty(stream))
    if is_stream_work and backend.name == "triton" and q_by is UNCHANGED and first_token is None:
        if not is_packed and (decoded := decoding.attend(stream, call, append)) is not None:
            return decoded
    if is_stream_work and backend._passes is not None:
        choice = Choice(backend.name, first_token, at_once, q_by.weight, q_by.eps)
        shape = SlotShape(batch, tokens, heads, dim, v_dim)
        out, _, renewed, *_ = _ATTEND(operators.stream_of(stream), shape, choice, k_by, call)
        stream = renewed if at_once or (stream.requires_grad and not _under_no_grad()) else stream
    else:  # With no slots, a plain stream, or a user's own backend.
        (call, stream), at_once = _spelt_out(stream, call, first_token, q_by, k_by), False
        out, _ = backend.run(call)
    if append and not at_once:
        stream = DepthStream.append(stream, call.k[:, keys - tokens :], call.v[:, keys - tokens :])
    return out.squeeze(0) if is_packed else out, stream

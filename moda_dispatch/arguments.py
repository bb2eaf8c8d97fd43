"""Checks on single arguments, shared by every operator."""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moda_backends.core import autocast, private
from moda_backends.core.tensors import valid_offsets

_INDEX_DTYPES = (torch.int32, torch.int64)
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def tensor(name: str, value: Any, layout: tuple[str, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if value.ndim != len(layout):
        raise ValueError(f"{name} must be [{', '.join(layout)}], got shape {list(value.shape)}")


def local_tensor(name: str, value: Any, layout: tuple[str, ...]) -> None:
    tensor(name, value, layout)
    if type(value) is not Tensor and hasattr(value, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor. If it is sharded by heads, pass {name}.to_local(), and wrap the "
            "output with DTensor.from_local: heads never meet, so no slot has to move."
        )


def shape(name: str, value: Tensor, layout: tuple[str, ...], expected: tuple[int, ...]) -> None:
    if value.shape != expected:
        raise ValueError(
            f"{name} must be [{', '.join(layout)}] = {list(expected)} to match the other inputs, "
            f"got {list(value.shape)}"
        )


def same_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} must be on {device} like the first input, got {value.device}")


def floating(name: str, value: Tensor) -> None:
    if not value.dtype.is_floating_point:
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")


def differentiable_lse(name: str, lse: Tensor, out: Tensor) -> None:
    """Part of the gradients of q and k goes through the lse, by which its `out` is weighted."""
    if not (torch.is_grad_enabled() and out.requires_grad):
        return
    # flash-attn 2 and 3 take a gradient for their lse, and then drop it.
    kernel = None if torch.compiler.is_compiling() else private.function_behind(lse)
    is_dropped = kernel is not None and kernel.__module__.endswith("flash_attn_interface")
    if is_dropped or not lse.requires_grad:
        raise ValueError(
            f"{name} passes no gradient back, so those of q and k would be wrong. Train with a "
            "kernel whose lse does, such as moda_attention, FlexAttention or flash-attn 4, or use "
            "torch.no_grad(). If neither q nor k needs one, pass lse.detach().requires_grad_()."
        )


def per_head(name: str, value: Tensor, axis: str, q: Tensor) -> None:
    """A floating-point number for each head of q, which is [..., heads, size]."""
    local_tensor(name, value, (axis,))
    shape(name, value, (axis,), (q.shape[-2],))
    floating(name, value)
    same_device(name, value, q.device)


def common_dtype(tensors: dict[str, Tensor]) -> torch.dtype | None:
    """Checks that the tensors agree in device and dtype; returns the dtype autocast wants, if any.

    Like PyTorch's own operators, autocast leaves float64 alone.
    """
    first_name, first = next(iter(tensors.items()))
    floating(first_name, first)
    device, dtype = first.device, first.dtype
    cast = autocast.dtype(device) if dtype is not torch.float64 else None
    for name, value in tensors.items():
        if value is first or (value.dtype is dtype and value.device == device):
            continue
        floating(name, value)
        same_device(name, value, device)
        if cast is None or value.dtype is torch.float64:
            raise TypeError(
                f"{name} must have {first_name}'s dtype {first.dtype}, got {value.dtype}: "
                "cast the inputs to one dtype, or call under torch.autocast"
            )
    return cast


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    kind = type(value)
    # By name, which spares importing NumPy. Its version 1 has the underscore.
    if kind.__module__ != "numpy" or kind.__name__ not in ("bool", "bool_"):
        raise TypeError(f"{name} must be True or False, got {kind.__name__}")
    return bool(value)


def integer(name: str, value: Any, least: int) -> int:
    if type(value) is int and value >= least:
        return value
    if not isinstance(value, (int, torch.SymInt)) and isinstance(value, numbers.Integral):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return value  # type: ignore[return-value]


def slot_layers(value: Any, layers: int) -> list[int] | None:
    """Checks the indices of the layers that write slots, and returns them as a sorted list."""
    if value is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, (list, tuple, range, set, frozenset)):
        raise TypeError(f"slot_layers must be a list of layers' indices, or None; got {value!r}")
    indices = sorted(integer("each of slot_layers", index, 0) for index in value)
    if indices and indices[-1] >= layers:
        raise ValueError(f"slot_layers has {indices[-1]}, but the layers are 0 to {layers - 1}")
    if repeated := [index for index in indices if indices.count(index) > 1]:
        raise ValueError(f"slot_layers has {repeated[0]} more than once")
    return indices


def finite(name: str, value: Any, dtype: torch.dtype = torch.float32) -> float:
    """A number for arithmetic on tensors of `dtype`, which is in float32 unless they are wider."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got a number too large for a float") from None
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if dtype is not torch.float64 and not -_LARGEST_FLOAT32 <= number <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, got {number}")
    return number


def positive(name: str, value: Any) -> float:
    if (number := finite(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def chance(name: str, value: Any) -> float:
    if type(value) is float and 0 <= value <= 1:
        return value
    if not 0 <= (number := finite(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return number


def bias(name: str, value: Any) -> float:
    """For logits, so -inf is allowed: it hides them."""
    return -math.inf if value == -math.inf else finite(name, value)


def optional(name: str, value: Any, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__} or None, got {type(value).__name__}")


def indices(name: str, value: Any, *axes: str) -> None:
    tensor(name, value, axes)
    if value.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {value.dtype}")


def reading_values(name: str, schema: str, check: Callable[..., None]) -> Callable[..., Tensor]:
    """Makes `check(x, *rest)` return x, and work in a compiled graph. `schema` describes the rest.

    A graph cannot branch on values, but it can call an operator that does. That returns a copy of
    x, and the graph drops it unless the copy is used.
    """

    def copy(x: Tensor, *rest: Any) -> Tensor:
        check(x, *rest)
        return x.clone()

    path, schema = f"moda_dispatch::check_{name}", f"(Tensor x, {schema}) -> Tensor"
    tags = (torch.Tag.cudagraph_unsafe,)
    operator = torch.library.custom_op(path, copy, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(lambda x, *_: torch.empty_like(x))

    def checked(x: Tensor, *rest: Any) -> Any:
        if torch.compiler.is_compiling():  # An exported program must run without our operators.
            return x if private.is_exporting() else operator(x, *rest)
        check(x, *rest)
        return x

    return checked


def sent(value: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, with no wait. The caller may then change theirs, even if pinned."""
    return value if device.type == "cpu" else value.clone().to(device, non_blocking=True)


def offsets(
    name: str, value: Tensor, total: int, longest: tuple[str, int | None], device: torch.device
) -> Tensor:
    """Returns int32 offsets on `device` that start at 0, never fall and stay within `total`.

    Offsets on the CPU are refused unless they are such. Reading any others would wait for their
    device, so they are forced into that form instead.
    """
    checked = unread_offsets(name, value, total, device, longest)
    was_read = value.is_cpu and not private.is_exporting()
    return checked if was_read else valid_offsets(value, total).to(device, torch.int32)


def unread_offsets(
    name: str,
    value: Tensor,
    total: int,
    device: torch.device,
    longest: tuple[str, int | None] = ("", None),
) -> Tensor:
    """Like `offsets`, but leaves those on a GPU as they are."""
    indices(name, value, "N + 1")
    if value.shape[0] == 0:
        raise ValueError(f"{name} must hold at least its leading 0, got an empty tensor")
    if total >= 2**31:
        raise ValueError(f"{name} can describe up to 2^31 - 1 tokens, got a tensor of {total}")
    limit_name, limit = longest
    if limit is not None:
        limit = integer(limit_name, limit, 0)
    if value.is_cpu:
        value = _checked_offsets(value, name, total, limit_name, limit)
        value = value.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        return value.to(device, non_blocking=True)
    same_device(name, value, device)
    return value


def _check_offsets(
    value: Tensor, name: str, total: int, limit_name: str, limit: int | None
) -> None:
    values = value.tolist()
    if values[0] != 0:
        raise ValueError(f"{name} must start at 0, got {values[0]}")
    for index, (begin, end) in enumerate(itertools.pairwise(values)):
        if end < begin:
            raise ValueError(f"{name} must never fall, got {begin} then {end} at index {index + 1}")
        if limit is not None and end - begin > limit:
            raise ValueError(
                f"{limit_name} must cover every sequence, got {limit} "
                f"but sequence {index} has {end - begin} tokens"
            )
    if values[-1] > total:
        raise ValueError(f"{name} must end within the {total} packed tokens, got {values[-1]}")


_checked_offsets = reading_values(
    "offsets", "str name, SymInt total, str limit_name, SymInt? limit", _check_offsets
)

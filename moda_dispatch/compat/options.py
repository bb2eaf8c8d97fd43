"""Refuses the originals' options that we lack, and accepts arguments by their other names."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_HINTS = {
    "cu_seqlens": "moda_attention_varlen takes packed sequences",
    "gv": "only keys can be gated",
    "head_first": "transpose the inputs to [B, T, H, ...]",
    "out": "use the returned output",
    "return_intermediate_states": "chunks' states are not kept",
    "return_varlen_states": "gla_attention returns a state for each packed sequence",
    "reverse": "flip each sequence in time, and the output back",
}


def _hint(name: str) -> str:
    return f"; {_HINTS[name]}" if name in _HINTS else ""


def require_none(**unsupported: Any) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise ValueError(f"{name} must be None, got {type(value).__name__}{_hint(name)}")


def require_false(**unsupported: Any) -> None:
    for name, value in unsupported.items():
        if value:
            raise ValueError(f"{name} must be False{_hint(name)}")


def also_named(name: str, other: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Lets callers pass the argument `name` by the keyword `other`."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> T:
            if other in kwargs:
                if name in kwargs:
                    raise TypeError(f"give {name} or {other}, not both")
                kwargs[name] = kwargs.pop(other)
            return function(*args, **kwargs)

        return renaming

    return decorate

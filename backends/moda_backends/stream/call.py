"""What the stream's operators and kernels are given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core.wiring import Differentiable, Grads


class Stream(NamedTuple):
    """A handle, and what autograd hides from the operator that takes it."""

    handle: Differentiable
    grad_enabled: bool
    requires_grad: bool


class Transform(NamedTuple):
    """What a key goes through on its way into a slot, as in a `NormRopeCall`."""

    weight: Differentiable | None
    cos: Tensor | None
    sin: Tensor | None
    eps: float

    @property
    def does_nothing(self) -> bool:
        return self.weight is None and self.cos is None


UNCHANGED = Transform(None, None, None, 0.0)


class Slot(NamedTuple):
    """[B, T, Hkv, D] each. If `stacked`, k is both, [B, T, 2, Hkv, D], and so is its gradient."""

    k: Differentiable
    v: Differentiable | None
    stacked: bool = False

    def halves(self) -> tuple[Tensor, Tensor]:
        k, v = self.k.unbind(2) if self.v is None else (self.k, self.v)
        return k, v


class SlotShape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    dim: int
    dtype: torch.dtype
    stacked: bool

    def empty_grads(self, like: Tensor) -> tuple[Grads, Tensor, Tensor]:
        """For a `Slot`'s fields, on the device of `like`. Then the same memory as dk and dv."""
        batch, tokens, heads, dim, dtype, stacked = self
        if stacked:
            both = like.new_empty((batch, tokens, 2, heads, dim), dtype=dtype)
            return {"k": both}, both.select(2, 0), both.select(2, 1)
        dk, dv = (like.new_empty((batch, tokens, heads, dim), dtype=dtype) for _ in "kv")
        return {"k": dk, "v": dv}, dk, dv


class QueryNorm(NamedTuple):
    """When an attention writes a slot, q takes its key's rotation, after a norm of its own."""

    q_weight: Differentiable | None
    q_eps: float


class Pair(NamedTuple):
    """Something of keys, and the same of values."""

    k: Any
    v: Any


class Choice(NamedTuple):
    backend: str
    first_token: int
    writes: bool  # whether the call's k and v, once transformed, also become a slot


class Ledger(NamedTuple):
    """The first `entries` of a ledger, whose tensors `moda.call.Entry` describes."""

    vectors: Tensor
    coefficients: Tensor
    entries: int
    width: int
    scale: float

"""What the stream's operators and kernels are given."""

from typing import Any, NamedTuple

from torch import Tensor

from moda_backends.core.wiring import Differentiable
from moda_backends.moda.eight_bit import shared_width


class Stream(NamedTuple):
    """A handle, and two facts that an operator cannot see once autograd has called it."""

    handle: Differentiable
    grad_enabled: bool
    requires_grad: bool


class SlotShape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    dim: int
    v_dim: int

    @property
    def width(self) -> int:
        return shared_width(self.dim, self.v_dim)

    def empty(self, like: Tensor) -> "Pair":
        return Pair(like.new_empty(self[:4]), like.new_empty((*self[:3], self.v_dim)))


class Pair(NamedTuple):
    """A slot's keys and its values, or their gradients."""

    k: Any
    v: Any


NEITHER = Pair(None, None)


class Slot(NamedTuple):
    """[B, T, Hkv, D] and [B, T, Hkv, Dv]. If `stacked`, k has both, as [B, T, 2, Hkv, D]."""

    k: Differentiable
    v: Differentiable | None
    stacked: bool


class Transform(NamedTuple):
    """The norm and rotation that a key gets on its way into a slot, as in a `NormRopeCall`."""

    weight: Differentiable | None
    cos: Tensor | None
    sin: Tensor | None
    eps: float

    @property
    def does_nothing(self) -> bool:
        return self.weight is None and self.cos is None


UNCHANGED = Transform(None, None, None, 0.0)


class Choice(NamedTuple):
    """How to attend. q gets the `Transform`'s rotation, after a norm with a weight of its own."""

    backend: str
    first_token: int | None  # of the stream's, if the queries are only a run of them
    appends: bool  # whether the queries' own keys and values, the last of k and v, become a slot
    q_weight: Differentiable | None
    q_eps: float

    def for_q(self, by: Transform) -> Transform:
        return Transform(self.q_weight, by.cos, by.sin, self.q_eps)


class Ledger(NamedTuple):
    """The first `entries` of a ledger, whose tensors `moda.call.Entry` describes."""

    vectors: Tensor
    coefficients: Tensor
    entries: int
    width: int
    scale: float

"""What a backend of gated linear attention is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from moda_backends.core.tensors import wide_dtype
from moda_backends.core.wiring import Differentiable


class GLACall(NamedTuple):
    """A validated call of gated linear attention.

    Packed sequences are a batch of one, with int32 offsets that start at 0, never fall and stay
    within the tensors. There is a state for each of N sequences, or for each sample. Hk is H,
    except for a backend that `supports` a `group`.
    """

    q: Differentiable  # [B, T, Hk, K]
    k: Differentiable  # [B, T, Hk, K]
    v: Differentiable  # [B, T, H, V]
    g: Differentiable | None  # [B, T, H, K] or [B, T, H], in a dtype of its own
    initial_state: Differentiable | None  # [N, H, K, V], in `state_dtype`
    cu_seqlens: Tensor | None  # [N + 1]
    scale: float
    return_state: bool

    @staticmethod
    def newer_options() -> tuple[str, ...]:
        """The names for `Backend.supports`. Each is None in a call that does not use it."""
        return ("group",)

    @property
    def group(self) -> int | None:
        """How many neighbouring heads of v share a head of q and k, if any do."""
        heads, key_heads = self.v.shape[2], self.q.shape[2]
        return None if heads == key_heads else heads // key_heads

    @property
    def per_channel(self) -> bool:
        return self.g is not None and self.g.ndim == 4

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def is_step(self) -> bool:
        """Whether there is no more than a token for each sequence, on average, as in decoding."""
        return self.q.shape[1] <= (1 if self.cu_seqlens is None else self.sequences)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3])

    @property
    def state_dtype(self) -> torch.dtype:
        return wide_dtype(self.q.dtype)

    def flops(self, backward: bool) -> int:
        """Of the recurrence, which adds to the state and then reads it. Chunks do somewhat more."""
        return 4 * self.v.numel() * self.q.shape[3] * (2 if backward else 1)

    def empty_state(self) -> Tensor:
        """It has no elements unless the call has `return_state`."""
        shape = self.state_shape if self.return_state else (0,)
        return self.v.new_empty(shape, dtype=self.state_dtype)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        return self.v.new_empty(self.v.shape), self.empty_state()

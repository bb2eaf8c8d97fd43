"""What the dispatcher and a backend say to each other."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Call = TypeVar("Call")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Backend(Generic[Call, Result]):
    """One way to run an operator.

    `objections(call)` yields a reason for everything in a valid call that `run(call)` cannot
    serve. It reads metadata only, so that it never waits for the device.
    """

    name: str
    run: Callable[[Call], Result]
    objections: Callable[[Call], Iterable[str]]


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums of this dtype are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def valid_offsets(offsets: Tensor, total: int) -> Tensor:
    """Forces offsets to start at 0, never fall and stay within `total`, without reading them."""
    return torch.nn.functional.pad(offsets[1:].clamp(0, total).cummax(0).values, (1, 0))


class MoDACall(NamedTuple):
    """A validated MoDA call with its defaults filled in.

    Packed sequences arrive as a batch of one, with int32 offsets that start at 0, never fall and
    stay within the tensors. `kv_start` and `kv_end` are unchecked: clamp them to [0, Tk].
    """

    q: Tensor  # [B, Tq, Hq, D]
    k: Tensor  # [B, Tk, Hkv, D]
    v: Tensor  # [B, Tk, Hkv, Dv]
    depth_k: Tensor | None  # [B, Tq, L, Hkv, D]
    depth_v: Tensor | None  # [B, Tq, L, Hkv, Dv]
    depth_bias: Tensor | None  # [Hq]
    cu_seqlens_q: Tensor | None  # [N + 1]
    cu_seqlens_k: Tensor | None  # [N + 1]
    kv_start: Tensor | None  # [B]
    kv_end: Tensor | None  # [B]
    current_depth: int  # 0 when there are no depth tensors
    scale: float  # positive
    causal: bool
    window: int | None
    depth_chunk: int
    return_lse: bool

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        batch, tokens, heads, _ = self.q.shape
        return (batch, heads, tokens)

    @property
    def lse_dtype(self) -> torch.dtype:
        return wide_dtype(self.q.dtype)

    @property
    def needs_grad(self) -> bool:
        inputs = (self.q, self.k, self.v, self.depth_k, self.depth_v, self.depth_bias)
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees behind and ahead of its own position."""
        behind = self.q.shape[1] + self.k.shape[1]
        if self.window is not None:
            behind = min(behind, self.window - 1)
        return behind, 0 if self.causal else behind


# (out, lse). The lse may be None unless the call has `return_lse`.
MoDAResult = tuple[Tensor, Tensor | None]
MoDABackend = Backend[MoDACall, MoDAResult]


class HSTUCall(NamedTuple):
    """A validated HSTU call.

    Integer tensors on a GPU are unchecked: pass the offsets through `valid_offsets`, and clamp
    `num_targets` to [0, length].
    """

    q: Tensor  # [total_q, H, D]
    k: Tensor  # [total, H, D]
    v: Tensor  # [total, H, Dv]
    seq_offsets: Tensor  # [Z + 1]
    num_targets: Tensor | None  # [Z]
    alpha: float
    scaling_seq_len: int  # the output's divisor
    causal: bool
    max_attn_len: int  # 0 is no window
    contextual_seq_len: int
    min_full_attn_seq_len: int
    delta: int | None  # q holds only this many of each sequence's last tokens

    @property
    def sequences(self) -> int:
        return self.seq_offsets.shape[0] - 1

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:2], self.v.shape[2])

    @property
    def scale(self) -> float:
        return self.alpha

    @property
    def window(self) -> int:
        """`max_attn_len` as a plain limit on distances."""
        return self.max_attn_len or self.k.shape[0]


class GLACall(NamedTuple):
    """A validated call of gated linear attention.

    Packed sequences are a batch of one, with int32 offsets that start at 0, never fall and stay
    within the tensors. There is a state for each of N sequences, or for each sample.
    """

    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, H, V]
    g: Tensor | None  # [B, T, H, K] or [B, T, H], in a dtype of its own
    initial_state: Tensor | None  # [N, H, K, V], in `state_dtype`
    cu_seqlens: Tensor | None  # [N + 1]
    scale: float
    return_state: bool

    @property
    def per_channel(self) -> bool:
        return self.g is not None and self.g.ndim == 4

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.sequences, *self.q.shape[2:], self.v.shape[3])

    @property
    def state_dtype(self) -> torch.dtype:
        return wide_dtype(self.q.dtype)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        """(out, final state). The state has no elements unless the call has `return_state`."""
        shape = self.state_shape if self.return_state else (0,)
        return self.v.new_empty(self.v.shape), self.v.new_empty(shape, dtype=self.state_dtype)

"""What a backend of MoDA is given, and what it returns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import flops
from moda_backends.core.backend import Backend
from moda_backends.core.tensors import wide_dtype
from moda_backends.core.wiring import Differentiable


class MoDACall(NamedTuple):
    """A validated MoDA call with its defaults filled in.

    Packed sequences arrive as a batch of one, with int32 offsets that start at 0, never fall and
    stay within the tensors. `kv_start`, `kv_end` and `first_key` are unchecked: clamp them to
    [0, Tk]. A field with a default is an option that only a backend which `supports` it is given.

    With a `block_table`, k and v are [all pages, page size, Hkv, D], `kv_end` has each row's
    length, and there is no `cu_seqlens_k` and no backward. On a GPU, its entries are unchecked.
    """

    q: Differentiable  # [B, Tq, Hq, D]
    k: Differentiable  # [B, Tk, Hkv, D]
    v: Differentiable  # [B, Tk, Hkv, Dv]
    depth_k: Differentiable | None  # [B, Tq, L, Hkv, D]
    depth_v: Differentiable | None  # [B, Tq, L, Hkv, Dv]
    depth_bias: Differentiable | None  # [Hq]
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
    needs_grad: bool  # whether a backward may follow, even if only for a tensor that is not here
    softcap: float | None = None  # positive
    sinks: Differentiable | None = None  # [Hq]
    key_mask: Tensor | None = None  # [B, Tk], bool
    first_key: Tensor | None = None  # [B, Tq]
    block_table: Tensor | None = None  # [B or N, pages]
    partial_out: Differentiable | None = None  # shaped as out; only in a call with no keys
    partial_lse: Differentiable | None = None  # shaped and typed as lse; infinite if empty
    depth_gate: Differentiable | None = None  # [Hq]; never with `return_lse`
    dropout_p: float | None = None  # above 0, and at most 1
    dropout_seed: Tensor | None = None  # two int32 from PyTorch's generator, with a `dropout_p`

    @classmethod
    @functools.cache
    def newer_options(cls) -> tuple[str, ...]:
        """The names for `Backend.supports`. Each is None in a call that does not use it."""
        parts = {"partial_out": "partial", "partial_lse": "partial", "dropout_seed": "dropout_p"}
        return tuple(dict.fromkeys(parts.get(x, x) for x in cls._field_defaults))

    @property
    def partial(self) -> tuple[Tensor, Tensor] | None:
        if self.partial_out is None or self.partial_lse is None:
            return None
        return self.partial_out, self.partial_lse

    @property
    def keeps_gated(self) -> bool:
        """Whether our forwards return `Upstream`'s last two after out and lse."""
        return self.depth_gate is not None and self.needs_grad

    @property
    def k_total(self) -> int:
        """Tk, or the keys that a row of the block table has room for."""
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        return self.k.shape[1] * pages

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
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees behind and ahead of its own position."""
        behind = self.q.shape[1] + self.k_total
        if self.window is not None:
            behind = min(behind, self.window - 1)
        return behind, 0 if self.causal else behind

    def flops(self, backward: bool) -> int:
        batch, tokens, heads, dim = self.q.shape
        pairs = tokens * self.k_total
        if self.cu_seqlens_q is not None and self.cu_seqlens_k is not None:
            queries = flops.lengths(self.cu_seqlens_q, tokens)
            keys = flops.lengths(self.cu_seqlens_k, self.k.shape[1])
            pairs = sum(x * y for x, y in zip(queries, keys, strict=True))
        pairs += tokens * min(self.depth_chunk, tokens) * self.current_depth
        return batch * heads * pairs * flops.per_pair(dim, self.v.shape[3], backward)


# (out, lse). The lse may be None unless the call has `return_lse`.
MoDAResult = tuple[Tensor, Tensor | None]
MoDABackend = Backend[MoDACall, MoDAResult]


class Upstream(NamedTuple):
    """The forward's results and the gradients that arrived for them."""

    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None
    # With a gate, out is sequence + gate * shift, and the lse is still that of ungated MoDA.
    shift: Tensor | None = None
    sequence_lse: Tensor | None = None


class Entry(NamedTuple):
    """A layer's place in a ledger, which holds slot gradients as their two thin factors.

    A slot's key gradient is the sum, over a group's heads, of scale x dlogit x q, and its value
    gradient that of weight x dout.
    """

    vectors: Tensor  # [B, T, 2 x entries, Hq, D]: q, then dout
    coefficients: Tensor  # [B, T, entries x width, Hq, 2]: each slot's dlogit and weight
    place: int
    width: int


class DepthGrads(NamedTuple):
    """Buffers for the backward to fill, None where no gradient is wanted.

    Only the live slots are the backward's to write: the rest, and those for each head, are zero.
    An `entry` comes in place of `keys` and `values`. If the backward ends up with dq in two parts,
    it may put one in `more_dq`, for a caller that is about to pass over dq anyway.
    """

    keys: Tensor | None
    values: Tensor | None
    bias: Tensor | None
    entry: Entry | None = None
    more_dq: list[Tensor] | None = None
    sinks: Tensor | None = None
    gate: Tensor | None = None


class Passes(NamedTuple):
    """A backend outside autograd. They return fresh contiguous `all_results` and (dq, dk, dv)."""

    forward: Callable[[MoDACall], tuple[Tensor, ...]]
    backward: Callable[[MoDACall, Upstream, DepthGrads], tuple[Tensor, Tensor, Tensor]]
    depth_kernel: bool = False  # which can write an `Entry` and read slots in 8 bits
    all_ours: bool = False  # whether it launches no kernel but through `launch_cache.start`


def empty_results(call: MoDACall) -> tuple[Tensor, Tensor]:
    return call.q.new_empty(call.out_shape), call.q.new_empty(call.lse_shape, dtype=call.lse_dtype)


def all_results(call: MoDACall) -> tuple[Tensor, ...]:
    """Room for out and lse, and for what a gate's backward needs."""
    return *empty_results(call), *(empty_results(call) if call.keeps_gated else ())


def empty_grads(call: MoDACall) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def refuse_backward(call: MoDACall) -> None:
    """A traced program can be run with other inputs than it was shown."""
    if call.block_table is not None:
        raise ValueError("block_table has no backward: call under torch.no_grad()")
    if call.depth_gate is not None and not call.needs_grad:
        raise RuntimeError(
            "a call with depth_gate that was traced with no gradient has no backward"
        )


def per_head_grads(call: MoDACall) -> dict[str, Tensor]:
    """Zeros for the gradients of those of its three [Hq] tensors that the call has."""
    given = {"depth_bias": call.depth_bias, "sinks": call.sinks, "depth_gate": call.depth_gate}
    return {name: torch.zeros_like(x) for name, x in given.items() if x is not None}


def depth_grads(
    per_head: dict[str, Tensor], keys: Tensor | None, values: Tensor | None,
    entry: Entry | None = None,
) -> DepthGrads:  # fmt: skip
    bias, sinks, gate = map(per_head.get, ("depth_bias", "sinks", "depth_gate"))
    return DepthGrads(keys, values, bias, entry, None, sinks, gate)


def without_depth(call: MoDACall) -> MoDACall:
    return call._replace(
        depth_k=None, depth_v=None, depth_bias=None, depth_gate=None, current_depth=0
    )


def sequence_count(call: Any) -> int:
    return 0 if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def typical_keys(call: MoDACall) -> int:
    """The length of a causal sequence whose queries have as much to do as this call's."""
    sharing = 1 if call.cu_seqlens_k is None else max(sequence_count(call), 1)
    return min(call.k_total // sharing, 2 * sum(call.reach))

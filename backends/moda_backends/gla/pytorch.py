"""Gated linear attention in chunks: a state carries between them, and products work within them.

Every decay is the exponential of a sum of gates, never of a difference of sums, so gates of any
size are exact. Within a chunk, that takes one product for each level of a binary tree: the pairs
that straddle a block's middle decay up to it, and then on from it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moda_backends.core.tensors import ceil_div, power_of_two
from moda_backends.gla.call import GLACall

LONGEST_CHUNK = 64


def _sum_before(x: Tensor) -> Tensor:
    return F.pad(x[..., :-1, :], (0, 0, 1, 0)).cumsum(-2)


def _sum_after(x: Tensor) -> Tensor:
    return _sum_before(x.flip(-2)).flip(-2)


class _Packing(NamedTuple):
    """Each sequence starts a chunk, and has at least one."""

    place: Tensor  # [T], each token's row among the chunks
    used: Tensor  # [T]
    first: Tensor  # [N + 1], each sequence's first chunk, and then that of the unused rows
    owner: Tensor  # [chunks]


def _packing(offsets: Tensor, tokens: int, size: int) -> _Packing:
    offsets, device = offsets.long(), offsets.device
    first = offsets // size + torch.arange(len(offsets), device=device)
    token = torch.arange(tokens, device=device)
    sequence = torch.searchsorted(offsets, token, right=True) - 1
    chunk = torch.arange(tokens // size + len(offsets), device=device)
    place = first[sequence] * size + token - offsets[sequence]
    return _Packing(
        place, token < offsets[-1], first, torch.searchsorted(first, chunk, right=True) - 1
    )


class _Problem:
    """A call in working layout, [chunks, B, H, size, D], padded with zeros. q is scaled."""

    def __init__(self, call: GLACall) -> None:
        self.call, self.packing = call, None
        batch, tokens, heads, _ = call.v.shape
        typical = ceil_div(batch * tokens, max(call.sequences, 1))
        self.size = min(LONGEST_CHUNK, power_of_two(max(typical, 1)))
        self.chunks = ceil_div(tokens, self.size)
        if call.cu_seqlens is not None:
            self.packing = _packing(call.cu_seqlens, tokens, self.size)
            self.chunks = len(self.packing.owner)
        self.q, self.k, self.v = (self.chunked(x) for x in (call.q, call.k, call.v))
        if call.group is not None:
            self.q, self.k = (x.repeat_interleave(call.group, 2) for x in (self.q, self.k))
        self.q = self.q * call.scale
        g = call.q.new_zeros(batch, tokens, heads) if call.g is None else call.g
        self.g = self.chunked(g if call.per_channel else g[..., None])
        self.into, self.out_of = self.g.cumsum(-2).exp(), _sum_after(self.g).exp()
        self.decay = self.into[..., -1, :, None]

    def chunked(self, x: Tensor) -> Tensor:
        x = x.to(self.call.state_dtype)
        rows = x.new_zeros(x.shape[0], self.chunks * self.size, *x.shape[2:])
        if self.packing is None:
            rows[:, : x.shape[1]] = x
        else:
            rows[:, self.packing.place] = x.where(self.packing.used[:, None, None], 0)
        return rearrange(rows, "b (n c) h d -> n b h c d", c=self.size).contiguous()

    def result(self, x: Tensor, like: Tensor) -> Tensor:
        rows = rearrange(x, "n b h c d -> b (n c) h d")
        rows = rows[:, : like.shape[1]] if self.packing is None else rows[:, self.packing.place]
        return like.new_empty(like.shape).copy_(rows.view(like.shape))

    def scan(self, writes: Tensor, start: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """Returns the state that each chunk meets, and each sequence's last state."""
        shape, packing = self.call.state_shape, self.packing
        state = writes.new_zeros(shape) if start is None else start.clone()
        met, order = torch.empty_like(writes), range(self.chunks)[:: -1 if reverse else 1]
        if packing is not None:
            owner = packing.owner
            starts = F.pad(state, (0, 0) * 3 + (0, 1))[owner, None]
            before = owner.roll(-1 if reverse else 1)
            is_start, state = owner != before, starts[order[0]]
        for chunk in order:
            met[chunk] = state if packing is None else starts[chunk].where(is_start[chunk], state)
            state = writes[chunk].addcmul_(met[chunk], self.decay[chunk])
        if packing is not None:
            state = writes[packing.first[:-1] if reverse else packing.first[1:] - 1, 0]
        return met, state.clone(memory_format=torch.contiguous_format)

    def states(self) -> tuple[Tensor, Tensor]:
        return self.scan((self.k * self.out_of).mT @ self.v, self.call.initial_state, False)

    def levels(self) -> Iterator["_Level"]:
        for level in range(self.size.bit_length() - 1):
            yield _Level(self, 1 << level)


class _Level:
    """The pairs of a key in one half of a block and a query in the half after it."""

    def __init__(self, problem: _Problem, half: int) -> None:
        self.half = half
        self.into = self.late(problem.g).cumsum(-2).exp()
        self.out_of = _sum_after(self.early(problem.g)).exp()
        self.q, self.k = self.late(problem.q) * self.into, self.early(problem.k) * self.out_of
        self.weights = self.q @ self.k.mT

    def _halves(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -2, (x.shape[-2] // (2 * self.half), 2, self.half))

    def early(self, x: Tensor) -> Tensor:
        return self._halves(x).select(-3, 0)

    def late(self, x: Tensor) -> Tensor:
        return self._halves(x).select(-3, 1)


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def forward(call: GLACall) -> list[Tensor]:
    problem = _Problem(call)
    q, k, v = problem.q, problem.k, problem.v
    states, final = problem.states()
    out = (q * problem.into) @ states + _dots(q, k) * v
    for level in problem.levels():
        level.late(out).add_(level.weights @ level.early(v))
    return [problem.result(out, call.v), final if call.return_state else final.new_empty(0)]


def backward(call: GLACall, dout: Tensor, dfinal: Tensor | None) -> dict[str, Tensor]:
    problem = _Problem(call)
    q, k, v, dout = problem.q, problem.k, problem.v, problem.chunked(dout)
    states, _ = problem.states()
    dfinal = dfinal if call.return_state else None
    dstates, dinitial = problem.scan((q * problem.into).mT @ dout, dfinal, True)

    def by_gate(left: Tensor, right: Tensor) -> Tensor:
        return left * right if call.per_channel else _dots(left, right)

    def from_here(x: Tensor) -> Tensor:
        return x + _sum_after(x)

    dq, dk = (dout @ states.mT) * problem.into, (v @ dstates.mT) * problem.out_of
    dg = by_gate(_dots(states, dstates).mT, problem.decay.mT)
    dg = dg + from_here(by_gate(q, dq)) + _sum_before(by_gate(k, dk))
    dv = (k * problem.out_of) @ dstates + _dots(q, k) * dout
    dq, dk = dq.addcmul_(_dots(dout, v), k), dk.addcmul_(_dots(dout, v), q)
    for level in problem.levels():
        early, late = level.early, level.late
        dweights = late(dout) @ early(v).mT
        dqueries, dkeys = dweights @ level.k, dweights.mT @ level.q
        late(dq).addcmul_(dqueries, level.into)
        early(dk).addcmul_(dkeys, level.out_of)
        early(dv).add_(level.weights.mT @ late(dout))
        late(dg).add_(from_here(by_gate(level.q, dqueries)))
        early(dg).add_(_sum_before(by_gate(level.k, dkeys)))

    if call.group is not None:
        dq, dk = (torch.unflatten(x, 2, (-1, call.group)).sum(3) for x in (dq, dk))
    chunked = {"q": dq * call.scale, "k": dk, "v": dv} | ({} if call.g is None else {"g": dg})
    grads = {name: problem.result(grad, getattr(call, name)) for name, grad in chunked.items()}
    return grads | {"initial_state": dinitial}

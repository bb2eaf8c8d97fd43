"""HSTU attention over chunks of the packed queries, each against only the keys that it can see."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.core.tensors import (
    CPU_LOGITS,
    GPU_LOGITS,
    is_capturing,
    valid_offsets,
    wide_dtype,
)
from moda_backends.hstu.call import HSTUCall

# Rows of different sequences waste their products with each other's keys.
CPU_ROWS, GPU_ROWS = 128, 1024


class _Sight(NamedTuple):
    """Query i sees the packed keys in [low[i], high[i]), and key own[i], which is -1 for none."""

    low: Tensor
    high: Tensor
    own: Tensor


def _sight(call: HSTUCall, offsets: Tensor) -> _Sight:
    q_offsets = offsets
    if call.delta is not None:
        q_offsets = torch.arange(len(offsets), device=offsets.device) * call.delta
    query = torch.arange(call.q.shape[0], device=offsets.device)
    sequence = torch.searchsorted(q_offsets, query, right=True) - 1
    following = (sequence + 1).clamp(max=call.sequences)
    begin = offsets[sequence]
    length = offsets[following] - begin
    index = query - q_offsets[following] + length
    exists = (index >= 0) & (index < length)

    end = length
    if call.num_targets is not None:
        end = (length - F.pad(call.num_targets, (0, 1))[sequence].clamp(min=0)).clamp(min=0)
    # Context that runs into the targets leaves only the diagonal, as if all were targets.
    context = torch.where(end < call.contextual_seq_len, 0, call.contextual_seq_len)
    end = torch.where(end < call.contextual_seq_len, 0, end)

    position = index.clamp(context - 1, end)
    reach = torch.full_like(length, call.window)
    if call.min_full_attn_seq_len:
        reach = torch.where(position >= end - call.min_full_attn_seq_len, length, reach)
    low = torch.where(position - reach >= context, position - reach, 0)
    high = index + 1
    if not call.causal:
        high = torch.where(position + reach < end, position + reach + 1, length)
    high = torch.where(index < context, torch.maximum(high, end), high)
    high = torch.where(index >= end, end, high)
    return _Sight(begin + low * exists, begin + high * exists, (begin + index).where(exists, -1))


def _chunks(call: HSTUCall, sight: _Sight) -> Iterator[tuple[slice, slice]]:
    """Yields runs of queries, each with a run that holds all the keys that they see."""
    queries, heads, _ = call.q.shape
    most_rows, budget = (CPU_ROWS, CPU_LOGITS) if call.q.is_cpu else (GPU_ROWS, GPU_LOGITS)
    # Reading the bounds waits for a GPU, which a graph cannot; there, a chunk meets every key.
    if is_capturing(call.q):
        low, high = (torch.full((queries,), key, device="cpu") for key in (0, call.k.shape[0]))
    else:
        low, high = torch.stack((sight.low, torch.maximum(sight.high, sight.own + 1))).cpu()
    start = 0
    while start < queries:
        rows = most_rows
        while True:
            run = slice(start, min(start + rows, queries))
            first, last = int(low[run].min()), int(high[run].max())
            if rows == 1 or rows * heads * (last - first) <= budget:
                break
            rows //= 2
        yield run, slice(first, last)
        start = run.stop


class _Problem:
    """A call in working layout, [H, tokens, D], with zeros in the rows outside every sequence."""

    def __init__(self, call: HSTUCall) -> None:
        offsets = valid_offsets(call.seq_offsets.long(), len(call.k))
        self.call, self.sight = call, _sight(call, offsets)
        self.dtype = wide_dtype(call.q.dtype)
        is_key = torch.arange(call.k.shape[0], device=call.k.device) < offsets[-1]
        self.q = self.query_rows(call.q)
        self.k, self.v = self._working(call.k, is_key), self._working(call.v, is_key)

    def _working(self, tensor: Tensor, used: Tensor) -> Tensor:
        return tensor.to(self.dtype).where(used[:, None, None], 0).transpose(0, 1).contiguous()

    def query_rows(self, tensor: Tensor) -> Tensor:
        return self._working(tensor, self.sight.own >= 0)

    def tiles(self) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Yields (queries, keys, logits, which of them are hidden)."""
        for rows, keys in _chunks(self.call, self.sight):
            low, high, own = (x[rows, None] for x in self.sight)
            key = torch.arange(keys.start, keys.stop, device=own.device)
            logits = (self.q[:, rows] * self.call.alpha) @ self.k[:, keys].mT
            yield rows, keys, logits, ((key < low) | (key >= high)) & (key != own)

    def result(self, tensor: Tensor, factor: float) -> Tensor:
        tensor = tensor.mul_(factor / self.call.scaling_seq_len).transpose(0, 1)
        return self.call.q.new_empty(tensor.shape).copy_(tensor)


def forward(call: HSTUCall) -> list[Tensor]:
    problem = _Problem(call)
    out = problem.q.new_empty(*problem.q.shape[:2], call.v.shape[2])
    for rows, keys, logits, hidden in problem.tiles():
        out[:, rows] = F.silu(logits, inplace=True).masked_fill_(hidden, 0) @ problem.v[:, keys]
    return [problem.result(out, 1.0)]


def backward(call: HSTUCall, dout: Tensor) -> dict[str, Tensor]:
    problem = _Problem(call)
    q, k, v, dout = problem.q, problem.k, problem.v, problem.query_rows(dout)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, keys, logits, hidden in problem.tiles():
        dweights = dout[:, rows] @ v[:, keys].mT
        dlogits = torch.ops.aten.silu_backward(dweights, logits).masked_fill_(hidden, 0)
        dq[:, rows] = dlogits @ k[:, keys]
        dk[:, keys] += dlogits.mT @ q[:, rows]
        dv[:, keys] += F.silu(logits, inplace=True).masked_fill_(hidden, 0).mT @ dout[:, rows]
    dq, dk = problem.result(dq, call.alpha), problem.result(dk, call.alpha)
    return {"q": dq, "k": dk, "v": problem.result(dv, 1.0)}

"""MoDA over chunks of queries, recomputed in the backward so that memory is linear in T.

Logits are in base 2, because exp2 is several times faster than exp on a CPU.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moda_backends.core.tensors import CPU_LOGITS, GPU_LOGITS
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream, empty_grads, empty_results
from moda_backends.moda.pytorch import dropout
from moda_backends.moda.pytorch.pages import unpaged, without_spare_room
from moda_backends.moda.pytorch.visibility import is_static, visibility

LOG2_E = math.log2(math.e)
MIN_ROWS = 64  # below this a matrix product is inefficient


class _Chunk(NamedTuple):
    tokens: slice
    depth_chunk: int  # divides the number of tokens
    keys: slice  # no query sees a key outside these
    edges: tuple[slice, slice]  # every query sees every key between these


class _Scratch:
    """Memory that every chunk reuses: a CPU pays a page fault for each fresh page."""

    def __init__(self, like: Tensor) -> None:
        self._memory = like.new_empty(0)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        shape = (*left.shape[:-1], right.shape[-1])
        size = math.prod(shape)
        if size > len(self._memory):
            self._memory = self._memory.new_empty(size)
        return torch.matmul(left, right, out=self._memory[:size].view(shape))


class _Problem:
    """A call in working layout: [B, Hkv, tokens * G, D] for queries, [B, Hkv, Tk, D] for keys."""

    def __init__(self, call: MoDACall) -> None:
        self.call = call
        self.dtype = call.lse_dtype
        self.group = call.group
        self.visible = visibility(call, call.q.device)
        most_slots = min(call.depth_chunk, call.q.shape[1]) * call.current_depth
        self.k, self.v = self._keys(call.k, most_slots), self._keys(call.v, 0)
        self._logits = _Scratch(self.k)

    def _keys(self, tensor: Tensor, padding: int) -> Tensor:
        tensor = tensor.to(self.dtype)
        if self.visible.unused_keys is not None:
            tensor = tensor.masked_fill(self.visible.unused_keys[:, :, None, None], 0)
        return F.pad(tensor.transpose(1, 2), (0, 0, 0, padding)).contiguous()

    def _tokens(self, tensor: Tensor, chunk: _Chunk) -> Tensor:
        tensor = tensor[:, chunk.tokens].to(self.dtype)
        if self.visible.unused_queries is None:
            return tensor
        unused = self.visible.unused_queries[chunk.tokens]
        return tensor.masked_fill(unused.view(-1, *[1] * (tensor.ndim - 2)), 0)

    def rows(self, tensor: Tensor, chunk: _Chunk) -> Tensor:
        return rearrange(self._tokens(tensor, chunk), "b t (h g) d -> b h (t g) d", g=self.group)

    def write_rows(self, tensor: Tensor, chunk: _Chunk, rows: Tensor) -> None:
        tensor[:, chunk.tokens] = rearrange(rows, "b h (t g) d -> b t (h g) d", g=self.group)

    def slots(self, tensor: Tensor, chunk: _Chunk) -> Tensor:
        live = self._tokens(tensor[:, :, : self.call.current_depth], chunk)
        return rearrange(live, "b (n c) l h d -> b h n (c l) d", c=chunk.depth_chunk)

    def write_slots(self, tensor: Tensor, chunk: _Chunk, slots: Tensor) -> None:
        slots = rearrange(slots, "b h n (c l) d -> b (n c) l h d", c=chunk.depth_chunk)
        tensor[:, chunk.tokens, : self.call.current_depth] = slots

    def by_depth_chunk(self, rows: Tensor, chunk: _Chunk) -> Tensor:
        return torch.unflatten(rows, 2, (-1, chunk.depth_chunk * self.group))

    def chunks(self) -> Iterator[_Chunk]:
        call = self.call
        if not call.q.numel():
            return
        batch, tokens, heads, _ = call.q.shape
        k_total, size = call.k.shape[1], call.depth_chunk
        budget = CPU_LOGITS if call.q.is_cpu else GPU_LOGITS
        width = k_total + (size + call.q.shape[3]) * call.current_depth + 1
        step = max(budget // (batch * heads * width), MIN_ROWS // self.group)
        step = 1 << max(step, 1).bit_length() - 1  # round sizes multiply faster
        step = max(step // size, 1) * size
        whole = tokens - tokens % size
        spans = [(start, min(start + step, whole)) for start in range(0, whole, step)]
        spans += [(whole, tokens)] * (whole < tokens)

        # Bounds that live on a GPU cannot be read without waiting for it.
        known = visibility(call, torch.device("cpu")) if call.q.is_cpu or is_static(call) else None
        for start, stop in reversed(spans):  # the widest first, so scratch memory rarely grows
            first, clear, unclear, last = 0, 0, 0, k_total
            if known is not None:
                first, clear = map(int, known.low[:, start:stop].aminmax())
                unclear, last = map(int, known.high[:, start:stop].aminmax())
                first = min(first, k_total)
                last = max(first, last)
                clear = min(clear, last)
            edges = slice(first, clear), slice(max(clear, unclear), last)
            yield _Chunk(slice(start, stop), min(size, stop - start), slice(first, last), edges)

    def _hide_keys(self, logits: Tensor, chunk: _Chunk) -> None:
        by_token = logits.unflatten(2, (-1, self.group))
        low, high = (bound[:, None, chunk.tokens, None, None] for bound in self.visible[:2])
        for edge in chunk.edges:
            key = torch.arange(edge.start, edge.stop, device=logits.device)
            columns = slice(edge.start - chunk.keys.start, edge.stop - chunk.keys.start)
            by_token[..., columns].masked_fill_((key < low) | (key >= high), -math.inf)
        if self.call.key_mask is not None:
            hidden = ~self.call.key_mask[:, None, None, chunk.keys]
            logits[..., : hidden.shape[3]].masked_fill_(hidden, -math.inf)

    def _bias_and_hide_slots(self, logits: Tensor, chunk: _Chunk) -> None:
        by_token = logits.unflatten(2, (-1, self.group))
        if self.call.depth_bias is not None:
            by_token += self.call.depth_bias.to(self.dtype).reshape(-1, 1, self.group, 1) * LOG2_E
        if chunk.depth_chunk > 1:
            token = torch.arange(by_token.shape[2], device=logits.device) % chunk.depth_chunk
            owner = torch.arange(logits.shape[3], device=logits.device) // self.call.current_depth
            by_token.masked_fill_(owner > token[:, None, None], -math.inf)
        if self.visible.unused_queries is not None:
            by_token.masked_fill_(self.visible.unused_queries[chunk.tokens, None, None], -math.inf)

    def logits(self, q: Tensor, depth_k: Tensor | None, chunk: _Chunk) -> tuple[Tensor, Any]:
        """The chunk's sequence logits, then its depth logits; and a softcap's slope at each."""
        q = q * (self.call.scale * LOG2_E)
        slots = 0 if depth_k is None else depth_k.shape[3]
        # A few keys too many leave room for the depth logits, which spares torch.cat's copy.
        keys = self.k[:, :, chunk.keys.start : chunk.keys.stop + slots]
        logits = self._logits.product(q, keys.mT)
        if depth_k is not None:
            logits[..., -slots:] = (self.by_depth_chunk(q, chunk) @ depth_k.mT).flatten(2, 3)
        slopes = None
        if self.call.softcap is not None:
            cap = self.call.softcap * LOG2_E
            slopes = logits.div_(cap).tanh_().square().neg_().add_(1)
            logits *= cap
        self._hide_keys(logits, chunk)
        if depth_k is not None:
            self._bias_and_hide_slots(logits[..., -slots:], chunk)
        return logits, slopes

    def kept(self, chunk: _Chunk, columns: int) -> Tensor | None:
        """What dropout multiplies the chunk's weights by."""
        call, device = self.call, self.k.device
        if call.dropout_p is None or call.dropout_seed is None:
            return None
        batch, heads, tokens = call.lse_shape
        row = torch.arange(batch * heads, device=device).view(batch, -1, 1, self.group) * tokens
        row = row + torch.arange(chunk.tokens.start, chunk.tokens.stop, device=device)[:, None]
        key = torch.arange(chunk.keys.start, chunk.keys.stop, device=device)
        column = torch.cat([key, -1 - torch.arange(columns - len(key), device=device)])
        row = row.flatten(2)[..., None]
        return dropout.factors(call.dropout_p, call.dropout_seed, row, column, self.dtype)

    def sinks(self, chunk: _Chunk) -> Tensor:
        """Each row's, in base 2. Rows outside every sequence have none."""
        assert self.call.sinks is not None
        tokens = chunk.tokens.stop - chunk.tokens.start
        sinks = (self.call.sinks.to(self.dtype) * LOG2_E).expand(1, tokens, -1)
        if self.visible.unused_queries is not None:
            sinks = sinks.masked_fill(self.visible.unused_queries[chunk.tokens, None], -math.inf)
        return rearrange(sinks, "b t (h g) -> b h (t g) 1", g=self.group)

    def depth(self, chunk: _Chunk) -> tuple[Tensor, Tensor] | tuple[None, None]:
        call = self.call
        if call.depth_k is None or call.depth_v is None or not call.current_depth:
            return None, None
        return self.slots(call.depth_k, chunk), self.slots(call.depth_v, chunk)


def _as_rows(lse: Tensor) -> Tensor:
    return lse.mT[..., None]


def _partial_rows(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    empty = _as_rows(lse).isinf()
    return out.masked_fill(empty, 0), (_as_rows(lse) * LOG2_E).masked_fill(empty, -math.inf)


def forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    call = without_spare_room(call)
    call = call if call.block_table is None else unpaged(call)
    problem = _Problem(call)
    out, lse = empty_results(call)
    partial = None if call.partial is None else _partial_rows(*call.partial)
    for chunk in problem.chunks():
        depth_k, depth_v = problem.depth(chunk)
        logits, _ = problem.logits(problem.rows(call.q, chunk), depth_k, chunk)
        # A finite row max keeps rows with no visible key clear of inf - inf.
        row_max = logits.new_full((*logits.shape[:3], 1), torch.finfo(problem.dtype).min)
        if logits.numel():
            row_max = row_max.maximum(logits.amax(-1, keepdim=True))
        total: Any = 0
        if call.sinks is not None:
            row_max = row_max.maximum(sinks := problem.sinks(chunk))
            total = (sinks - row_max).exp2_()
        if partial is not None:  # which never comes with sinks
            before, before_lse = (problem.rows(x, chunk) for x in partial)
            row_max = row_max.maximum(before_lse)
            total = (before_lse - row_max).exp2_()
            before = before * total
        weights = logits.sub_(row_max).exp2_()
        total += weights.sum(-1, keepdim=True)
        if (kept := problem.kept(chunk, weights.shape[3])) is not None:
            weights *= kept

        values = problem.v[:, :, chunk.keys]
        acc = weights[..., : values.shape[2]] @ values
        if partial is not None:
            acc += before
        if depth_v is not None:
            depth_weights = problem.by_depth_chunk(weights[..., values.shape[2] :], chunk)
            acc += (depth_weights @ depth_v).flatten(2, 3)
        # The row max's own weight is 1, so only an empty row's total is below it.
        problem.write_rows(out, chunk, acc / total.clamp(min=1))
        problem.write_rows(_as_rows(lse), chunk, (row_max + total.log2()) / LOG2_E)
    return out, lse


def backward(
    call: MoDACall, upstream: Upstream, depth_grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _Problem(call)
    dq, dk, dv = empty_grads(call)
    # Transposed, so that the large operand of each product is read along its rows.
    dkeys, dvalues = (problem.k.new_zeros(x.permute(0, 2, 3, 1).shape) for x in (dk, dv))
    scratch = _Scratch(problem.k)
    dbias, dsinks = problem.k.new_zeros(2, call.k.shape[2], problem.group)
    for chunk in problem.chunks():
        q, dout = problem.rows(call.q, chunk), problem.rows(upstream.dout, chunk)
        lse = problem.rows(_as_rows(upstream.lse), chunk)
        delta = (dout * problem.rows(upstream.out, chunk)).sum(-1, keepdim=True)
        if upstream.dlse is not None:
            delta -= problem.rows(_as_rows(upstream.dlse), chunk)
        empty = lse.isneginf()
        delta.masked_fill_(empty, 0)
        depth_k, depth_v = problem.depth(chunk)
        lse = lse.masked_fill(empty, 0) * LOG2_E
        logits, slopes = problem.logits(q, depth_k, chunk)
        weights = logits.sub_(lse).exp2_()
        if call.sinks is not None:
            shares = (problem.sinks(chunk) - lse).exp2_() * delta
            dsinks -= shares.unflatten(2, (-1, problem.group)).sum((0, 2, 4))

        keys, values = problem.k[:, :, chunk.keys], problem.v[:, :, chunk.keys]
        kept, count = problem.kept(chunk, weights.shape[3]), keys.shape[2]
        dropped = weights if kept is None else weights * kept
        dlogits = scratch.product(dout, values.mT)
        dlogits = dlogits if kept is None else dlogits.mul_(kept[..., :count])
        dlogits.sub_(delta).mul_(weights[..., :count])
        if slopes is not None:
            dlogits *= slopes[..., :count]
        dqueries = dlogits @ keys
        dkeys[..., chunk.keys].add_(q.mT @ dlogits)
        dvalues[..., chunk.keys].add_(dout.mT @ dropped[..., :count])

        if depth_k is not None and depth_v is not None:
            q, dout, delta, weights, dropped = (
                problem.by_depth_chunk(rows, chunk)
                for rows in (q, dout, delta, weights[..., count:], dropped[..., count:])
            )
            dlogits = dout @ depth_v.mT
            if kept is not None:
                dlogits *= problem.by_depth_chunk(kept[..., count:], chunk)
            dlogits.sub_(delta).mul_(weights)
            dbias += dlogits.unflatten(3, (-1, problem.group)).sum((0, 2, 3, 5))
            if slopes is not None:
                dlogits *= problem.by_depth_chunk(slopes[..., count:], chunk)
            dqueries += (dlogits @ depth_k).flatten(2, 3)
            if depth_grads.keys is not None and depth_grads.values is not None:
                problem.write_slots(depth_grads.keys, chunk, (dlogits * call.scale).mT @ q)
                problem.write_slots(depth_grads.values, chunk, dropped.mT @ dout)
        problem.write_rows(dq, chunk, dqueries * call.scale)

    for target, grad in ((depth_grads.bias, dbias), (depth_grads.sinks, dsinks)):
        if target is not None:
            target.copy_(grad.flatten())
    dk.copy_(rearrange(dkeys.mul_(call.scale), "b h d t -> b t h d"))
    dv.copy_(rearrange(dvalues, "b h d t -> b t h d"))
    return dq, dk, dv

"""Dense MoDA, straight from its definition. It imports nothing from the packages under test."""

import itertools
import math

import torch


def visible_keys(q, k, causal, window, kv_start, kv_end):
    """[B, Tq, Tk], and which keys are in range at all, [B, Tk]."""
    (batch, tq), tk = q.shape[:2], k.shape[1]
    i = torch.arange(tq, device=q.device).view(1, tq, 1)
    j = torch.arange(tk, device=q.device).view(1, 1, tk)
    start = 0 if kv_start is None else kv_start.view(batch, 1, 1)
    end = tk if kv_end is None else kv_end.view(batch, 1, 1)
    position = i + end - tq
    in_range = ((j >= start) & (j < end)).expand(batch, 1, tk)
    visible = in_range.expand(batch, tq, tk)
    if causal:
        visible = visible & (j <= position)
    if window is not None:
        visible = visible & ((position - j).abs() < window)
    return visible, in_range[:, 0]


def capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def moda(
    q,
    k,
    v,
    depth_k=None,
    depth_v=None,
    depth_bias=None,
    *,
    causal=True,
    scale=None,
    current_depth=None,
    window=None,
    kv_start=None,
    kv_end=None,
    depth_chunk=1,
    softcap=None,
    sinks=None,
    key_mask=None,
    first_key=None,
    depth_gate=None,
    kept=(1, 1),
):
    """Returns (out, lse), computed in the inputs' dtype.

    `kept` is what dropout multiplies the keys' weights by, and the slots'.
    """
    if depth_gate is not None:
        given = locals() | {"depth_gate": None}
        both, lse = moda(**given)
        sequence, _ = moda(**given | {"depth_k": None})
        return sequence + depth_gate.to(q.dtype)[:, None] * (both - sequence), lse
    batch, tq, heads, dim = q.shape
    tk, group = k.shape[1], heads // k.shape[2]
    scale = 1 / math.sqrt(dim) if scale is None else scale
    visible, in_range = visible_keys(q, k, causal, window, kv_start, kv_end)
    if key_mask is not None:
        visible = visible & key_mask[:, None]
    if first_key is not None:
        visible = visible & (torch.arange(tk, device=q.device) >= first_key[:, :, None])
    k, v = (torch.where(in_range[:, :, None, None], x, 0) for x in (k, v))
    k, v = (x.repeat_interleave(group, 2) for x in (k, v))
    logits = capped(torch.einsum("bihd,bjhd->bhij", q, k) * scale, softcap)
    logits = logits.masked_fill(~visible[:, None], -math.inf)

    if depth_k is not None:
        i = torch.arange(tq, device=q.device)[:, None]
        owner = i - torch.arange(min(depth_chunk, max(tq, 1)), device=q.device)
        seen = owner >= i // depth_chunk * depth_chunk
        depth_k, depth_v = (
            x[:, owner.clamp(min=0), :current_depth].repeat_interleave(group, 4)
            for x in (depth_k, depth_v)
        )
        depth_logits = capped(torch.einsum("bihd,biulhd->bhiul", q, depth_k) * scale, softcap)
        if depth_bias is not None:
            depth_logits = depth_logits + depth_bias.to(q.dtype).view(heads, 1, 1, 1)
        depth_logits = depth_logits.masked_fill(~seen[:, :, None], -math.inf)
        logits = torch.cat([logits, depth_logits.flatten(3)], 3)

    columns = logits.shape[3]
    if sinks is not None:
        sinks = sinks.to(q.dtype).view(heads, 1, 1).expand(batch, heads, tq, 1)
        logits = torch.cat([logits, sinks], 3)
    empty = logits.isneginf().all(3, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(3).masked_fill(empty, 0)
    lse = logits.logsumexp(3).masked_fill(empty[..., 0], -math.inf)
    out = torch.einsum("bhij,bjhd->bihd", (weights[..., :tk] * kept[0]).to(v.dtype), v)
    if depth_k is not None:
        depth_weights = (
            (weights[..., tk:columns] * kept[1])
            .to(v.dtype)
            .reshape(batch, heads, *depth_v.shape[1:4])
        )
        out = out + torch.einsum("bhiul,biulhd->bihd", depth_weights, depth_v)
    return out, lse


def moda_packed(
    q, k, v, depth_k=None, depth_v=None, depth_bias=None, *, cu_seqlens_q, cu_seqlens_k, **options
):
    spans = (itertools.pairwise(cu.tolist()) for cu in (cu_seqlens_q, cu_seqlens_k))
    # The empty first piece keeps the graph connected when there are no sequences.
    outs, lses = [], []
    for queries, keys in [((0, 0), (0, 0)), *zip(*spans, strict=True)]:
        rows = [x if x is None else x[None, slice(*queries)] for x in (q, depth_k, depth_v)]
        sequence = [x[None, slice(*keys)] for x in (k, v)]
        out, lse = moda(rows[0], *sequence, *rows[1:], depth_bias, **options)
        outs.append(out[0])
        lses.append(lse[0])
    unused = len(q) - int(cu_seqlens_q[-1])
    outs.append(q.new_zeros(unused, q.shape[1], v.shape[2]))
    lses.append(q.new_full((q.shape[1], unused), -math.inf))
    return torch.cat(outs), torch.cat(lses, 1)

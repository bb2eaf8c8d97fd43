"""MoDA in PyTorch's own operators, for an exported program. Its memory is quadratic in T."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.moda.call import MoDACall, MoDAResult
from moda_backends.moda.pytorch.pages import unpaged
from moda_backends.moda.pytorch.visibility import visibility


def _zeroed(x: Tensor, unused: Tensor | None) -> Tensor:
    """`unused` is for the first axes of x."""
    if unused is None:
        return x
    return x.masked_fill(unused[(..., *[None] * (x.ndim - unused.ndim))], 0)


def _capped(call: MoDACall, logits: Tensor) -> Tensor:
    return logits if call.softcap is None else call.softcap * torch.tanh(logits / call.softcap)


def _slots(call: MoDACall, x: Tensor, unused: Tensor | None) -> tuple[Tensor, Tensor]:
    """Those of each token's `depth_chunk`, as [B, Hkv, T, slots, D], and which of them it sees."""
    x = _zeroed(x[:, :, : call.current_depth], unused)
    token = torch.arange(x.shape[1], device=x.device)[:, None]
    back = token[: call.depth_chunk, 0]
    if call.depth_chunk > 1:
        x = x[:, (token - back).clamp(min=0)].flatten(2, 3)
    seen = (back <= token % call.depth_chunk)[..., None].expand(-1, -1, call.current_depth)
    return x.to(call.lse_dtype).permute(0, 3, 1, 2, 4), seen.flatten(1)


def _softmax(logits: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Each part's weights, and the lse. A row that sees nothing gets zeros and -inf."""
    joined = torch.cat(logits, -1)
    # A finite row max keeps such a row clear of inf - inf.
    row_max = F.pad(joined.detach(), (0, 1), value=-1e30).amax(-1, keepdim=True)
    weights = (joined - row_max).exp()
    total = weights.sum(-1, keepdim=True)
    is_empty, total = total == 0, total + (total == 0)
    lse = (row_max + total.log()).masked_fill(is_empty, -math.inf)
    return list((weights / total).split([x.shape[-1] for x in logits], -1)), lse


def attend(call: MoDACall) -> MoDAResult:
    """Rows are [B, Hkv, G, T, ...]. Sinks and a partial result are each one more key."""
    call = call if call.block_table is None else unpaged(call)
    dtype, groups = call.lse_dtype, (call.k.shape[2], call.group)
    low, high, unused_queries, unused_keys = visibility(call, call.q.device)
    unused = None if unused_queries is None else unused_queries[None]

    def rows(x: Tensor) -> Tensor:
        return torch.unflatten(_zeroed(x, unused).to(dtype).transpose(1, 2), 1, groups)

    def by_head(x: Tensor) -> Tensor:
        return x.to(dtype).reshape(*groups, 1, 1)

    def hidden_outside(logits: Tensor) -> Tensor:
        return logits if unused is None else logits.masked_fill(unused.mT, -math.inf)

    def dropped(weights: Tensor) -> Tensor:
        return weights if call.dropout_p is None else F.dropout(weights, call.dropout_p)

    q = rows(call.q) * call.scale
    k, v = (_zeroed(x, unused_keys).to(dtype).transpose(1, 2)[:, :, None] for x in (call.k, call.v))
    key = torch.arange(k.shape[3], device=k.device)
    seen = (key >= low[..., None]) & (key < high[..., None])
    seen = seen if call.key_mask is None else seen & call.key_mask[:, None]
    logits = [_capped(call, q @ k.mT).masked_fill(~seen[:, None, None], -math.inf)]
    if call.sinks is not None:
        logits.append(hidden_outside(by_head(call.sinks).expand(*q.shape[:-1], 1)))
    if call.partial is not None:
        given = call.partial[1].unflatten(1, groups)[..., None]
        logits.append(given.masked_fill(given.isinf(), -math.inf))
        before = rows(call.partial[0]).masked_fill(given.isinf(), 0)
    weights, lse = _softmax(logits)
    out = dropped(weights[0]) @ v
    out = out if call.partial is None else out + weights[1] * before
    if call.depth_k is not None and call.depth_v is not None and call.current_depth:
        (depth_k, seen), (depth_v, _) = (
            _slots(call, x, unused) for x in (call.depth_k, call.depth_v)
        )
        on_slots = _capped(call, (q.transpose(2, 3) @ depth_k.mT).transpose(2, 3))
        on_slots = on_slots if call.depth_bias is None else on_slots + by_head(call.depth_bias)
        on_slots = hidden_outside(on_slots.masked_fill(~seen, -math.inf))
        (share, weight), lse = _softmax([lse, on_slots])  # All of the above is now a single key.
        both = share * out + (dropped(weight).transpose(2, 3) @ depth_v).transpose(2, 3)
        out = both if call.depth_gate is None else out + by_head(call.depth_gate) * (both - out)
    # PyTorch 2.11 cannot join the heads' two axes while their strides depend on T.
    out, lse = (x.permute(0, 3, 1, 2, 4).contiguous().flatten(2, 3) for x in (out, lse))
    return out.to(call.q.dtype), lse.squeeze(-1).mT.contiguous()

"""A call with a gate, as its two parts in turn. `kernels/gate.py` explains the backward."""

import torch
from torch import Tensor

from moda_backends.moda.call import DepthGrads, MoDACall, Upstream, without_depth
from moda_backends.moda.pytorch import chunked


def _without_keys(call: MoDACall) -> MoDACall:
    batch, offsets = call.q.shape[0], call.cu_seqlens_q
    k, v = (x.new_empty(batch, 0, *x.shape[2:]) for x in (call.k, call.v))
    return call._replace(
        k=k, v=v, cu_seqlens_k=None if offsets is None else torch.zeros_like(offsets),
        kv_start=None, kv_end=None, key_mask=None, first_key=None, block_table=None, sinks=None,
    )  # fmt: skip


def forward(call: MoDACall) -> tuple[Tensor, ...]:
    if call.depth_gate is None:
        return chunked.forward(call)
    sequence, sequence_lse = chunked.forward(without_depth(call))
    # With a wide q, MoDA's result is not rounded before the two are subtracted.
    depth = _without_keys(call)._replace(q=call.q.to(call.lse_dtype))
    result, lse = chunked.forward(depth._replace(partial_out=sequence, partial_lse=sequence_lse))
    shift = result.sub_(sequence)
    out = (sequence + call.depth_gate.to(shift.dtype)[:, None] * shift).to(sequence.dtype)
    return (out, lse, shift.to(out.dtype), sequence_lse) if call.keeps_gated else (out, lse)


def backward(call: MoDACall, up: Upstream, grads: DepthGrads) -> tuple[Tensor, Tensor, Tensor]:
    if call.depth_gate is None or up.shift is None or up.sequence_lse is None:
        return chunked.backward(call, up, grads)
    unused = up.lse.isneginf().mT[..., None]  # Such rows may hold NaN.
    rows = up.out, up.dout, up.shift
    out, dout, shift = (x.to(up.lse.dtype).masked_fill(unused, 0) for x in rows)
    gate = call.depth_gate.to(out.dtype)[:, None]
    if grads.gate is not None:
        grads.gate.copy_((dout * shift).sum((0, 1, 3)))
    on_keys = gate * (up.sequence_lse - up.lse).exp().mT[..., None].masked_fill(unused, 1)
    exact, least = 1 - gate + on_keys, torch.finfo(out.dtype).eps
    factor = exact.masked_fill(exact.abs() < least, least)
    sequence = out - gate * shift
    for_sums = (sequence * exact + shift * on_keys) / factor
    dq, dk, dv = chunked.backward(
        without_depth(call),
        Upstream(for_sums, up.sequence_lse, dout * factor, None),
        DepthGrads(None, None, None, sinks=grads.sinks),
    )
    of_depth = Upstream(sequence + shift, up.lse, dout * gate, None)
    more, _, _ = chunked.backward(_without_keys(call), of_depth, grads._replace(sinks=None))
    return dq.add_(more), dk, dv

"""One attention's backward, which adds its slots' gradients to those of the later layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from moda_backends import ledger, ops
from moda_backends.ledger import Ledger
from moda_backends.ops import DepthGrads, Upstream
from moda_backends.protocol import MoDACall
from moda_dispatch.nn import slot_store
from moda_dispatch.nn.pending_gradient import PendingGradient


class Attention(NamedTuple):
    call: MoDACall
    upstream: Upstream
    passes: ops.Passes
    first_token: int

    def covers(self, total: Tensor) -> bool:
        return self.call.q.shape[1] == total.shape[1]


def _run(
    attention: Attention, total: Tensor | None, addend: Tensor | None, waiting: Ledger | None = None
) -> list[Tensor]:
    """Writes `addend` plus the slots' gradients to `total`. Returns dq, dk, dv and any dbias."""
    call, upstream, passes, first_token = attention
    dbias = None if call.depth_bias is None else torch.zeros_like(call.depth_bias)
    grads = DepthGrads(None, None, dbias)
    if total is not None and addend is not None:
        run = (first_token, call.q.shape[1])
        targets = slot_store.keys_and_values(total, *run)
        addends = targets if addend is total else slot_store.keys_and_values(addend, *run)
        grads = DepthGrads(*targets, dbias, addends, waiting)
    sequence = passes.backward(call, upstream, grads)
    return list(sequence) if dbias is None else [*sequence, dbias]


def out_of_place(attention: Attention, addend: Tensor | None) -> list[Tensor]:
    """Moves no more bytes than in place. A compiled graph would copy a gradient to change it.

    Given an `addend`, the stream's gradient is the last in the list.
    """
    if addend is None:
        return _run(attention, None, None)
    unwritten_may_matter = not attention.covers(addend) or torch.is_anomaly_enabled()
    total = addend.clone() if unwritten_may_matter else torch.empty_like(addend)
    return [*_run(attention, total, addend), total]


def zeros(like: Tensor, shape: torch.Size) -> Tensor:
    """The gradient that the last layer starts from."""
    if not ops.is_eager((like,)):
        return like.new_zeros(shape)
    return PendingGradient(like.new_empty(shape), blank=True)


def _in_place(attention: Attention, pending: PendingGradient, may_wait: bool) -> list[Tensor]:
    call, total = attention.call, pending.total
    takes_ledger = attention.passes.takes_ledger and attention.covers(total)
    if may_wait and takes_ledger and ledger.suits(call):
        return [*_run(attention, total, total, pending.ledger_for(call)), pending]
    pending.settled()
    return [*_run(attention, total, total), pending if may_wait else total]


def eager(attention: Attention, addend: Tensor | None, may_wait: bool) -> list[Tensor]:
    """Like `out_of_place`, but in place where it can be, and through a ledger where that pays.

    The stream's gradient is a plain tensor unless it `may_wait`.
    """
    if addend is None:
        return out_of_place(attention, None)
    if isinstance(addend, PendingGradient) and addend.is_private():
        return _in_place(attention, addend.successor(), may_wait)
    plain = addend.revealed() if isinstance(addend, PendingGradient) else addend
    *grads, total = out_of_place(attention, plain)
    pending = PendingGradient(total)
    return [*grads, pending if may_wait and pending.is_private() else total]

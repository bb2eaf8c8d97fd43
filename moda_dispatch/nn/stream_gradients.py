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


def _claim(total: Tensor) -> None:
    total.untyped_storage().moda_backward = torch._C._current_graph_task_id()  # type: ignore[attr-defined]


def zeros(like: Tensor, shape: torch.Size) -> Tensor:
    """The gradient that the last layer starts from."""
    if not ops.is_eager((like,)):
        return like.new_zeros(shape)
    total = like.new_empty(shape)
    _claim(total)
    return PendingGradient(total, blank=True)


def _is_private(total: Tensor) -> bool:
    """Whether no caller can hold the gradient: this backward made it, and returns none."""
    maker = getattr(total.untyped_storage(), "moda_backward", None)
    return maker == torch._C._current_graph_task_id() and torch.autograd._is_checkpoint_valid()


def eager(attention: Attention, addend: Tensor | None, may_wait: bool) -> list[Tensor]:
    """Like `out_of_place`, but in place where it can be, and through a ledger where that pays."""
    if addend is None:
        return out_of_place(attention, None)
    pending = addend if isinstance(addend, PendingGradient) else None
    total = addend if pending is None else pending.total
    private, call = _is_private(total), attention.call
    may_wait = may_wait and attention.passes.takes_ledger and attention.covers(total)
    if private and may_wait and ledger.suits(call):
        pending = PendingGradient(total) if pending is None else pending
        return [*_run(attention, total, total, pending.ledger_for(call)), pending]
    if pending is not None:
        pending.settled()
    if private:
        return [*_run(attention, total, total), total]
    grads = out_of_place(attention, total)
    _claim(grads[-1])
    return grads

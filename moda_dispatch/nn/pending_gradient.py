"""A stream's gradient on its way down an eager backward, in a buffer that the layers share."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moda_backends import ledger, ops
from moda_backends.ledger import Ledger
from moda_backends.protocol import MoDACall

_SPENT = (
    "an earlier layer has since added to this DepthStream's gradient. To see it, use "
    "retain_grad(), or detach it in a hook on the stream; a module's backward hook comes too late."
)


class PendingGradient(Tensor):
    """Only the stream's operators look inside. Any other use settles the ledger first, so that a
    hook, a sum of branches or a compiled graph sees the whole gradient, and may keep it.
    """

    total: Tensor  # Gone once a successor has taken it over.
    waiting: Ledger | None
    blank: bool  # Whether the waiting slots, or all if there is no ledger, are unwritten zeros.
    backward_id: int | None  # The backward that may add in place; None once others have seen it.

    def __new__(cls, total: Tensor, blank: bool = False) -> "PendingGradient":
        self: PendingGradient = Tensor._make_wrapper_subclass(
            cls, total.shape, dtype=total.dtype, device=total.device
        )
        self.total, self.waiting, self.blank = total, None, blank
        self.backward_id = torch._C._current_graph_task_id()
        return self

    def is_private(self) -> bool:
        """Whether no caller can hold the buffer: this backward made it, and returns none."""
        ours = self.backward_id == torch._C._current_graph_task_id()
        return ours and torch.autograd._is_checkpoint_valid()

    def successor(self) -> "PendingGradient":
        """Takes over the buffer, to change it. Whoever kept this tensor gets an error."""
        successor = PendingGradient(self.total, self.blank)
        successor.waiting, self.waiting = self.waiting, None
        self.backward_id = None
        del self.total
        return successor

    def revealed(self) -> Tensor:
        if not hasattr(self, "total"):
            raise RuntimeError(_SPENT)
        self.backward_id = None
        return self.settled()

    def settled(self) -> Tensor:
        if self.waiting is not None:
            from moda_backends.triton import depth

            with ops.on_device(self.total.device):
                depth.settle(self.waiting, self.total.flatten(3, 4), self.blank)
        elif self.blank:
            self.total.zero_()
        self.waiting, self.blank = None, False
        return self.total

    def complete_from(self, slot: int) -> Tensor:
        """The buffer, in which this slot and the later ones are up to date."""
        return self.settled() if self.waiting and slot < self.waiting.slots else self.total

    def ledger_for(self, call: MoDACall) -> Ledger | None:
        if self.waiting is None or not self.waiting.has_room(call):
            if self.blank and self.waiting is None:
                self.waiting = ledger.start(call, ledger.FIRST_ROWS)
                self.blank = self.waiting is not None
                self.total[:, :, self.waiting.slots if self.waiting else 0 :].zero_()
            else:
                self.settled()
                self.waiting = ledger.start(call)
        return self.waiting

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.revealed, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __coerce_same_metadata_as_tangent__(self, _: Any, kind: Any = None) -> Tensor | None:
        """How a compiled backward asks for the plain tensor that it was traced with."""
        return self.revealed() if kind is Tensor else None

"""The gradient of a stream's slots, as a dense part plus a ledger of later layers' factors.

A layer's backward only reads the slots, and adds an entry to the ledger. A slot's gradient is
formed when the layer that wrote it asks. When a ledger is full, one pass settles it into a new
dense part. A `Gradient` never changes, so branches and further backwards can share one.
"""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.core.wiring import Grads
from moda_backends.moda.call import Entry
from moda_backends.norm_rope.operator import takes
from moda_backends.stream.call import Ledger, Pair, SlotShape, Transform
from moda_backends.stream.tiles import ledger_entries

_CLAIMING = threading.Lock()
_WIDTH_STEP = 8  # slots. It keeps the strides' alignment, for which Triton would compile anew.


class Gradient(NamedTuple):
    """Dense parts are [B, T, slots, 2, Hkv, width]. Channels past D or Dv mean nothing."""

    shape: SlotShape
    dtype: torch.dtype
    device: torch.device
    slots: int
    base: Tensor | None = None  # contiguous, with at least that many slots. None stands for zeros.
    ledger: Ledger | None = None
    claimed: list[int] | None = None  # how many of the ledger's entries any gradient has taken
    ahead: Tensor | None = None  # the last slot's gradient, if it is already formed

    def empty(self, slots: int) -> Tensor:
        batch, tokens, heads, *_ = self.shape
        size = (batch, tokens, slots, 2, heads, self.shape.width)
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def halves(self, dense: Tensor) -> Pair:
        keys, values = dense.unbind(-3)
        return Pair(keys.narrow(-1, 0, self.shape.dim), values.narrow(-1, 0, self.shape.v_dim))

    def _of(self, base: Tensor | None, slots: int) -> "Gradient":
        return Gradient(self.shape, self.dtype, self.device, slots, base)

    def first(self, slots: int) -> "Gradient":
        """That of the first slots alone."""
        return self if slots == self.slots else self._replace(slots=slots, ahead=None)

    def settled(self) -> "Gradient":
        """The same, with no ledger."""
        if self.ledger is None:
            return self
        from moda_backends.stream import launchers

        launchers.settle(total := self.empty(self.slots), self.base, self.ledger, self.slots)
        return self._of(total, self.slots)

    def dense(self) -> Tensor:
        """A fresh tensor."""
        self.plus(total := self.empty(self.slots).zero_())
        return total

    def plus(self, total: Tensor) -> "Gradient":
        """Takes over `total`, another dense gradient of the same slots."""
        if (base := self.settled().base) is not None:
            total += base[:, :, : self.slots]
        return self._of(total, self.slots)

    def _claims_entry(self, heads: int, scale: float) -> bool:
        if self.ledger is None or self.claimed is None:
            return False
        vectors, entries = self.ledger.vectors, self.ledger.entries
        fits = (vectors.shape[3], self.ledger.scale) == (heads, scale)
        with _CLAIMING:
            if mine := fits and self.claimed[0] == entries < vectors.shape[2] // 2:
                self.claimed[0] += 1
        return mine

    def with_entry(self, out: Tensor, scale: float, readers: int) -> tuple["Gradient", Entry]:
        """The gradient as it will be once the backward of `out` has filled the entry.

        `readers` counts its attention, and the earlier ones whose backwards are still to come.
        """
        heads, shape = out.shape[2], self.shape
        if self.ledger is not None and self._claims_entry(heads, scale):
            ledger = self.ledger._replace(entries=self.ledger.entries + 1)
            grown = self._replace(ledger=ledger, ahead=None)
        else:
            entries = ledger_entries(self.slots, readers, heads // shape.heads)
            width = ceil_div(self.slots, _WIDTH_STEP) * _WIDTH_STEP
            base = self.settled().base
            vectors = out.new_empty((*shape[:2], 2 * entries, heads, shape.width))
            coefficients = out.new_empty((*shape[:2], entries * width, heads, 2))
            ledger = Ledger(vectors, coefficients, 1, width, scale)
            grown = self._of(base, self.slots)._replace(ledger=ledger, claimed=[1])
        return grown, Entry(ledger.vectors, ledger.coefficients, ledger.entries - 1, ledger.width)

    def settled_if_full(self) -> "Gradient":
        """Settling at once spares the newest slots a pass over the whole ledger."""
        full = self.ledger is not None and 2 * self.ledger.entries == self.ledger.vectors.shape[2]
        return self.settled() if full else self

    def of_last_slot(
        self, by: Transform, raw_k: Tensor | None, more: Pair, stacked: bool, below_is_next: bool
    ) -> tuple["Gradient", Grads]:
        """Returns the gradient of the slots below, and those of what the last was made from.

        `more` may hold a further gradient for it. With `below_is_next`, the same pass over the
        ledger forms the next slot's too.
        """
        source = self if self.ahead is None else self._of(self.ahead, 1)
        both = self.empty(1).squeeze(2) if stacked else None
        to = self.shape.empty(self.empty(0)) if both is None else Pair(*both.unbind(2))
        grads = to._asdict() if both is None else {"k": both}
        if not by.does_nothing or (source.ledger is not None and takes(to.k) and takes(to.v)):
            from moda_backends.stream import launchers

            ahead = below_is_next and source.ledger is not None
            where = source.base, source.slots - 1, source.ledger, ahead
            grads |= launchers.backward(to, *where, more, raw_k, by)
            return self._replace(slots=self.slots - 1, ahead=grads.pop("below", None)), grads

        source = source.settled()
        parts = (0, 0) if source.base is None else self.halves(source.base[:, :, source.slots - 1])
        for target, part, extra in zip(to, parts, more, strict=True):
            target[...] = part if extra is None else part + extra
        return (source if self.ahead is None else self).first(self.slots - 1), grads

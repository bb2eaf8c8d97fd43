"""The gradient of a stream's slots, as a dense part plus a ledger of later layers' factors.

A layer's backward only reads the slots, and adds an entry to the ledger. A slot's gradient is
formed when the layer that wrote it asks. When a ledger is full, one pass settles it into a new
dense part. A `Gradient` never changes, so forks, hooks and further backwards can share one.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import ceil_div
from moda_backends.core.wiring import Grads
from moda_backends.moda.call import Entry
from moda_backends.norm_rope.operator import takes
from moda_backends.stream.call import Ledger, Pair, Slot, SlotShape, Transform
from moda_backends.stream.tiles import ledger_entries

_CHANGED = (
    "a DepthStream's gradient was changed in place while earlier layers still needed it. "
    "Change a clone; a hook can return it."
)
_CLAIMING = threading.Lock()
_NO_EXTRA = Pair(None, None)
_WIDTH_STEP = 8  # slots. It keeps the strides' alignment, for which Triton would compile anew.


class Gradient(NamedTuple):
    shape: tuple[int, ...]  # the handle's
    dtype: torch.dtype
    device: torch.device
    slots: int  # how many may mean anything
    base: Tensor | None = None  # contiguous, with at least that many. None stands for zeros.
    base_version: int | None = None  # if others can reach it
    ledger: Ledger | None = None
    claimed: list[int] | None = None  # how many of the ledger's entries any gradient has taken
    ahead: Tensor | None = None  # the last slot's gradient, if it is already formed
    memory: Callable[[], Tensor | None] = lambda: None  # a weak reference to the slots'

    @staticmethod
    def zero(shape: tuple[int, ...], like: Tensor) -> "Gradient":
        return Gradient(shape, like.dtype, like.device, shape[2])

    @staticmethod
    def borrowing(dense: Tensor) -> "Gradient":
        base = dense.contiguous()
        version = None if base.is_inference() else private.version(base)
        return Gradient.zero(base.shape, base)._replace(base=base, base_version=version)

    def _checked_base(self) -> Tensor | None:
        if self.base_version is not None and private.version(self.base) != self.base_version:
            raise RuntimeError(_CHANGED)
        return self.base

    def _empty(self, slots: int) -> Tensor:
        shape = (*self.shape[:2], slots, *self.shape[3:])
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _write(self, total: Tensor, slots: int) -> Tensor:
        base = self._checked_base()
        if self.ledger is not None:
            from moda_backends.stream import launchers

            launchers.settle(total, base, self.ledger, slots)
        else:
            total[:, :, :slots] = 0 if base is None else base[:, :, :slots]
        return total

    def _from(self, base: Tensor | None, slots: int) -> "Gradient":
        return Gradient(self.shape, self.dtype, self.device, slots, base, memory=self.memory)

    def dense(self) -> Tensor:
        """A fresh tensor in the handle's shape."""
        total = self._write(self._empty(self.shape[2]), self.slots)
        total[:, :, self.slots :] = 0
        return total

    def settled(self, slots: int) -> "Gradient":
        """The first slots' gradient, with no ledger."""
        if self.ledger is None:
            return self._replace(slots=slots, ahead=None)
        return self._from(self._write(self._empty(slots), slots), slots)

    def plus(self, total: Tensor) -> "Gradient":
        """Takes over `total`, one layer's gradient for the first slots."""
        slots = total.shape[2]
        if (base := self.settled(slots)._checked_base()) is not None:
            total += base[:, :, :slots]
        return self._from(total, slots)

    def _claims_entry(self, heads: int, scale: float) -> bool:
        if self.ledger is None or self.claimed is None:
            return False
        vectors, entries = self.ledger.vectors, self.ledger.entries
        fits = (vectors.shape[3], self.ledger.scale) == (heads, scale)
        with _CLAIMING:
            if mine := fits and self.claimed[0] == entries < vectors.shape[2] // 2:
                self.claimed[0] += 1
        return mine

    def with_entry(self, out: Tensor, slots: int, scale: float) -> tuple["Gradient", Entry]:
        """The gradient as it will be once the backward of `out` has filled the entry."""
        _, _, heads, dim = out.shape
        if self.ledger is not None and self._claims_entry(heads, scale):
            ledger = self.ledger._replace(entries=self.ledger.entries + 1)
            grown = self._replace(slots=slots, ledger=ledger, ahead=None)
        else:
            settled, entries = self.settled(slots), ledger_entries(slots, heads // self.shape[4])
            width = ceil_div(slots, _WIDTH_STEP) * _WIDTH_STEP
            vectors = out.new_empty((*self.shape[:2], 2 * entries, heads, dim))
            coefficients = out.new_empty((*self.shape[:2], entries * width, heads, 2))
            ledger = Ledger(vectors, coefficients, 1, width, scale)
            grown = settled._replace(ledger=ledger, claimed=[1])
        return grown, Entry(ledger.vectors, ledger.coefficients, ledger.entries - 1, ledger.width)

    def settled_if_full(self) -> "Gradient":
        """Settling at once spares the newest slots a pass over the whole ledger."""
        full = self.ledger is not None and 2 * self.ledger.entries == self.ledger.vectors.shape[2]
        return self.settled(self.slots) if full else self

    def of_slot(
        self, index: int, below_is_next: bool, given: Slot, by: Transform, extra: Pair = _NO_EXTRA
    ) -> tuple["Gradient", Grads]:
        """Returns the gradient of the slots below, and those of what this slot was made from.

        `extra` is a further gradient for the slot. `given.k`, the key alone, is needed only with
        a norm.
        """
        source, place = self, index
        if self.ahead is not None and index == self.slots - 1:
            source, place = self._from(self.ahead, 1), 0
        batch, tokens, _, _, heads, dim = self.shape
        shape = SlotShape(batch, tokens, heads, dim, self.dtype, given.stacked)
        if by.does_nothing and (source.ledger is None or not takes(source.ledger.vectors)):
            grads, dk, dv = shape.empty_grads(torch.empty(0, device=self.device))
            source = source.settled(place + 1)
            source._copy_slot(place, dk, dv, extra)
            return (source if place == index else self)._replace(slots=index, ahead=None), grads

        from moda_backends.stream import launchers

        x = None if by.weight is None else given.k
        grads = launchers.backward(
            *(shape, source._checked_base(), place, source.ledger),
            *(below_is_next and source.ledger is not None, extra, x, by),
        )
        return self._replace(slots=index, ahead=grads.pop("below", None)), grads

    def _copy_slot(self, index: int, dk: Tensor, dv: Tensor, extra: Pair) -> None:
        base = self._checked_base()
        for half, target in enumerate((dk, dv)):
            target[...] = 0 if base is None else base[:, :, index, half]
            if extra[half] is not None:
                target += extra[half]

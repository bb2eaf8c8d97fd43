"""Carries the slots' `Gradient` from a handle's readers to the operator that made the handle.

Autograd passes only tensors, and adds up those of a stream's branches. So a reader leaves its
`Gradient` here under a number, and gives autograd a *receipt*: zeros in the handle's shape, with a
1 at that number. A sum of receipts then says which gradients to add. Reading it would wait for the
GPU, so a receipt also has its gradient as an attribute, which serves whenever no other is waiting.
"""

import itertools
import threading
from typing import NamedTuple

from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import hang, hung_on, is_capturing
from moda_backends.stream.gradient import Gradient

_UNKNOWN = (
    "a DepthStream's gradient was changed, or used again after being copied. It holds no numbers "
    "to work on: for the slots' gradients, hook the tensors that DepthStream.read returns."
)
_BRANCHED = "a CUDA graph cannot capture the backward of a DepthStream that has several branches"
_NUMBERS, _LOCK = itertools.count(), threading.Lock()


class _Left(NamedTuple):
    gradient: Gradient
    backward_id: int | None  # None inside a reentrant checkpoint, whose backward is part of another


class _Receipt(NamedTuple):
    mailbox: "Mailbox"
    number: int
    gradient: Gradient
    version: int


class Mailbox:
    def __init__(self) -> None:
        self._waiting: dict[int, dict[int, _Left]] = {}  # by the handle's slots, then by number

    def send(self, gradient: Gradient, like: Tensor, recomputed_in: int) -> Tensor:
        """Returns the receipt. `recomputed_in` is the backward that ran the reader again, or -1."""
        now, number = private.backward_id(), next(_NUMBERS) % like.numel()
        left = _Left(gradient, now if recomputed_in in (-1, now) else None)
        with _LOCK:
            waiting = self._waiting.setdefault(gradient.slots, {})
            for other, (_, then) in list(waiting.items() if left.backward_id is not None else ()):
                if then not in (None, now):  # An earlier backward stopped short of collecting it.
                    del waiting[other]
            if len(waiting) == like.numel():
                raise RuntimeError(f"this DepthStream can have up to {like.numel()} branches")
            while number in waiting:
                number = (number + 1) % like.numel()
            waiting[number] = left
        receipt = like.new_zeros(like.shape)
        receipt.as_strided((), (), number).fill_(1)
        return hang(_Receipt(self, number, gradient, private.version(receipt)), receipt)

    def collect(self, receipt: Tensor, slots: int, is_only_one: bool) -> Gradient | None:
        """None for zeros, which a checkpoint or a compiled graph gives a stream that nobody read.

        `is_only_one` says that no reader can have used another mailbox.
        """
        state: object = hung_on(receipt)
        own = state if isinstance(state, _Receipt) else None
        waiting = (self if own is None else own.mailbox)._waiting.get(slots)
        if own is None and waiting is None and is_only_one:
            return None
        waiting = {} if waiting is None else waiting
        # A sum may have been made in place, on one of its receipts.
        if own and own.version == private.version(receipt) and waiting.keys() <= {own.number}:
            waiting.pop(own.number, None)
            return own.gradient
        if is_capturing(receipt):
            raise RuntimeError(_BRANCHED)
        values, total = receipt.flatten().cpu(), None
        for number in values.nonzero().flatten().tolist():
            left = waiting.pop(number, own if own and own.number == number else None)
            if left is None or values[number] != 1:
                raise RuntimeError(_UNKNOWN)
            total = left.gradient if total is None else total.plus(left.gradient.dense())
        if total is not None:  # for a caller who holds the sum, and uses it again
            hang(_Receipt(self, -1, total, private.version(receipt)), receipt)
        return total

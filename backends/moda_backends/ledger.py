"""Slot gradients that wait, so that several layers' are added in one pass over the buffer.

A layer's gradient for a token's slots is a product of two thin factors: a coefficient for each
query head and slot, times that head's q (for keys) or dout (for values). The depth backward writes
the factors of the older slots here, and adds only the newest slots' gradients at once.
"""

from dataclasses import dataclass

from torch import Tensor

from moda_backends.protocol import MoDACall
from moda_backends.triton.tiles import MIN_TILE

ROWS = MIN_TILE
FIRST_ROWS = ROWS // 2  # A backward's first ledger is its widest, and comes when memory peaks.
STEP = MIN_TILE  # slots wait in whole tiles of the depth kernel
_LEAST_LAYERS = 4  # With fewer to a pass, writing the factors costs most of what it saves.


@dataclass
class Ledger:
    """Along the heads' axis, the first half is for keys and the second for values."""

    vectors: Tensor  # [B, T, rows, 2 Hkv, D]
    coefficients: Tensor  # [B, T, rows, 2 Hkv, slots]
    scale: float
    filled: int = 0

    @property
    def slots(self) -> int:
        return self.coefficients.shape[4]

    def has_room(self, call: MoDACall) -> bool:
        same_kind = call.scale == self.scale and call.current_depth >= self.slots
        return same_kind and self.filled + call.group <= self.vectors.shape[2]


def suits(call: MoDACall) -> bool:
    thin = call.depth_chunk == 1 and call.group * _LEAST_LAYERS <= ROWS
    return thin and call.current_depth >= STEP and call.q.numel() > 0


def start(call: MoDACall, rows: int = ROWS) -> Ledger | None:
    """Leaves out the last tile of slots, whose gradients the next few layers will ask for."""
    slots = (call.current_depth - 1) // STEP * STEP
    if slots <= 0:
        return None
    batch, tokens, _, dim = call.q.shape
    shape = (batch, tokens, 2 * call.k.shape[2], rows)
    vectors, coefficients = (call.q.new_empty(*shape, x).transpose(2, 3) for x in (dim, slots))
    return Ledger(vectors, coefficients, call.scale)

"""Works on packed sequences' offsets without waiting for the device."""

import torch
from torch import Tensor

from moda_backends.triton.kernels import offsets as kernels
from moda_backends.triton.replay import replayed, start
from moda_backends.triton.tiles import ceil_div

_BLOCK = 1024


@replayed
def divide(offsets: Tensor, total: int, margin: int) -> tuple[Tensor, Tensor]:
    """Returns offsets for the sequences that end at least `margin` before any unused row, and
    offsets for the rest. In each, the other's sequences are empty.
    """
    offsets, count = offsets.contiguous(), offsets.shape[0]
    early, late = torch.empty_like(offsets), torch.empty_like(offsets)
    start(
        kernels.divide,
        ceil_div(count, _BLOCK),
        early,
        late,
        offsets,
        count - 1,
        total,
        margin,
        _BLOCK,
    )
    return early, late

"""The `triton` backend: our kernels for the sequence part too."""

from torch import Tensor

from moda_backends.moda import split
from moda_backends.moda.call import MoDACall, Upstream


def _forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from moda_backends.moda import sequence

    return sequence.forward(call)


def _backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    from moda_backends.moda import sequence

    return sequence.backward(call, upstream)


_SUPPORTS = ("softcap", "key_mask", "first_key", "block_table", "partial", "dropout_p")
ENGINE = split.Engine(_forward, _backward, split.triton_objections, fuses=True, supports=_SUPPORTS)
BACKEND = split.backend("triton", ENGINE)

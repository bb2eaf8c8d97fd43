"""The `triton` backend: our kernels for the sequence part too."""

from torch import Tensor

from moda_backends import split
from moda_backends.ops import Upstream
from moda_backends.protocol import MoDACall
from moda_backends.triton import support


def _forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from moda_backends.triton import sequence

    return sequence.forward(call)


def _backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    from moda_backends.triton import sequence

    return sequence.backward(call, upstream)


BACKEND = split.backend("triton", split.Engine(_forward, _backward, support.objections))

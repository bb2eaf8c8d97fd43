"""The `triton` backend: our kernels for the sequence part too."""

from torch import Tensor

from moda_backends import split
from moda_backends.ops import DepthGrads, Upstream
from moda_backends.protocol import MoDACall
from moda_backends.triton import support


def _sequence_forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from moda_backends.triton import sequence

    return sequence.forward(call)


def _sequence_backward(call: MoDACall, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    from moda_backends.triton import sequence

    return sequence.backward(call, upstream)


_ENGINE = split.Engine(_sequence_forward, _sequence_backward, support.objections)


def _forward(call: MoDACall) -> tuple[Tensor, Tensor]:
    from moda_backends.triton import fused

    return fused.forward(call) if fused.suits_forward(call) else split.forward(_ENGINE, call)


def _backward(
    call: MoDACall, upstream: Upstream, grads: DepthGrads
) -> tuple[Tensor, Tensor, Tensor]:
    from moda_backends.triton import fused

    if fused.suits_backward(call, grads):
        return fused.backward(call, upstream, grads.keys, grads.values)
    return split.backward(_ENGINE, call, upstream, grads)


BACKEND = split.backend("triton", _ENGINE, (_forward, _backward))

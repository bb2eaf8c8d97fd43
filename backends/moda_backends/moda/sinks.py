"""Adds attention sinks to any engine's result. A backward that gets the new lse needs no change."""

import torch
from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.moda.call import Upstream
from moda_backends.moda.kernels import sinks as kernels
from moda_backends.triton_common.launch import dense, view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.tiles import head_rows


def _launch(kernel: object, out: Tensor, lse: Tensor, *args: object) -> None:
    _, tokens, heads, dim = out.shape
    sizes = (lse.numel(), tokens, heads, dim, head_rows(dim))
    start(kernel, ceil_div(lse.numel(), head_rows(dim)), view(out), lse, *args, *sizes)


@cached
def add(out: Tensor, lse: Tensor, sinks: Tensor, offsets: Tensor | None) -> None:
    """Updates out and lse in place."""
    sequences = 0 if offsets is None else len(offsets) - 1
    _launch(kernels.forward, out, lse, dense(sinks), dense(offsets), sequences)


@cached
def gradient_rows(upstream: Upstream, sinks: Tensor) -> Tensor:
    """Each query's share of the sinks' gradient, shaped as lse."""
    out, lse, dout, dlse, *_ = upstream
    rows = torch.empty_like(lse)
    _launch(kernels.backward, out, lse, dense(sinks), view(dout), dense(dlse), rows)
    return rows

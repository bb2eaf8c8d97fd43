"""Turns a gated call's gradient into one for each part's ordinary backward."""

import torch
from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.moda.call import Upstream
from moda_backends.moda.kernels import gate as kernels
from moda_backends.triton_common.launch import dense, view
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.tiles import head_rows


@cached
def _made(upstream: Upstream, gate: Tensor) -> tuple[Tensor, ...]:
    out, lse, dout, _, shift, sequence_lse = upstream
    assert shift is not None
    _, tokens, heads, dim = out.shape
    wide = [out.new_empty(out.shape) for _ in range(3)]
    narrow = [torch.empty_like(lse) for _ in range(2)]
    given = kernels.Given(view(out), lse, view(dout), view(shift), sequence_lse, dense(gate))
    made = kernels.Made._make((*map(view, wide), *narrow))
    sizes = torch.finfo(out.dtype).eps, lse.numel(), tokens, heads, dim, head_rows(dim)
    start(kernels.backward, ceil_div(lse.numel(), head_rows(dim)), given, made, *sizes)
    return *wide, *narrow


def upstreams(upstream: Upstream, gate: Tensor, dgate: Tensor | None) -> tuple[Upstream, Upstream]:
    """Fills `dgate`, and returns what the sequence part and the depth part each take."""
    assert upstream.sequence_lse is not None
    sequence_out, sequence_dout, depth_dout, depth_dlse, rows = _made(upstream, gate)
    if dgate is not None:
        dgate.copy_(rows.sum((0, 2)))
    of_sequence = Upstream(sequence_out, upstream.sequence_lse, sequence_dout, None)
    return of_sequence, Upstream(upstream.out, upstream.lse, depth_dout, depth_dlse)

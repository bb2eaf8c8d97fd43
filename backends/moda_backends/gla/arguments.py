"""A call's tensors and sizes, as all of its kernels take them."""

from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.gla.call import GLACall
from moda_backends.gla.operator import chunks_of
from moda_backends.triton_common.bounds import Limits
from moda_backends.triton_common.launch import dense
from moda_backends.triton_common.views import View


def gate_view(g: Tensor | None) -> View | None:
    return None if g is None else View._make((g, *(*g.stride(), 0)[:4], ()))


def state_view(state: Tensor | None, by_keys: bool = False) -> View | None:
    """[N, H, K, V], with a row for each column of v, or of k."""
    if state is None:
        return None
    sequence, head, key, value = state.stride()
    row, column = (key, value) if by_keys else (value, key)
    return View(state, sequence, row, head, column)


def limits(call: GLACall) -> Limits:
    offsets = dense(call.cu_seqlens)
    return Limits(offsets, offsets, None, None)


def head_chunks(call: GLACall) -> int:
    return chunks_of(call) * call.v.shape[2]


def job_count(call: GLACall, columns: int, tile: int) -> int:
    """For each head. The rows after the last offset count as a sequence."""
    return (call.sequences + (call.cu_seqlens is not None)) * ceil_div(columns, tile)

"""Our kernels as operators, and the shapes that a compiler must know without importing Triton."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.core.tensors import ceil_div
from moda_backends.core.wiring import Backprop, InModule
from moda_backends.gla.call import GLACall
from moda_backends.gla.tiles import chunk_size


def work_dtype(call: GLACall) -> torch.dtype:
    return torch.bfloat16 if call.q.dtype == torch.bfloat16 else torch.float32


def chunks_of(call: GLACall) -> int:
    """Packed sequences each start a chunk, and so do the rows after the last offset."""
    batch, tokens, _, _ = call.q.shape
    size = chunk_size(call.q.dtype)
    if call.cu_seqlens is None:
        return batch * ceil_div(tokens, size)
    return tokens // size + call.sequences + 1


def empty_gated(call: GLACall) -> tuple[Tensor, ...]:
    """The tensors that `chunks.prepare` writes."""
    q, (*rows, heads, _), dim = call.q, call.v.shape, call.q.shape[3]
    size = chunk_size(q.dtype)
    by_token = [q.new_empty(*rows, heads, x, dtype=work_dtype(call)) for x in (dim, dim, size)]
    by_chunk = chunks_of(call), 1, heads, dim
    return *by_token, *(q.new_empty(by_chunk, dtype=x) for x in (torch.float32, torch.int8))


class _Keeping(InModule):
    """Keeps the gated tensors for the backward, since making them is a fifth of the whole time."""

    kept_results = slice(2, None)

    def forward(self, call: GLACall) -> Any:
        return self._module().forward(call, keep=True)

    def empty_results(self, call: GLACall) -> tuple[Tensor, ...]:
        return *call.empty_results(), *empty_gated(call)

    def backward(self, backprop: Backprop, call: GLACall) -> Any:
        return self._module().backward(call, *backprop.dresults[:2], *backprop.results)


_LAUNCHERS = "moda_backends.gla.launchers"
_PLAIN = InModule("gla_in_triton", GLACall, _LAUNCHERS)
_KEEPING = _Keeping("gla_in_triton_keeping", GLACall, _LAUNCHERS)


def _is_worth_keeping(call: GLACall) -> bool:
    if not call.per_channel or not torch.is_grad_enabled():
        return False
    trains = any(isinstance(x, Tensor) and x.requires_grad for x in call)
    # Asking about lengths would tie a compiled graph to them.
    return trains and (torch.compiler.is_compiling() or not call.is_step)


def run(call: GLACall) -> tuple[Tensor, Tensor]:
    out, state, *_ = (_KEEPING if _is_worth_keeping(call) else _PLAIN)(call)
    return out, state

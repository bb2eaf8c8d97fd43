"""The backends of HSTU attention."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from moda_backends import recomputing
from moda_backends.protocol import Backend, HSTUCall
from moda_backends.pytorch import hstu as in_pytorch
from moda_backends.triton import support

_SIGNATURE = recomputing.Signature(
    HSTUCall,
    "Tensor q, Tensor k, Tensor v, Tensor seq_offsets, Tensor? num_targets, "
    "float alpha, SymInt scaling_seq_len, bool causal, SymInt max_attn_len, "
    "SymInt contextual_seq_len, SymInt min_full_attn_seq_len, SymInt? delta",
    differentiable=3,
    results=1,
    empty_results=lambda call: [call.q.new_empty(call.out_shape)],
)


def _in_triton() -> Any:
    from moda_backends.triton import hstu

    return hstu


def _backend(
    name: str, module: Callable[[], Any], objections: Callable[[HSTUCall], Iterable[str]]
) -> Backend[HSTUCall, Tensor]:
    run = recomputing.define(
        f"hstu_{name}",
        _SIGNATURE,
        lambda *args: [module().forward(*args)],
        lambda *args: module().backward(*args),
    )
    return Backend(name, lambda call: run(call)[0], objections)


TORCH = _backend("torch", lambda: in_pytorch, lambda call: ())
TRITON = _backend("triton", _in_triton, support.hstu_objections)

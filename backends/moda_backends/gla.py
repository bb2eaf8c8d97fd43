"""The backends of gated linear attention."""

from moda_backends import recomputing
from moda_backends.protocol import GLACall
from moda_backends.triton import support

_SIGNATURE = recomputing.Signature(
    GLACall,
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? initial_state, Tensor? cu_seqlens, "
    "float scale, bool return_state",
    differentiable=5,
    results=2,
    empty_results=GLACall.empty_results,
)

TORCH = recomputing.backend("gla", "torch", _SIGNATURE, lambda call: ())
TRITON = recomputing.backend("gla", "triton", _SIGNATURE, support.gla_objections)

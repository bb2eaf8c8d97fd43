"""The backends of HSTU attention."""

from moda_backends import recomputing
from moda_backends.protocol import HSTUCall
from moda_backends.triton import support

_SIGNATURE = recomputing.Signature(
    HSTUCall,
    "Tensor q, Tensor k, Tensor v, Tensor seq_offsets, Tensor? num_targets, float alpha, "
    "SymInt scaling_seq_len, bool causal, SymInt max_attn_len, SymInt contextual_seq_len, "
    "SymInt min_full_attn_seq_len, SymInt? delta",
    differentiable=3,
    results=1,
    empty_results=lambda call: [call.q.new_empty(call.out_shape)],
)

TORCH = recomputing.backend("hstu", "torch", _SIGNATURE, lambda call: ())
TRITON = recomputing.backend("hstu", "triton", _SIGNATURE, support.hstu_objections)

"""The backends of gated linear attention."""

from collections.abc import Iterator

from moda_backends.core.backend import Backend
from moda_backends.core.wiring import InModule
from moda_backends.gla import operator
from moda_backends.gla.call import GLACall
from moda_backends.triton_common.support import (
    DTYPES,
    MAX_QUERY_ROWS,
    MAX_TOKENS,
    tensor_objections,
)

_MAX_HEAD_SIZE = 512
_MAX_STATES = 2**22  # each takes up to 256 programs


def _objections(call: GLACall) -> Iterator[str]:
    batch, tokens, heads, _ = call.v.shape
    yield from tensor_objections(call.q, call.v, _MAX_HEAD_SIZE)
    if call.g is not None and call.g.dtype not in DTYPES:
        yield f"needs g in float16, bfloat16 or float32, got {call.g.dtype}"
    too_many = call.sequences * heads >= _MAX_STATES
    if too_many or tokens > MAX_TOKENS or batch * tokens * heads > MAX_QUERY_ROWS:
        yield "needs at most 2^28 tokens a row, under 2^31 rows of v and under 2^22 states"


_PYTORCH = InModule("gla_in_torch", GLACall, "moda_backends.gla.pytorch")
TORCH = Backend("torch", _PYTORCH, lambda call: (), GLACall.newer_options())
TRITON = Backend("triton", operator.run, _objections, GLACall.newer_options())

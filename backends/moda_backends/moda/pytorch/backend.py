"""The `torch` backend."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moda_backends.core import autocast, private
from moda_backends.core.backend import Backend
from moda_backends.core.gpu import describe
from moda_backends.moda.call import MoDACall, MoDAResult, Passes
from moda_backends.moda.operator import MoDA
from moda_backends.moda.pytorch import dense, gated
from moda_backends.moda.pytorch.visibility import is_static

_SUPPORTS = (
    "softcap", "sinks", "key_mask", "first_key", "block_table", "partial",
    "depth_gate", "dropout_p",
)  # fmt: skip
_PASSES = Passes(gated.forward, gated.backward)
_run_in_chunks = MoDA("torch", _PASSES).run


@private.constant
def _has_fused_sdpa(device: torch.device, dtype: torch.dtype) -> bool:
    """Without a fused kernel, SDPA holds all Tq x Tk logits at once."""
    half = dtype in (torch.float16, torch.bfloat16)
    if not torch.backends.cuda.flash_sdp_enabled():  # The CPU obeys this switch too.
        return False
    if device.type == "cuda":
        built = torch.backends.cuda.is_flash_attention_available()
        return half and built and describe(device).capability >= 80
    return device.type == "cpu" and (half or dtype in (torch.float32, torch.float64))


def _suits_sdpa(call: MoDACall) -> bool:
    q, k, v = call.q, call.k, call.v
    plain = call.depth_k is None and call.depth_bias is None and call.window is None
    plain = plain and call.softcap is None and call.sinks is None
    plain = plain and call.depth_gate is None and call.dropout_p is None
    # SDPA aligns its causal mask to the first key, and we to the last.
    same_mask = not call.causal or q.shape[1] in (1, k.shape[1])
    same_size = q.shape[3] == v.shape[3] and q.numel() > 0 and k.numel() > 0
    if not (plain and same_mask and same_size and is_static(call)) or call.return_lse:
        return False
    batch, _, heads, dim = q.shape
    within_gpu_limits = dim <= 128 and dim % 8 == 0 and batch < 2**16 and heads < 2**16
    return _has_fused_sdpa(q.device, q.dtype) and (q.is_cpu or within_gpu_limits)


def _sdpa(call: MoDACall) -> Tensor:
    # The CPU's kernel adds gradients up in the input dtype. Fresh copies also have the strides and
    # alignment that the fused kernels need.
    dtype = call.lse_dtype if call.q.is_cpu else call.q.dtype
    q, k, v = (
        x.to(dtype, copy=True, memory_format=torch.contiguous_format)
        for x in (call.q, call.k, call.v)
    )
    causal = True if call.causal and q.shape[1] > 1 else False  # not a symbolic bool
    with autocast.off(q.device):
        if q.is_cpu:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            options: dict[str, Any] = {"is_causal": causal, "scale": call.scale, "enable_gqa": True}
            out = F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
        else:
            # Left to choose, SDPA may take cuDNN, whose gradients are not always finite, and
            # `sdpa_kernel` would switch the choice for every thread.
            sizes = None, None, q.shape[1], k.shape[1]
            out, *_ = private.flash_forward(q, k, v, *sizes, 0.0, causal, False, scale=call.scale)
    return out.to(call.q.dtype).contiguous()


def _run(call: MoDACall) -> MoDAResult:
    if private.is_exporting():
        with autocast.off(call.q.device):
            return dense.attend(call)
    return (_sdpa(call), None) if _suits_sdpa(call) else _run_in_chunks(call)


BACKEND = Backend("torch", _run, lambda call: (), _SUPPORTS, _passes=_PASSES)

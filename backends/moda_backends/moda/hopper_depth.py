"""Launches the depth kernels that are written for a few of Hopper's SMs."""

import math
from typing import Any

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import power_of_two
from moda_backends.moda import eight_bit
from moda_backends.moda.call import Upstream, sequence_count
from moda_backends.moda.depth import DepthCall, Queue, Targets, kernel_grads, kernel_inputs
from moda_backends.moda.kernels import hopper_depth as kernels
from moda_backends.moda.kernels.depth import Results
from moda_backends.triton_common.launch import constants, view
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.tiles import width

_WORKERS = 12  # for each SM
_TILE, _STAGES = 2048, 2  # elements of keys
_REGS = None
_LAYOUT = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)


def _tile(call: DepthCall) -> tuple[int, int]:
    """KV heads, and slots of each."""
    keys = max(16, _TILE // width(call.v_dim))
    most = min(kernels.QUERIES.value // power_of_two(call.group), keys // 8)
    pack = min(call.kv_heads & -call.kv_heads, most)
    return pack, keys // pack


def _described(call: DepthCall, slots: Tensor | None) -> TensorDescriptor | None:
    """As [B, T, Hkv, live slots, D]."""
    if slots is None:
        return None
    (batch, tokens, _, heads, dim), strides = slots.shape, slots.stride()
    shape = [batch, tokens, heads, call.current_depth, dim]
    block = [1, 1, *_tile(call), width(dim)]
    return TensorDescriptor(slots, shape, [strides[x] for x in (0, 1, 3, 2, 4)], block, _LAYOUT)


def _launch(kernel: Any, call: DepthCall, queue: Queue, *args: Any) -> None:
    (batch, tokens, _, dim), (pack, slots) = call.q.shape, _tile(call)
    in_eight_bits = eight_bit.holds(call)
    keys = _described(call, call.depth_k)
    values = None if in_eight_bits else _described(call, call.depth_v)
    sizes = (dim, width(dim), call.kv_heads, call.group, pack, slots, _STAGES, in_eight_bits)
    args += (kernel_inputs(call), kernels.Config(*constants(*sizes)), call.scale)
    jobs = batch * tokens * call.kv_heads // pack
    args += (sequence_count(call), tokens, call.current_depth, queue.jobs, jobs, queue.sms)
    programs = min(jobs, _WORKERS * describe(call.q.device).sms)
    start(kernel, programs, keys, values, *args, num_warps=1, maxnreg=_REGS)


def forward(call: DepthCall, out: Tensor, lse: Tensor, queue: Queue) -> None:
    _launch(kernels.forward, call, queue, Results(view(out), lse, None, None))


def backward(call: DepthCall, upstream: Upstream, to: Targets, queue: Queue) -> None:
    targets = _described(call, to.keys), _described(call, to.values)
    grads = kernel_grads(upstream, to._replace(keys=None, values=None))
    _launch(kernels.backward, call, queue, *targets, grads, to.place, to.width)

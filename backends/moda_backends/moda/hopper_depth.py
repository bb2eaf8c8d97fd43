"""Launches the depth kernels that are written for a few of Hopper's SMs."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moda_backends.core.gpu import describe
from moda_backends.moda import eight_bit
from moda_backends.moda.call import Upstream, sequence_count
from moda_backends.moda.depth import WORKERS, DepthCall, Queue, Targets, kernel_grads, kernel_inputs
from moda_backends.moda.kernels import hopper_depth as kernels
from moda_backends.moda.kernels.depth import Results
from moda_backends.moda.kernels.ring import Config
from moda_backends.moda.tiles import hopper_depth_tile
from moda_backends.triton_common import bulk
from moda_backends.triton_common.launch import constants, view
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.tiles import width

_STAGES = 2


def _launch(kernel: Any, call: DepthCall, queue: Queue, *args: Any, written: Any = ()) -> None:
    batch, tokens, _, dim = call.q.shape
    writes, in_eight_bits = any(x is not None for x in written), eight_bit.holds(call)
    pack, slots = hopper_depth_tile(writes, call.kv_heads, call.group, dim)

    def described(tensor: Tensor) -> TensorDescriptor:
        shape = [batch, tokens, call.kv_heads, call.current_depth, dim]
        strides = [tensor.stride()[axis] for axis in (0, 1, 3, 2, 4)]
        block = [1, 1, pack, slots, width(dim)]
        return TensorDescriptor(tensor, shape, strides, block, bulk.LAYOUT)

    copied = (call.depth_k, None if in_eight_bits else call.depth_v, *written)
    sizes = (dim, width(dim), call.kv_heads, call.group, pack, slots, _STAGES, in_eight_bits)
    args = (*(None if x is None else described(x) for x in copied), *args, kernel_inputs(call))
    args += (Config(*constants(*sizes)), call.scale, sequence_count(call), tokens)
    jobs = batch * tokens * call.kv_heads // pack
    args += (call.current_depth, queue.jobs, jobs, queue.sms)
    start(kernel, min(jobs, WORKERS * describe(call.q.device).sms), *args, num_warps=1)


def forward(call: DepthCall, out: Tensor, lse: Tensor, queue: Queue) -> None:
    _launch(kernels.forward, call, queue, Results(view(out), lse, None, None, None, None))


def backward(call: DepthCall, upstream: Upstream, to: Targets, queue: Queue) -> None:
    grads = kernel_grads(upstream, to._replace(keys=None, values=None))
    _launch(kernels.backward, call, queue, grads, to.place, to.width, written=(to.keys, to.values))

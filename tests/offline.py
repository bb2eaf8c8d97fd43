"""Compiles what the launchers would launch, for a GPU that is not here.

Run as `python -m tests.offline TARGET {binary,layout} JOB...`. Each kernel gets a JSON line.
`layout` stops once shared memory is laid out, which takes a fifth of the time.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia

from moda_backends import ledger
from moda_backends.gpu import Gpu
from moda_backends.ops import DepthGrads, Upstream, empty_results
from moda_backends.protocol import GLACall, HSTUCall, MoDACall
from moda_backends.triton import depth, fused, gla, heads, hstu, offsets, overlap, sequence
from tests.descriptors import bad_descriptors

GPUS = {
    "sm80": Gpu(80, 166_912, 108),
    "sm86": Gpu(86, 101_376, 82),
    "sm90": Gpu(90, 232_448, 132),
    "sm100": Gpu(100, 232_448, 148),
}


class LaidOut(BaseException):
    pass


@contextlib.contextmanager
def stopping_at_the_layout():
    lower = nvidia.CUDABackend.make_llir

    def lay_out(backend, module, *args):
        def stop(passes_so_far, *_):
            passes_so_far.run(module, "layout")
            raise LaidOut(module.get_int_attr("ttg.shared"))

        with mock.patch.object(nvidia.nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            return lower(backend, module, *args)

    with mock.patch.object(nvidia.CUDABackend, "make_llir", lay_out):
        yield


@contextlib.contextmanager
def compiling_for(gpu):
    """Launches compile and do not run. Yields a report on each distinct kernel."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", gpu.capability, 32)
    driver.get_current_device.return_value = gpu
    triton.runtime.driver.set_active(driver)
    run, kernels = triton.JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        try:
            kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
            key, shared, cubin = kernel.hash, kernel.metadata.shared, kernel.asm["cubin"]
        except LaidOut as stopped:
            key, (shared,), cubin = len(kernels), stopped.args, None
        kernels[key] = (f"{function.__module__.split('.')[-1]}.{function.__name__}", shared, cubin)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(sequence, "describe", lambda device: gpu),
        mock.patch.object(hstu, "describe", lambda device: gpu),
        mock.patch.object(gla, "describe", lambda device: gpu),
    ):
        yield kernels


def make_call(dim, dtype, batch=2, tq=512, tk=None, group=4, slots=24, **options):
    def empty(*shape):
        return torch.empty(batch, *shape, dim, dtype=dtype, device="meta")

    k, depth_k = empty(tk or tq, 2), empty(tq, slots, 2)
    fields = dict.fromkeys(MoDACall._fields) | {"q": empty(tq, 2 * group), "k": k, "v": k}
    fields |= {"depth_k": depth_k, "depth_v": depth_k, "current_depth": slots, "scale": 0.1}
    return MoDACall(**fields | {"causal": True, "depth_chunk": 1} | options)


def train(call, addends=(None, None)):
    out, lse = depth.forward(call, sequence.forward(call))
    upstream = Upstream(out, lse, out, lse if call.return_lse else None)
    dq, _, _ = sequence.backward(call, upstream)
    slots = (call.depth_k, call.depth_v)
    depth.backward(call, upstream, DepthGrads(*slots, call.depth_bias, addends), dq)


def train_fused(call):
    out, lse = fused.forward(call)
    fused.backward(call, Upstream(out, lse, out, None), call.depth_k, call.depth_v)


def train_overlapped(call):
    out, lse = overlap.forward(call, lambda: empty_results(call))
    slots = (call.depth_k, call.depth_v)
    grads = DepthGrads(*slots, call.depth_bias, slots, ledger.start(call))
    overlap.backward(call, Upstream(out, lse, out, None), grads, lambda: (out, out, out))


def through_a_ledger(call):
    (out, lse), slots = empty_results(call), (call.depth_k, call.depth_v)
    grads = DepthGrads(*slots, call.depth_bias, slots, ledger.start(call))
    depth.backward(call, Upstream(out, lse, out, None), grads, out)
    depth.settle(grads.ledger, torch.cat(slots, 3))


def norm_and_rotate(x):
    angles = x.new_empty(x.shape[1], x.shape[3] // 2, dtype=torch.float32)
    transform = heads.Transform(x.new_empty(x.shape[3]), angles, angles, 1e-6)
    heads.backward(heads.forward(x, transform), x, transform)


def hstu_call(dim, dtype, tokens=512, delta=None, targets=False, options=(True, 0, 0, 0)):
    q, k = (
        torch.empty(x, 4, dim, dtype=dtype, device="meta")
        for x in (2 * (delta or 0) or tokens, tokens)
    )
    bounds = torch.empty(3, dtype=torch.int32, device="meta")
    targets = bounds[:2] if targets else None
    return HSTUCall(q, k, k, bounds, targets, 0.1, tokens, *options, delta)


def train_hstu(call):
    hstu.backward(call, *hstu.forward(call))


def train_gla(dim, dtype, gate_axes, tokens=512, batch=1, states=False, offsets=None):
    q = torch.empty(batch, tokens, 2, dim, dtype=dtype, device="meta")
    g = q.new_empty(q.shape[:gate_axes], dtype=torch.float32) if gate_axes else None
    call = GLACall(q, q, q, g, None, offsets, 0.1, states)
    if states:
        call = call._replace(initial_state=q.new_empty(call.state_shape, dtype=torch.float32))
    gla.backward(call, *gla.forward(call))


def half_tiles(dtype=torch.bfloat16):
    for dim in (64, 128, 256):
        train(make_call(dim, dtype))
        sequence.forward(make_call(dim, dtype, tq=1, tk=4096))
        train_hstu(hstu_call(dim, dtype))
        hstu.forward(hstu_call(dim, dtype, delta=16))
        wide = make_call(dim, dtype, group=128)
        out, lse = depth.forward(wide, empty_results(wide))
        grads = DepthGrads(wide.depth_k, wide.depth_v, None, (wide.depth_k, wide.depth_v))
        depth.backward(wide, Upstream(out, lse, out, None), grads, out)
    for gate_axes in (3, 4):
        train_gla(512, dtype, gate_axes, states=True)
    through_a_ledger(make_call(256, dtype))
    norm_and_rotate(wide.q)


def float32_tiles():
    half_tiles(torch.float32)


def every_option():
    index = torch.empty(3, dtype=torch.int32, device="meta")
    bias = torch.empty(6, device="meta")
    packed = {"cu_seqlens_q": index, "cu_seqlens_k": index, "depth_bias": bias, "return_lse": True}
    train(make_call(72, torch.float16, batch=1, group=3, **packed))
    call = make_call(16, torch.float16, kv_start=index, kv_end=index.long(), depth_chunk=32)
    train(call, addends=(call.depth_k, call.depth_v))
    through_a_ledger(make_call(72, torch.float16, batch=1, group=3, **packed))
    norm_and_rotate(call.q)
    offsets.divide(index, 9, 512)
    train_fused(make_call(64, torch.bfloat16))
    train_overlapped(make_call(64, torch.float16, batch=1, group=3, **packed))
    train_gla(24, torch.float16, 4, states=True, offsets=index)
    train_gla(24, torch.bfloat16, 0, tokens=1, states=True)
    train_hstu(hstu_call(24, torch.bfloat16, targets=True))


def usual_sizes():
    for dim in (64, 128):
        train(make_call(dim, torch.bfloat16))
        train_hstu(hstu_call(dim, torch.bfloat16))
    for gate_axes in (3, 4):
        train_gla(128, torch.bfloat16, gate_axes)


def changing_sizes():
    for step, tokens in enumerate(range(100, 165)):
        options = {"batch": 1 + step % 8, "current_depth": step % 25, "causal": step % 2 == 0}
        train(make_call(64, torch.bfloat16, tq=tokens, **options))
        call = make_call(64, torch.bfloat16, tq=tokens, slots=17 + step)
        through_a_ledger(call)
        norm_and_rotate(call.q)
        train_hstu(hstu_call(16, torch.bfloat16, tokens, options=(step % 2 == 0, *[step] * 3)))
        train_gla(16, torch.bfloat16, 4, tokens, options["batch"])


def disassembled(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.check_output(command, text=True)


if __name__ == "__main__":
    target, extent, *jobs = sys.argv[1:]
    stopping = {"binary": contextlib.nullcontext, "layout": stopping_at_the_layout}[extent]
    with compiling_for(GPUS[target]) as compiled, stopping():
        for job in jobs:
            globals()[job]()
    for name, shared, cubin in compiled.values():
        bad = bad_descriptors(disassembled(cubin)) if cubin and target == "sm90" else []
        print(json.dumps({"name": name, "shared": shared, "bad descriptors": bad}))

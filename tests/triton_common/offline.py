"""Compiles what the launchers would launch, for a GPU that is not here.

Run as `python -m tests.triton_common.offline TARGET {binary,layout,source,key} JOB...`. Each kernel
gets a JSON line. `layout` stops once shared memory is laid out, which takes a fifth of the time,
`source` once its Python is read, and `key` as soon as Triton knows which build it needs.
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

from moda_backends.core.gpu import Gpu
from moda_backends.gla import hopper as gla_hopper
from moda_backends.gla import launchers as gla
from moda_backends.gla.call import GLACall
from moda_backends.hstu import launchers as hstu
from moda_backends.hstu.call import HSTUCall
from moda_backends.moda import (
    depth,
    fused,
    gate,
    hopper,
    offsets,
    overlap,
    sequence,
    serving,
    sinks,
)
from moda_backends.moda.call import DepthGrads, MoDACall, Upstream, empty_results
from moda_backends.norm_rope import launchers as norm_rope
from moda_backends.norm_rope.operator import NormRopeCall
from moda_backends.stream.buffer import Memory, write
from moda_backends.stream.call import NEITHER, UNCHANGED, Pair, SlotShape, Transform
from moda_backends.stream.gradient import Gradient
from moda_backends.stream.launchers import Step, decode, few_slots_backward
from tests.triton_common.descriptors import bad_descriptors
from tests.triton_common.helper_names import refusing_clashes
from tests.triton_common.operands import overwritten_operands

GPUS = {
    "sm80": Gpu(80, 166_912, 108),
    "sm86": Gpu(86, 101_376, 82),
    "sm90": Gpu(90, 232_448, 132),
    "sm100": Gpu(100, 232_448, 148),
}


class Stopped(BaseException):
    """Its arguments are the build's key and its shared memory, or None for what is unknown."""


@contextlib.contextmanager
def stopping_at_the_key():
    def stop(key, fn, **_):
        raise Stopped((fn.module, fn.name, str(key)), None)

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = stop
        yield


def stopping_at_the_source():
    def stop(*_):
        raise Stopped(object(), None)

    return mock.patch.object(nvidia.CUDABackend, "make_ttir", stop)


@contextlib.contextmanager
def stopping_at_the_layout():
    lower = nvidia.CUDABackend.make_llir

    def lay_out(backend, module, *args):
        def stop(passes_so_far, *_):
            passes_so_far.run(module, "layout")
            raise Stopped(object(), module.get_int_attr("ttg.shared"))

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
        if warmup:  # Its launch follows.
            return
        try:
            kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
            key, shared, cubin = kernel.hash, kernel.metadata.shared, kernel.asm["cubin"]
        except Stopped as stopped:
            (key, shared), cubin = stopped.args, None
        module = function.__module__.removeprefix("moda_backends.").replace(".kernels", "")
        kernels[key] = (f"{module}.{function.__name__}", shared, cubin)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(sequence, "describe", lambda device: gpu),
        mock.patch.object(overlap, "describe", lambda device: gpu),
        mock.patch.object(hstu, "describe", lambda device: gpu),
        mock.patch.object(gla, "describe", lambda device: gpu),
        mock.patch.object(sequence, "suits_hopper", lambda call: False),  # `on_hopper` has those.
        mock.patch.object(hstu, "_suits_one_pass", lambda call, dout: False),
        mock.patch.object(gla, "_suits_hopper", lambda call, dout=None: False),
        refusing_clashes(),
    ):
        yield kernels


def make_call(dim, dtype, batch=2, tq=512, tk=None, group=4, slots=24, **options):
    def empty(*shape):
        return torch.empty(batch, *shape, dim, dtype=dtype, device="meta")

    k, depth_k = empty(tk or tq, 2), empty(tq, slots, 2)
    fields = dict.fromkeys(MoDACall._fields) | {"q": empty(tq, 2 * group), "k": k, "v": k}
    fields |= {"depth_k": depth_k, "depth_v": depth_k, "current_depth": slots, "scale": 0.1}
    return MoDACall(**fields | {"causal": True, "depth_chunk": 1} | options)


def train(call):
    out, lse = depth.forward(call, sequence.forward(call))
    upstream = Upstream(out, lse, out, lse if call.return_lse else None)
    dq, _, _ = sequence.backward(call, upstream)
    slots = (call.depth_k, call.depth_v)
    depth.backward(call, upstream, DepthGrads(*slots, call.depth_bias), dq)


def with_masks_and_cap(dim, dtype):
    first_key = torch.empty(2, 512, dtype=torch.int64, device="meta")
    train(make_call(dim, dtype, softcap=50.0, key_mask=first_key.bool(), first_key=first_key))


def with_gate_and_dropout(dim, dtype):
    seed = torch.empty(2, dtype=torch.int32, device="meta")
    call = make_call(dim, dtype, dropout_p=0.1, dropout_seed=seed)
    train(call)
    call = call._replace(depth_gate=call.q[0, 0, :, 0], needs_grad=True, dropout_p=None)
    overlap.forward(call, lambda: empty_results(call))
    out, lse, *gated = depth.forward(call, empty_results(call))
    gate.upstreams(Upstream(out, lse, out, None, *gated), call.depth_gate, None)


def on_pages(dim, dtype, tokens, page, **options):
    table = torch.empty(2, 64, dtype=torch.int32, device="meta")
    call = make_call(
        dim, dtype, tq=tokens, tk=page, block_table=table, kv_end=table[:, 0], **options
    )
    sequence.forward(call)


def in_a_server(dim, dtype):
    for tokens in (1, 4096):
        call = make_call(dim, dtype, batch=1, tq=tokens)
        (out, lse), q, k = empty_results(call), call.q[0], call.k[0]
        slots, logits = (
            k.new_empty(tokens, 99, 2, 2, dim),
            (0.1, 50.0, *lse[0, :, :1].T.expand(3, -1)),
        )
        serving.step(out[0], lse[0], q, (k, k), slots, 70, True, serving.Logits(*logits))
    serving.write_cache(call.k, call.v, k, k, k.new_empty(tokens, dtype=torch.long))


def train_fused(call):
    out, lse = fused.forward(call)
    fused.backward(
        call, Upstream(out, lse, out, None), DepthGrads(call.depth_k, call.depth_v, None)
    )


def train_overlapped(call):
    out, lse = overlap.forward(call, lambda: empty_results(call))
    slots = (call.depth_k, call.depth_v)
    grads = DepthGrads(*slots, call.depth_bias)
    overlap.backward(call, Upstream(out, lse, out, None), grads, lambda: (out, out, out))


def through_a_stream(call, in_eight_bits=False, overlapped=False):
    k, slots = call.k, call.current_depth
    shape = SlotShape(*k.shape, call.v.shape[3])
    angles = k.new_empty(k.shape[1], k.shape[3] // 2, dtype=torch.float32)
    memory = Memory.empty(k, shape, slots + 2, in_eight_bits)
    by = Transform(k.new_empty(k.shape[3]), angles, angles, 1e-6)
    exact, rounded = memory.places(slots)
    if is_square := shape.dim == shape.v_dim:
        write(Pair(k, k), by, exact or Pair(k, k), rounded)
    if exact:
        index, per_head = k.new_empty(2, dtype=torch.long), k.new_empty(call.q.shape[2])
        tensors = call.q[:, :1], k, call.v, *memory, exact.k, index, index.bool()
        decode(Step(*tensors, per_head, per_head, slots % 2, 0.1, True))
    call = call._replace(depth_k=memory.depth_k, depth_v=memory.depth_v)
    gradient = Gradient(shape, k.dtype, k.device, slots)
    gradient, entry = gradient.plus(gradient.empty(slots)).with_entry(call.q, 0.1, 9)
    (out, lse), grads = empty_results(call), DepthGrads(None, None, call.depth_bias, entry)
    if overlapped:
        overlap.forward(call, lambda: (out, lse))
        overlap.backward(call, Upstream(out, lse, out, None), grads, lambda: (out, out, out))
    else:
        depth.forward(call, (out, lse))
        depth.backward(call, Upstream(out, lse, out, None), grads, out)
    gradient.of_last_slot(by if is_square else UNCHANGED, k, Pair(k, call.v), False, True)
    gradient.settled()


def slots_with_less(k):
    shape, angles = SlotShape(*k.shape, k.shape[3]), k.new_empty(k.shape[1], k.shape[3] // 2)
    call = make_call(k.shape[3], k.dtype, slots=3)
    gradient, entry = Gradient(shape, k.dtype, k.device, 3).with_entry(call.q, 0.1, 9)
    out, lse = empty_results(call)
    gradient.settled()
    for by in (UNCHANGED._replace(cos=angles, sin=angles), UNCHANGED._replace(weight=k[0, 0, 0])):
        write(Pair(k, k), by, *Memory.empty(k, shape, 4, True).places(0), k)
        few_slots_backward(call, Upstream(out, lse, out, None), out, NormRopeCall(out, *by), entry)
        gradient.of_last_slot(by, k, NEITHER, True, False)
        gradient.settled().of_last_slot(by, k, Pair(k, k), False, False)


def norm_and_rotate(x):
    angles = x.new_empty(x.shape[1], x.shape[3] // 2, dtype=torch.float32)
    call = NormRopeCall(x, x.new_empty(x.shape[3]), angles, angles, 1e-6)
    norm_rope.backward(call, *norm_rope.forward(call), x)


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


def gla_call(dim, dtype, gate_axes, tokens=512, batch=1, states=False, offsets=None):
    q = torch.empty(batch, tokens, 2, dim, dtype=dtype, device="meta")
    g = q.new_empty(q.shape[:gate_axes], dtype=torch.float32) if gate_axes else None
    call = GLACall(q, q, q, g, None, offsets, 0.1, states)
    if states:
        call = call._replace(initial_state=q.new_empty(call.state_shape, dtype=torch.float32))
    return call


def train_gla(call):
    gla.backward(call, *gla.forward(call))


def half_tiles(dtype=torch.bfloat16):
    for dim in (64, 128, 256):
        train(make_call(dim, dtype))
        sequence.forward(make_call(dim, dtype, tq=1, tk=4096))
        train_hstu(hstu_call(dim, dtype))
        hstu.forward(hstu_call(dim, dtype, delta=16))
        wide = make_call(dim, dtype, group=128)
        out, lse = depth.forward(wide, empty_results(wide))
        grads = DepthGrads(wide.depth_k, wide.depth_v, None)
        depth.backward(wide, Upstream(out, lse, out, None), grads, out)
    for gate_axes in (3, 4):
        train_gla(gla_call(512, dtype, gate_axes, states=True))
    through_a_stream(make_call(256, dtype))
    through_a_stream(make_call(256, dtype, group=8), in_eight_bits=True)
    norm_and_rotate(wide.q)


def masked_tiles():
    for dim in (64, 128, 256):
        with_masks_and_cap(dim, torch.bfloat16)
        with_masks_and_cap(dim, torch.float32)
        with_gate_and_dropout(dim, torch.bfloat16)
        in_a_server(dim, torch.bfloat16)
    for dim in (128, 256):
        for tokens in (1, 512):
            on_pages(dim, torch.bfloat16, tokens, 16)


def float32_tiles():
    half_tiles(torch.float32)


def every_option():
    index = torch.empty(3, dtype=torch.int32, device="meta")
    bias = torch.empty(6, device="meta")
    packed = {"cu_seqlens_q": index, "cu_seqlens_k": index, "depth_bias": bias, "return_lse": True}
    train(make_call(72, torch.float16, batch=1, group=3, **packed))
    call = make_call(16, torch.float16, kv_start=index, kv_end=index.long(), depth_chunk=32)
    train(call)
    through_a_stream(make_call(64, torch.bfloat16), overlapped=True)
    through_a_stream(make_call(64, torch.bfloat16), in_eight_bits=True)
    eight_bits = make_call(72, torch.float16, batch=1, group=3, **packed)
    through_a_stream(eight_bits, in_eight_bits=True, overlapped=True)
    through_a_stream(make_call(48, torch.float16)._replace(v=call.v), in_eight_bits=True)
    slots_with_less(call.k)
    norm_and_rotate(call.q)
    offsets.divide(index, 9, 512)
    train_fused(make_call(64, torch.bfloat16))
    with_masks_and_cap(64, torch.bfloat16)
    with_gate_and_dropout(64, torch.bfloat16)
    train_overlapped(make_call(64, torch.bfloat16, softcap=50.0))
    train_fused(make_call(64, torch.bfloat16, first_key=index))
    out, lse = empty_results(call)
    depth.forward(call._replace(depth_chunk=1, partial_out=out, partial_lse=lse), None)
    on_pages(64, torch.bfloat16, 1, 16)
    on_pages(72, torch.float16, 512, 24, batch=1, cu_seqlens_q=index)
    in_a_server(72, torch.float16)
    sinks.add(out, lse, bias, index)
    sinks.gradient_rows(Upstream(out, lse, out, lse), bias)
    train_overlapped(make_call(20, torch.float16, batch=1, group=3, **packed))  # not in Gluon
    train_gla(gla_call(24, torch.float16, 4, states=True, offsets=index))
    single = gla_call(24, torch.bfloat16, 0, tokens=1, states=True)
    train_gla(single._replace(q=single.q[:, :, :1], k=single.k[:, :, :1]))
    steps = gla_call(512, torch.bfloat16, 4, tokens=2, states=True, offsets=index)
    gla.forward(steps)
    train_hstu(hstu_call(24, torch.bfloat16, targets=True))
    train_hstu(hstu_call(72, torch.float16, delta=20, targets=True))


def mixed_alignment():
    """Only some of a kernel's tensors carry the mark of `View.aligned`."""
    call, narrow = make_call(32, torch.bfloat16), make_call(24, torch.bfloat16)
    wider = make_call(25, torch.bfloat16)
    q, k, slots = (x[..., :24] for x in (wider.q, wider.k, wider.depth_k))
    for each in (
        call._replace(v=narrow.v, depth_v=narrow.depth_v),
        narrow._replace(v=call.v, depth_v=call.depth_v),
        narrow._replace(depth_k=slots, depth_v=slots),
    ):
        train(each)
        train_fused(each)
    through_a_stream(narrow._replace(k=k))
    through_a_stream(narrow._replace(q=q), in_eight_bits=True)
    norm_and_rotate(q)
    hstu_values, gla_values = hstu_call(24, torch.bfloat16).v, gla_call(24, torch.bfloat16, 4).v
    train_hstu(hstu_call(32, torch.bfloat16)._replace(v=hstu_values))
    train_gla(gla_call(32, torch.bfloat16, 4)._replace(v=gla_values))


def usual_sizes():
    for dim in (64, 128):
        train(make_call(dim, torch.bfloat16))
        train_hstu(hstu_call(dim, torch.bfloat16))
    for gate_axes in (3, 4):
        train_gla(gla_call(128, torch.bfloat16, gate_axes))
    mamba = gla_call(128, torch.bfloat16, 3)
    shared, values = mamba.q[:, :, :1], gla_call(64, torch.bfloat16, 3).v
    train_gla(mamba._replace(q=shared, k=shared, v=values))


def on_hopper():
    index = torch.empty(2, 512, dtype=torch.int64, device="meta")
    masked = make_call(72, torch.float16, group=1, first_key=index, key_mask=index.bool())
    for call in (make_call(64, torch.bfloat16), sequence._without_depth(masked)):
        out, lse = hopper.forward(call)
        hopper.backward(call, Upstream(out, lse, out, None))
    call = hstu_call(128, torch.bfloat16, targets=True)
    hstu.backward_in_one_pass(call, call.q)
    for dim, v_dim in ((128, 64), (256, 128)):  # Between them, their scans have every width.
        call = gla_call(dim, torch.bfloat16, 3, states=True, offsets=index[0, :3].int())
        call = call._replace(v=gla_call(v_dim, torch.bfloat16, 3).v)
        gla_hopper.forward(call, state := call.empty_state())
        gla_hopper.backward(call, call.v, state, call.g, state)


def held_in_registers():
    """Queries that load an element at a time, in a kernel whose two products have one shape."""
    for dim in (64, 128):
        wider = hstu_call(dim + 8, torch.bfloat16)
        call = hstu_call(dim, torch.bfloat16)._replace(v=hstu_call(64, torch.bfloat16).v)
        hstu.forward(call._replace(q=wider.q[..., :dim]))


def changing_sizes():
    for step, tokens in enumerate(range(100, 165)):
        options = {"batch": 1 + step % 8, "current_depth": step % 25, "causal": step % 2 == 0}
        train(make_call(64, torch.bfloat16, tq=tokens, **options))
        call = make_call(64, torch.bfloat16, tq=tokens, slots=17 + step)
        through_a_stream(call)
        norm_and_rotate(call.q)
        train_hstu(hstu_call(16, torch.bfloat16, tokens, options=(step % 2 == 0, *[step] * 3)))
        train_gla(gla_call(16, torch.bfloat16, 4, tokens, options["batch"]))


def disassembled(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.check_output(command, text=True)


if __name__ == "__main__":
    target, extent, *jobs = sys.argv[1:]
    stops = {"layout": stopping_at_the_layout, "source": stopping_at_the_source}
    stops["key"] = stopping_at_the_key
    with compiling_for(GPUS[target]) as compiled, stops.get(extent, contextlib.nullcontext)():
        for job in jobs:
            globals()[job]()
    for name, shared, cubin in compiled.values():
        sass = disassembled(cubin) if cubin and target == "sm90" else ""
        bad = bad_descriptors(sass) + overwritten_operands(sass)
        print(json.dumps({"name": name, "shared": shared, "miscompiled": bad}))

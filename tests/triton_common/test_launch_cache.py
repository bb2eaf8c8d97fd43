"""A cached launcher launches what it would have launched."""

import copy
import functools
import gc
import os
import subprocess
import sys
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moda_backends.core import private
from moda_backends.moda import fused, overlap
from moda_backends.moda.depth import DepthCall
from moda_backends.triton_common import launch_cache
from moda_backends.triton_common.launch import view
from moda_dispatch.nn import DepthStream, KVCache, MoDAttention
from tests import models
from tests.gla import harness as gla
from tests.harness import DEVICE, HALF, ON_GPU, Case, Expected, needs_gpu, run
from tests.hstu import harness as hstu
from tests.triton_common import by_address


class Kernel:
    """Stands in for a Triton kernel and its compiled form, and lists the pointers it was given."""

    arg_names = ("out", "first", "second", "size", "TILE")
    function = packed_metadata = None

    def __init__(self):
        self.launches, self.through_triton = [], 0

    def __getitem__(self, grid):
        def launch(*args, TILE, **options):
            self.through_triton += 1
            self.run(*grid, *[None] * 8, *args, TILE)
            return self

        return launch

    def run(self, programs, *args):
        flat = [x for arg in args[8:] for x in (arg if isinstance(arg, tuple) else [arg])]
        self.launches.append([programs, *(x.data_ptr() if torch.is_tensor(x) else x for x in flat)])


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(launch_cache, "CACHED_DEVICES", ("cpu", "meta"))
    monkeypatch.setattr(private, "current_cuda_stream", mock.Mock())
    monkeypatch.setattr(private, "empty_on_gpu", by_address.empty_on_cpu)
    return Kernel()


def launcher(kernel, then=lambda out: out):
    @launch_cache.cached
    def launch(pair, tile):
        out = pair.first.new_empty(pair.first.shape)
        args = (out, view(pair.first), pair.second.contiguous(), len(out))
        launch_cache.start(kernel, out.numel(), *args, TILE=tile, num_warps=4)
        return then(out)

    def checked(first, second, tile=16):
        out = launch(Pair(first, second), tile)
        strided = (first.data_ptr(), 0, *first.stride(), mock.ANY)
        last = second.data_ptr() if second.is_contiguous() else mock.ANY
        assert kernel.launches[-1] == [out.numel(), out.data_ptr(), *strided, last, len(out), tile]
        assert out.shape == first.shape and out.dtype == first.dtype
        return out

    return checked


def fresh():
    return torch.zeros(4, 2, 8)


def test_the_third_call_skips_triton_and_has_its_own_tensors(kernel):
    launch = launcher(kernel)
    results = [launch(fresh(), fresh()) for _ in range(5)]
    assert kernel.through_triton == 2 and len({x.data_ptr() for x in results}) == 5


def test_a_recording_keeps_its_compiled_kernel_alive(kernel):
    """Nobody else does, if another thread's build takes its place in Triton's table."""
    built = []

    class Compiled:
        function, packed_metadata, run = None, None, mock.Mock()

    def build(*_, **__):
        built.append(weakref.ref(compiled := Compiled()))
        return compiled

    source = mock.MagicMock(arg_names=("x",), **{"__getitem__.return_value": build})
    launch = launch_cache.cached(lambda x: launch_cache.start(source, 1, x))
    for _ in range(3):
        launch(fresh())
    gc.collect()
    assert [x() is not None for x in built] == [False, True] and Compiled.run.call_count == 1


def test_new_sizes_compile_no_new_expressions(kernel):
    @launch_cache.cached
    def launch(x):
        launch_cache.start(kernel, 1, x, len(x), 0, 0, TILE=1)

    for x in [torch.zeros(size) for size in range(4, 80, 4) for _ in range(3)]:
        launch(x)
        assert kernel.launches[-1][1] == x.data_ptr()
    assert launch_cache._filler.cache_info().currsize == 2  # the launch's and the results'


def test_on_amd_the_size_of_a_tensors_memory_counts(kernel, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")

    @launch_cache.cached
    def launch(x):
        x.untyped_storage().size()  # as Triton asks there
        launch_cache.start(kernel, 1, x, 0, 0, 0, TILE=1)

    for size, through_triton in ((8, 1), (8, 2), (16, 2), (2**29, 3)):
        launch(torch.empty(size, device="meta")[:8])
        assert kernel.through_triton == through_triton


def test_a_descriptor_follows_its_tensor(kernel):
    from triton.tools.tensor_descriptor import TensorDescriptor

    @launch_cache.cached
    def launch(x):
        launch_cache.start(kernel, 1, TensorDescriptor.from_tensor(x, [1, 2, 8]), 0, 0, 0, TILE=1)

    tensors = [fresh() for _ in range(4)]
    for x in tensors:
        launch(x)
    assert [x[1].base.data_ptr() for x in kernel.launches] == [x.data_ptr() for x in tensors]
    assert kernel.through_triton == 2 and kernel.launches[-1][1].shape == x.shape


def test_a_launcher_that_returns_a_view_always_runs(kernel):
    launch = launcher(kernel, lambda out: out.narrow(0, 0, 4))
    for _ in range(4):
        launch(fresh(), fresh())
    assert kernel.through_triton == 4


def test_tensors_that_were_the_same_need_not_stay_so(kernel):
    launch, x = launcher(kernel), fresh()
    for second in (x, x, fresh()):
        launch(x, second)
    assert kernel.through_triton == 2


@pytest.mark.parametrize(
    ("first", "tile"),
    [
        (torch.zeros(5, 2, 8), 16),
        (torch.zeros(4, 4, 8)[:, :2], 16),
        (torch.zeros(4, 2, 8, dtype=torch.float16), 16),
        (torch.zeros(65)[1:].view(4, 2, 8), 16),
        (fresh().to("meta"), 16),
        (fresh(), 32),
    ],
    ids=["shape", "strides", "dtype", "alignment", "device", "option"],
)
def test_any_change_goes_through_triton(kernel, first, tile):
    launch = launcher(kernel)
    for _ in range(3):
        launch(fresh(), fresh())
    launch(first, fresh(), tile)
    assert kernel.through_triton == 3


@pytest.mark.parametrize(
    ("then", "second"),
    [
        (lambda out: out.fill_(1), fresh()),
        (lambda out: out.__setitem__(..., 1) or out, fresh()),
        (lambda out: out, fresh().mT),
    ],
    ids=["an operation", "an assignment", "a copy"],
)
def test_a_launcher_that_uses_pytorch_always_runs(kernel, then, second):
    launch = launcher(kernel, then)
    for _ in range(4):
        launch(fresh(), second)
    assert kernel.through_triton == 4


def attention(case, overlapped=False):
    with (
        mock.patch.object(overlap, "pays", return_value=overlapped),
        mock.patch.object(overlap, "SHORT", 0),  # or its launches depend on whether the GPU is idle
    ):
        run("triton", case.arguments())


def model(**options):
    stack = models.blocks(12, HALF, DEVICE, backend="triton", qk_norm=True, **options)
    models.streamed(stack, models.tokens(2, 7, like=stack)).sum().backward()


def after_frozen_layers():
    """Their slots need no gradient, so the backward is the fused one."""
    first, second = (MoDAttention(64, 2, backend="triton").to(DEVICE, HALF) for _ in range(2))
    x, stream = first.requires_grad_(False)(
        torch.ones(1, 64, 64).to(DEVICE, HALF), DepthStream.empty(2)
    )
    second(x, stream)[0].sum().backward()


USUAL_CALLS = {
    "fused": lambda: attention(Case(tq=64)),
    "split": lambda: attention(Case(dim=128, bias=True, lse=True)),
    "overlapped": lambda: attention(Case(dim=128), overlapped=True),
    "packed": lambda: attention(Case(tq=30, cu_q=(0, 9, 30))),
    "keys in parts": lambda: attention(Case(1, 1, 4096, kv_heads=1)),
    "queries in parts": lambda: attention(Case(1, 2048, 8, kv_heads=1, slots=None, causal=False)),
    "on the logits": lambda: attention(Case(softcap=9.0, sinks=True, lse=True)),
    "model": model,
    "after frozen layers": after_frozen_layers,
    "gla": lambda: gla.run("triton", gla.Case().arguments()),
    "gla by heads": lambda: gla.run(
        "triton", gla.Case("head", tq=4096 if ON_GPU else 9, dim=64).arguments()
    ),
    "hstu": lambda: hstu.run("triton", hstu.Case().arguments()),
}


@pytest.fixture
def through_triton(monkeypatch):
    import triton.runtime.interpreter

    kind = triton.JITFunction if ON_GPU else triton.runtime.interpreter.InterpretedFunction
    monkeypatch.setattr(kind, "run", launch := mock.MagicMock())
    monkeypatch.setattr(launch_cache, "CACHED_DEVICES", (DEVICE,))
    monkeypatch.setattr(private, "current_cuda_stream", lambda device: 0)
    if not ON_GPU:
        monkeypatch.setattr(private, "empty_on_gpu", by_address.empty_on_cpu)
    return launch


@pytest.mark.parametrize("name", USUAL_CALLS)
def test_every_launch_of_a_usual_call_is_cached(name, through_triton):
    """A pass that proves unrepeatable as a whole takes one more call to record its parts."""
    counts = []
    for _ in range(4):
        USUAL_CALLS[name]()
        counts.append(through_triton.call_count)
    assert 0 < counts[0] < counts[2] == counts[3]


def test_an_overlap_is_never_repeated_whole(through_triton):
    with mock.patch.object(overlap, "_together", wraps=overlap._together) as together:
        for _ in range(3):
            USUAL_CALLS["overlapped"]()
    assert together.call_count == 6


@pytest.mark.skipif(ON_GPU, reason="only Hopper fuses")
def test_the_call_after_frozen_layers_is_fused(through_triton):
    with mock.patch.object(fused, "backward", wraps=fused.backward) as backward:
        after_frozen_layers()
    assert backward.called


@torch.no_grad()
def test_growing_keys_send_only_two_layers_of_a_step_through_triton(through_triton):
    stack = models.blocks(8, HALF, DEVICE, backend="triton", depth_bias=0.0)
    caches = {block: KVCache() for block in stack}

    def with_cache(block, *args):
        return block(*args, cache=caches[block])

    for tokens in (5, 1, 1, 1):
        through_triton.reset_mock()
        models.streamed(stack, models.tokens(2, tokens, like=stack), with_cache)
    assert through_triton.call_count == 2


@pytest.mark.parametrize(("setting", "devices"), [("0", "()"), ("1", "('cuda',)")])
def test_the_switch(setting, devices):
    code = "from moda_backends.triton_common.launch_cache import *; print(CACHED_DEVICES)"
    environment = os.environ | {"MODA_LAUNCH_CACHE": setting}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == devices


@needs_gpu
@pytest.mark.parametrize("case", [Case(), Case(dim=128, cu_q=(0, 9, 30))], ids=["fused", "split"])
def test_cached_launches_give_the_right_result(case):
    import triton

    for _ in range(3):
        run("triton", case.arguments())
    args = case.arguments()
    args["v"].detach().neg_()
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
        Expected(args).check(run("triton", args))


@pytest.mark.kernels
@pytest.mark.parametrize("case", [Case(batch=1, tq=37), Case(dim=72)], ids=["fused", "split"])
def test_a_call_repeated_whole_gives_the_right_result(case, monkeypatch):
    if not ON_GPU:
        by_address.enable(monkeypatch)
    for _ in range(2):
        run("triton", case.arguments())
    args = case.arguments()
    args["depth_v"].detach().neg_()
    with mock.patch.object(fused, "_is_plain", side_effect=AssertionError):
        Expected(args).check(run("triton", args))


@pytest.mark.kernels
@pytest.mark.parametrize("case", [gla.Case(), gla.Case(tq=2, cu=(0, 1, 2))], ids=["kept", "step"])
def test_repeated_gla_gives_the_right_result(case, monkeypatch):
    if not ON_GPU:
        by_address.enable(monkeypatch)
    for _ in range(2):
        gla.run("triton", case.arguments())
    args = case.arguments()
    args["g"].detach().mul_(2)
    with mock.patch("moda_backends.gla.launchers._tiles", side_effect=AssertionError):
        gla.expected(args).check(gla.run("triton", args))


MODELS = {
    "plain": ({}, None, models.directly),
    "norm and bias": ({"qk_norm": True, "depth_bias": 0.0}, None, models.directly),
    "no rotation": ({"rope_theta": None}, None, models.directly),
    "unrotated depth": ({"rotate_depth": False}, None, models.directly),
    "8 bits": ({"qk_norm": True}, 8, models.directly),
    "recomputed": ({"qk_norm": True}, None, functools.partial(checkpoint, use_reentrant=True)),
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("name", MODELS)
def test_a_repeated_training_step_gives_the_same_bits(name, monkeypatch):
    options, bits, call = MODELS[name]
    stack = models.blocks(3, HALF, DEVICE, backend="triton", **options)
    x = models.tokens(2, 7, like=stack)

    def loss(x):
        stream = DepthStream.empty(6, slot_bits=bits)
        for block in stack:
            x, stream = call(block, x, stream)
        return models.loss_of(x)

    expected = copy.deepcopy(models.gradients(stack, x, lambda: loss(x)))
    launch_cache.forget()
    if not ON_GPU:
        by_address.enable(monkeypatch)
    earlier = [loss(-x), loss(2 * x)]  # alive together, so that each has other addresses
    for each in earlier:
        each.backward(retain_graph=True)
    with mock.patch.object(DepthCall, "of", wraps=DepthCall.of) as spy:
        got = models.gradients(stack, x, lambda: loss(x))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    # A CPU's plain copy, and the sum of a bias's gradient, are PyTorch's. Others repeat whole.
    assert spy.called == (name == "norm and bias" or (name == "no rotation" and not ON_GPU))


@pytest.mark.kernels
@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_interpreted_kernels_are_not_cached(kernel):
    args = Case(batch=1, tq=2).arguments()
    for _ in range(3):
        Expected(args).check(run("triton", args))

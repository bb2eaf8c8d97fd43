"""A replayed launcher launches what it would have launched."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch

from moda_backends.triton import replay
from moda_backends.triton.launch import rows
from tests.harness import ON_GPU, Case, Expected, needs_gpu, run


class Kernel:
    """Stands in for a Triton kernel and its compiled form, and lists the pointers it was given."""

    arg_names = ("out", "first", "second", "size", "TILE")

    def __init__(self):
        self.launches, self.through_triton = [], 0

    def __getitem__(self, grid):
        def launch(*args, stream=None, TILE=None, **options):
            self.through_triton += len(grid) == 1
            flat = [x for arg in args for x in (arg if isinstance(arg, tuple) else [arg])]
            flat = [x.data_ptr() if torch.is_tensor(x) else x for x in flat]
            self.launches.append([grid[0], *flat, *[TILE] * (len(grid) == 1)])
            return self

        return launch


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(replay, "is_replayable", lambda device: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", mock.Mock(), raising=False)
    return Kernel()


def launcher(kernel, then=lambda out: out):
    @replay.replayed
    def launch(pair, tile):
        out = pair.first.new_empty(pair.first.shape)
        args = (out, rows(pair.first), pair.second.contiguous(), len(out))
        replay.start(kernel, out.numel(), *args, TILE=tile, num_warps=4)
        return then(out)

    def checked(first, second, tile=16):
        out = launch(Pair(first, second), tile)
        view = (first.data_ptr(), 0, *first.stride())
        last = second.data_ptr() if second.is_contiguous() else mock.ANY
        assert kernel.launches[-1] == [out.numel(), out.data_ptr(), *view, last, len(out), tile]
        assert out.shape == first.shape and out.dtype == first.dtype
        return out

    return checked


def fresh():
    return torch.zeros(4, 2, 8)


def test_the_third_call_skips_triton_and_has_its_own_tensors(kernel):
    launch = launcher(kernel)
    results = [launch(fresh(), fresh()) for _ in range(5)]
    assert kernel.through_triton == 2 and len({x.data_ptr() for x in results}) == 5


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


@needs_gpu
@pytest.mark.parametrize("case", [Case(), Case(dim=128, cu_q=(0, 9, 30))], ids=["fused", "split"])
def test_real_launchers_are_replayed(case):
    import triton

    for _ in range(2):
        run("triton", case.arguments())
    args = case.arguments()
    args["v"].detach().neg_()
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
        Expected(args).check(run("triton", args))


@pytest.mark.kernels
@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_interpreted_kernels_are_not_replayed(kernel):
    args = Case(batch=1, tq=2).arguments()
    for _ in range(3):
        Expected(args).check(run("triton", args))

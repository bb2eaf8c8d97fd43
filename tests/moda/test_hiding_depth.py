"""The depth part inside the sequence kernels, and beside any engine."""

import gc
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moda_backends.moda import depth, fused, hiding, overlap
from moda_dispatch import moda_attention
from tests import models
from tests.harness import (
    BACKENDS,
    DEVICE,
    HALF,
    INPUTS,
    ON_GPU,
    Case,
    Expected,
    check,
    needs_gpu,
    needs_hopper,
    skip_if_it_objects,
    upstream_gradients,
    validated,
)
from tests.stream.test_ledger import Model

pytestmark = pytest.mark.kernels
engines = pytest.mark.parametrize("backend", BACKENDS[1:])

ONE_TILE = Case(batch=1, tq=37, heads=2, kv_heads=1, dim=16)
FUSED = {
    "default": Case(tq=37),
    "no group": replace(ONE_TILE, tq=70, heads=1, causal=False),
    "a group of 4": replace(ONE_TILE, tq=19, heads=4, slots=13, lse=True),
    "a group of 64": replace(ONE_TILE, tq=2, heads=64, slots=70),
    "unused slots": replace(ONE_TILE, slots=8, current_depth=3),
    "odd sizes": replace(ONE_TILE, dim=40, v_dim=24, layout="misaligned"),
    "slots outermost": replace(ONE_TILE, layout="outer", window=5),
    "rows with no key": replace(ONE_TILE, tk=2),
    "packed": replace(ONE_TILE, tq=80, cu_q=(0, 0, 5, 40), cu_k=(0, 4, 4, 13)),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name, deterministic):
    with mock.patch.object(fused, "backward", wraps=fused.backward) as spy:
        check("triton", FUSED[name])
    assert spy.called


def test_fused_with_slots_that_need_no_gradient():
    args = ONE_TILE.arguments()
    check("triton", args | {name: args[name].detach() for name in ("depth_k", "depth_v")})


@pytest.mark.parametrize(
    "change",
    [{"bias": True}, {"heads": 3}, {"tq": 9}, {"tk": 200}, {"kv_start": (3,)}, {"dim": 72}],
    ids=str,
)
def test_what_is_not_fused(change):
    assert not fused.suits_forward(validated(replace(ONE_TILE, **change).arguments()))


def without_data(tokens, heads, slots):
    q, k, depth = (
        torch.empty(1, tokens, *axes, 64, dtype=HALF, device="meta")
        for axes in ((heads,), (8,), (slots, 8))
    )
    return validated({"q": q, "k": k, "v": k, "depth_k": depth, "depth_v": depth})


@pytest.mark.parametrize(
    ("shape", "in_gluon", "is_fused"),
    [
        ((1024, 64, 64), False, True),
        ((16384, 64, 4), False, False),
        ((16384, 64, 4), True, True),
        ((4096, 16, 4), False, True),
        ((16384, 16, 64), False, False),  # overlapped instead
        ((16384, 16, 64), True, False),
    ],
)
def test_when_the_forward_is_fused(shape, in_gluon, is_fused, monkeypatch):
    monkeypatch.setattr("moda_backends.triton_common.launch.has_known_gluon", lambda: in_gluon)
    call = without_data(*shape)
    assert fused.suits_forward(call) == is_fused and fused.suits_forward(call._replace(window=64))


SMALL = Case(tq=300 if ON_GPU else 5, heads=8, kv_heads=4, slots=9, bias=True)
OVERLAPPED = {
    "default": SMALL,
    "lse, unused slots": replace(SMALL, lse=True, current_depth=4, layout="outer"),
    "a group of 3": replace(SMALL, heads=6, kv_heads=2, dim=128),
    "a group of 40": replace(SMALL, batch=1, heads=40, kv_heads=1),
    "misaligned": replace(SMALL, batch=1, layout="misaligned"),
    "rows with no key": replace(SMALL, tk=2, dtype=torch.float32, dim=24, v_dim=8),
    "packed": replace(SMALL, cu_q=(0, 0, 2, SMALL.tq - 1)),
}
if ON_GPU:  # flash-attn takes only the sequences that end well before any unused row.
    OVERLAPPED["packed, all used"] = replace(SMALL, cu_q=(0, 70, 300))
    OVERLAPPED["packed, long"] = replace(SMALL, tq=1200, cu_q=(0, 300, 650, 1190))


@engines
@pytest.mark.parametrize("name", OVERLAPPED)
def test_overlapped(backend, name, overlapping):
    check(backend, OVERLAPPED[name])
    assert overlapping.call_count >= 2


# On Hopper, these take each tile of the kernels in Gluon, with more jobs than warps.
MANY_JOBS = replace(SMALL, tq=400, slots=35)
IN_GLUON = {
    "no group": replace(MANY_JOBS, heads=8, kv_heads=8, bias=False, dtype=torch.float16),
    "one slot": replace(MANY_JOBS, current_depth=1, dim=128, lse=True),
    "a group of 3": replace(MANY_JOBS, heads=12, dim=56, softcap=2.0, layout="outer"),
    "a group of 5": replace(MANY_JOBS, heads=15, kv_heads=3, dim=72, layout="sliced"),
    "a group of 8": replace(MANY_JOBS, heads=32, slots=70, current_depth=65),
    "packed": replace(MANY_JOBS, heads=16, dim=128, cu_q=(0, 0, 150, 370), lse=True),
}


@needs_hopper
@pytest.mark.parametrize("name", IN_GLUON)
def test_the_kernels_for_hopper(name, overlapping, deterministic):
    with mock.patch.object(depth, "_launch", side_effect=AssertionError):
        check("triton", IN_GLUON[name])


@needs_hopper
@pytest.mark.parametrize(("group", "dim"), [(2, 64), (2, 128), (3, 80), (8, 64)])
def test_the_kernels_for_hopper_fill_a_ledger(group, dim, overlapping):
    with mock.patch.object(depth, "_launch", side_effect=AssertionError):
        Model(first=30, layers=5, shape=(2, 200, 4, dim), group=group, dtype=HALF).check()


def test_overlapped_with_a_ledger(overlapping):
    assert Model(first=17, layers=2, shape=(1, 2, 4, 16)).check() == []
    assert overlapping.call_count == 4


@pytest.mark.parametrize(
    ("shape", "pays"),
    [
        ((16384, 16, 64), True),
        ((1024, 16, 64), False),  # It saves less than its launches are worth.
        ((4096, 16, 36), False),  # The host would take longer over it than the GPU.
        ((16384, 256, 64), False),  # q is too large to merge
    ],
)
def test_when_overlapping_pays(shape, pays):
    call = without_data(*shape)
    assert overlap.pays(call) == pays and not overlap.pays(call._replace(window=64))


@needs_gpu
def test_overlapping_is_deterministic(overlapping, deterministic, monkeypatch):
    model = Model(first=20, layers=3, shape=(1, 2048, 4, 64), dtype=HALF)

    def gradients():
        for x in model.inputs.values():
            x.grad = None
        model.loss().backward()
        return [x.grad for x in model.inputs.values()]

    model.check()
    first = gradients()
    for sms in (2, 44, 132) * 6:
        monkeypatch.setattr(hiding.Costs, "sms", sms)
        assert all(map(torch.equal, gradients(), first))
    monkeypatch.setattr(overlap, "SHORT", torch.inf)
    monkeypatch.setattr(overlap, "_gpu_waits_for_host", lambda *_: True)
    assert all(map(torch.equal, gradients(), first))


@needs_gpu
def test_the_host_is_the_limit_once_the_gpu_has_caught_up():
    main = torch.cuda.current_stream()
    torch.cuda._sleep(1_000_000_000)
    assert not overlap._gpu_waits_for_host(main)
    torch.cuda.synchronize()
    assert overlap._gpu_waits_for_host(main)


@needs_gpu
@engines
@pytest.mark.parametrize("graphed", [False, True])
def test_overlapping_keeps_the_order_of_its_stream(backend, graphed, overlapping):
    args = SMALL.arguments()
    skip_if_it_objects(backend, args)
    inputs, (dout,) = [args[name] for name in INPUTS], upstream_gradients([args["q"]], HALF)

    def step():
        torch.cuda._sleep(10_000_000)  # A depth kernel that did not wait would see the old slots.
        args["depth_v"].data.neg_()
        out = moda_attention(**args, backend=backend)
        return [x.clone() for x in (out.detach(), *torch.autograd.grad(out, inputs, dout))]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = [step() for _ in range(4)][-1]
    if graphed:
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        graph.replay()
    torch.cuda.synchronize()
    expected = Expected(args)
    expected.check(dict(zip(expected.exact, results, strict=True)))


def test_blocks_add_the_two_parts_of_dq(overlapping, monkeypatch):
    monkeypatch.setattr("moda_backends.stream.attention.FEW_SLOTS", 0)  # They never overlap.
    stack = models.blocks(3, torch.float32, DEVICE, qk_norm=True, backend="triton")
    x = models.tokens(2, 3, like=stack)
    got, expected = (
        models.gradients(stack, x, lambda run=run: models.loss_of(run(stack, x)))
        for run in (models.streamed, models.concatenated)
    )
    models.assert_same(got, expected, 1e-4)
    assert overlapping.call_count == 4


@needs_gpu
@engines
def test_an_overlap_that_runs_out_of_memory_keeps_none(backend, overlapping):
    args = replace(SMALL, slots=64).arguments()
    skip_if_it_objects(backend, args)
    together = overlapping._mock_wraps

    def step():
        torch.autograd.grad(moda_attention(**args, backend=backend).sum(), args["depth_k"])

    def allocated():
        # Autograd's thread holds its last graph and results until it gets Python's lock. Once it
        # has run another, it has let go of them.
        torch.ones((), device=DEVICE, requires_grad=True).sin().backward()
        time.sleep(0.2)
        gc.collect()
        return torch.cuda.memory_allocated()

    def failing(call, costs, depth_part, sequence_part):
        def too_large():
            return call.q.new_empty(2**45) if len(parts) == fails_at else sequence_part()

        parts.append(None)
        return together(call, costs, depth_part, too_large)

    overlap._together = failing  # The fixture puts the real one back. Its spy would keep tensors.
    parts, fails_at = [], 0
    step()
    before = allocated()
    for fails_at in (1, 2):  # noqa: B007 (the forward, then the backward)
        parts = []
        with pytest.raises(torch.OutOfMemoryError):
            step()
        assert allocated() == before

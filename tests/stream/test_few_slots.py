"""Layers that only read, and the backward that few slots share with the queries' norm."""

import functools
from unittest import mock

import pytest
import torch

from moda_backends.moda.call import MoDACall
from moda_backends.stream import launchers, tiles
from moda_dispatch import moda
from moda_dispatch.nn import DepthStream, Rotation
from moda_dispatch.nn.heads import HeadNorm
from tests import models
from tests.harness import DEVICE, HALF, needs_gpu
from tests.models import assert_same, concatenated, gradients, loss_of, streamed
from tests.stream.test_ledger import MODES

pytestmark = pytest.mark.kernels


def budget(dtype=torch.float32, layers=4, slot_layers=(1,), **options):
    options = {"qk_norm": True, "backend": "triton", "slot_layers": slot_layers} | options
    return models.blocks(layers, dtype, DEVICE, **options)


def counted(stack, x, run=streamed):
    """The gradients, and how many backwards took the shared pass."""
    shared = launchers.few_slots_backward
    with mock.patch.object(launchers, "few_slots_backward", wraps=shared) as spy:
        return gradients(stack, x, lambda: loss_of(run(stack, x))), spy.call_count


@pytest.mark.parametrize(
    ("options", "shared"),
    [
        ({}, 2),
        ({"qk_norm": False}, 2),
        ({"rope_theta": None}, 2),
        ({"rotate_depth": False, "causal": False}, 2),
        ({"heads": 3, "kv_heads": 1, "head_dim": 12, "window": 2}, 2),
        ({"kv_heads": 4, "slot_layers": (0, 2)}, 3),
        ({"qk_norm": False, "rope_theta": None}, 0),
        ({"depth_bias": 0.5}, 0),
        ({"depth_gate": 0.5}, 0),
        ({"slot_layers": ()}, 0),
    ],
    ids=str,
)
def test_against_concatenation(options, shared, deterministic):
    x = models.tokens(2, 3, like=(stack := budget(**options)))
    got, count = counted(stack, x)
    assert_same(got, counted(stack, x, concatenated)[0], 1e-4)
    assert bool(count) == bool(shared) and (count == shared or DEVICE == "cuda")  # which replays


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode):
    x = models.tokens(2, 3, like=(stack := budget(layers=3)))
    got, _ = counted(stack, x, functools.partial(streamed, call=MODES[mode]()))
    assert_same(got, counted(stack, x, concatenated)[0], 1e-4)


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "cudnn", "auto"])
@pytest.mark.parametrize(("head_dim", "kv_heads"), [(64, 4), (80, 1), (128, 2), (256, 2)])
def test_half_precision_loses_no_more_than_concatenation(head_dim, kv_heads, backend):
    options = {"layers": 12, "slot_layers": (0, 3, 6, 9), "head_dim": head_dim}
    stack = budget(HALF, backend=backend, kv_heads=kv_heads, **options)
    x = models.tokens(2, 130, like=stack)

    def error(run):
        grads = counted(stack, x, run)[0]
        return (torch.cat([each.flatten() for each in grads.values()]).double() - exact).norm()

    wide = budget(HALF, kv_heads=kv_heads, **options).double()
    grads = counted(wide, x.detach().double().requires_grad_(), concatenated)[0]
    exact = torch.cat([each.flatten() for each in grads.values()])
    for block in stack:
        block.attention.backend = "torch"
    plain = error(streamed)
    for block in stack:
        block.attention.backend = backend
    assert error(streamed) <= 2 * plain


def test_unused_packed_rows_may_hold_anything(deterministic):
    torch.manual_seed(0)
    given, dout = torch.randn(5, 4, 2, 16, device=DEVICE), torch.randn(4, 2, 16, device=DEVICE)
    given[:, 3], dout[3] = torch.nan, torch.nan
    rotation = Rotation.at(torch.arange(4, device=DEVICE), 16, 100.0)

    def grad(backend):
        q, k, v, *slot = inputs = given.clone().requires_grad_()
        stream = DepthStream.append(DepthStream.empty(1), *slot)
        options = {"cu_seqlens": torch.tensor([0, 1, 3]), "rotation": rotation, "backend": backend}
        return torch.autograd.grad(DepthStream.attend(stream, q, k, v, **options)[0], inputs, dout)

    (got,), (expected,) = grad("triton"), grad("torch")
    assert not got[:, 3].any()
    assert_same(got[:, :3], expected[:, :3])


@pytest.mark.parametrize("norm", [None, HeadNorm(16, 1e-6, device=DEVICE)], ids=["", "a norm"])
def test_a_reader_keeps_no_more_than_a_layer_with_no_depth(norm):
    q, k, v = (torch.randn(1, 64, 2, 16, device=DEVICE, requires_grad=True) for _ in range(3))
    options = {"q_norm": norm, "rotation": Rotation.at(torch.arange(64, device=DEVICE), 16, 100.0)}

    def large_tensors_kept(stream):
        kept = {}
        hooks = lambda x: kept.setdefault(x.data_ptr(), x), lambda x: x
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            DepthStream.attend(stream, q, k, v, backend="triton", **options)
        return sum(x.numel() == q.numel() for x in kept.values())

    with_slot = DepthStream.append(DepthStream.empty(1), k, v)
    assert large_tensors_kept(with_slot) == large_tensors_kept(DepthStream.empty(0))


@pytest.mark.parametrize(("capacity", "slots_count"), [(8, False), (tiles.FEW_SLOTS + 1, True)])
def test_with_few_slots_the_sequence_alone_picks_the_backend(capacity, slots_count, monkeypatch):
    timed: list[MoDACall] = []
    monkeypatch.setattr(moda.REGISTRY, "estimates", lambda x: timed.append(x) or {"triton": 1})
    x = torch.randn(1, 3, 2, 16, device=DEVICE)
    DepthStream.attend(DepthStream.append(DepthStream.empty(capacity), x, x), x, x, x)
    assert [call.depth_k is not None for call in timed] == [slots_count]


def test_layers_that_only_read_share_large_ledgers():
    x = models.tokens(1, 2, like=(stack := budget(layers=11, slot_layers=(0,))))
    with mock.patch.object(launchers, "settle", wraps=launchers.settle) as settle:
        got = counted(stack, x)[0]
    assert [call.args[2].entries for call in settle.call_args_list] == [8]
    assert_same(got, counted(stack, x, concatenated)[0], 1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_probe_that_only_reads_leaves_the_slots_their_gradient(mode):
    q, k = torch.randn(2, 1, 3, 2, 16, device=DEVICE)
    stream = DepthStream.append(DepthStream.empty(1), k.requires_grad_(), k)
    with mode():
        _, probed = DepthStream.attend(stream, q, q, q)
    got, expected = (
        torch.autograd.grad(DepthStream.attend(x, q, q, q)[0].sum(), k, retain_graph=True)[0]
        for x in (probed, stream)
    )
    assert_same(got, expected)

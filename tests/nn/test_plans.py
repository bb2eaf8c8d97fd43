"""Layers that repeat a call share its validation, and those that differ do not."""

from unittest import mock

import pytest
import torch

from moda_dispatch import BackendUnavailable, checks
from moda_dispatch.nn import DepthStream
from moda_dispatch.nn.stream import attend_then_append
from tests import models
from tests.harness import DEVICE, OWN_BACKENDS

pytestmark = pytest.mark.kernels


def layer(backend, keys=5, **changes):
    q, k, v = (torch.randn(2, *x, 16, device=DEVICE) for x in ((1, 4), (keys, 2), (keys, 2)))
    given = {"q": q, "k": k, "v": v, "slot": (k[:, -1:], v[:, -1:]), "backend": backend}
    given |= {"cu_seqlens": None, "depth_bias": torch.randn(4, device=DEVICE), "scale": 0.5}
    return given | changes


@torch.no_grad()
def step(layers):
    stream, outs = DepthStream.empty(len(layers)), []
    for given in layers:
        out, stream = attend_then_append(stream, **given)
        outs.append(out)
    return outs


def one_by_one(layers):
    stream, outs = DepthStream.empty(len(layers)), []
    for given in map(dict, layers):
        slot = given.pop("slot")
        out, stream = DepthStream.attend(stream, **given)
        stream = DepthStream.append(stream, *slot)
        outs.append(out)
    return outs


CHANGES = {
    "window": lambda: {"window": 2},
    "scale": lambda: {"scale": 0.1},
    "negative scale": lambda: {"scale": -0.5},  # which validation moves into q
    "fewer keys": lambda: {"keys": 3},
    "no bias": lambda: {"depth_bias": None},
    "sinks for a bias": lambda: {"depth_bias": None, "sinks": torch.randn(4, device=DEVICE)},
    "kv_start": lambda: {"kv_start": torch.randint(5, (2,), device=DEVICE)},
}


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("change", CHANGES)
def test_two_kinds_of_layer_take_turns(change, backend):
    torch.manual_seed(0)
    layers = [layer(backend, **CHANGES[change]() if index % 2 else {}) for index in range(6)]
    torch.testing.assert_close(step(layers), one_by_one(layers), rtol=0, atol=0)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_more_layers_need_no_more_validation(backend):
    counts = []
    for depth in (2, 5):
        with mock.patch.object(checks, "dense_call", wraps=checks.dense_call) as check:
            step([layer(backend) for _ in range(depth)])
        counts.append(check.call_count)
    assert counts[0] == counts[1] > 0


def test_in_training_too_more_layers_need_no_more_validation():
    counts = []
    for depth in (2, 4):
        stack = models.blocks(depth)
        with mock.patch.object(checks, "dense_call", wraps=checks.dense_call) as check:
            models.streamed(stack, models.tokens(1, 3, like=stack))
        counts.append(check.call_count)
    assert counts[0] == counts[1] > 0


def test_layers_that_differ_in_training_keep_their_own_options():
    stack = models.blocks(6, depth_bias=0.0)
    stack[2].attention.window, stack[4].attention.causal = 2, False
    stack[3].attention.depth_bias = None
    x = models.tokens(2, 7, like=stack)
    got, expected = (
        models.gradients(stack, x, lambda run=run: models.loss_of(run(stack, x)))
        for run in (models.streamed, models.concatenated)
    )
    models.assert_same(got, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"depth_bias": torch.zeros(3, device=DEVICE)}, ValueError, "depth_bias must be"),
        ({"depth_bias": torch.zeros(4, device="meta")}, ValueError, "depth_bias must be on"),
        ({"depth_bias": torch.zeros(4, device=DEVICE).to_sparse()}, TypeError, "a dense tensor"),
        ({"slot": tuple(torch.zeros(2, 2, 1, 1, 16, device=DEVICE))}, ValueError, "same kv_heads"),
        ({"q": torch.zeros(2, 1, 4, 16, device=DEVICE).half()}, TypeError, "must have q's dtype"),
        ({"depth_bias": None, "kv_end": torch.zeros(4, device=DEVICE)}, TypeError, "kv_end must"),
        ({"causal": 1}, TypeError, "True or False"),
        ({"backend": "cudnn"}, BackendUnavailable, "cudnn"),
    ],
)
def test_a_later_layer_is_still_refused(change, error, message):
    layers = [layer("torch", causal=True) for _ in range(4)]
    layers[-1] |= change
    with pytest.raises(error, match=message):
        step(layers)


@torch.no_grad()
def test_autocast_for_only_a_later_layer_is_still_refused():
    stream = DepthStream.empty(4)
    for _ in range(3):
        _, stream = attend_then_append(stream, **layer("torch"))
    with torch.autocast(DEVICE), pytest.raises(TypeError, match=r"slots are torch\.float32"):
        attend_then_append(stream, **layer("torch"))

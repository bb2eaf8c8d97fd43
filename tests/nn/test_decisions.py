"""Each layer's call is judged by itself, whatever the layers before it did."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from moda_dispatch import Backend, BackendUnavailable, moda, register_backend
from moda_dispatch.nn import DepthStream, MoDAttention
from tests import models
from tests.harness import DEVICE, OWN_BACKENDS


def test_layers_that_differ_keep_their_own_options():
    stack = models.blocks(6, depth_bias=0.0)
    stack[2].attention.window, stack[4].attention.causal = 2, False
    stack[3].attention.depth_bias = None
    x = models.tokens(2, 7, like=stack)
    got, expected = (
        models.gradients(stack, x, lambda run=run: models.loss_of(run(stack, x)))
        for run in (models.streamed, models.concatenated)
    )
    models.assert_same(got, expected)


def after_three_layers():
    layer = MoDAttention(32, 4)
    state = torch.randn(1, 3, 32), DepthStream.empty(5)
    for _ in range(3):
        state = layer(*state)
    return lambda: layer(*state)


def test_the_environment_is_read_again(monkeypatch):
    next_layer = after_three_layers()
    monkeypatch.setenv("MODA_BACKEND", "cudnn")
    with pytest.raises(BackendUnavailable, match="cudnn"):
        next_layer()


def test_so_are_pytorchs_switches(private_registry, request):
    seen = []

    def objections(call):
        switches = torch.are_deterministic_algorithms_enabled, torch.backends.cuda.flash_sdp_enabled
        seen.append([is_on() for is_on in switches])
        yield "only watches"

    register_backend(moda.moda_attention, Backend("mine", print, objections))
    next_layer = after_three_layers()
    request.getfixturevalue("deterministic")
    with sdpa_kernel(SDPBackend.MATH):
        next_layer()
    assert (seen[0], seen[-1]) == ([False, True], [True, False])


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("trained", [None, "q_norm", "k_norm", "stream"])
def test_objections_know_of_every_gradient(trained, backend, private_registry):
    seen = []

    def objections(call):
        seen.append(call.needs_grad)
        yield "only watches"

    register_backend(moda.moda_attention, Backend("mine", print, objections))
    layer = MoDAttention(32, 2, qk_norm=True, backend=backend).to(DEVICE)
    layer.requires_grad_(False)
    stream = DepthStream.empty(2)
    if trained == "stream":
        k = torch.ones(1, 3, 2, 16, device=DEVICE, requires_grad=True)
        stream = DepthStream.append(stream, k, k)
    elif trained is not None:
        layer.get_submodule(trained).requires_grad_()
    select = moda.REGISTRY.select
    with mock.patch.object(moda.REGISTRY, "select", lambda x, y, *_: select(x, f"mine,{y}")):
        out, _ = layer(torch.ones(1, 3, 32, device=DEVICE), stream)
    assert seen == [out.requires_grad] == [trained is not None]


def test_a_streams_layers_choose_a_backend_once_for_each_kind_of_call(request):
    x, offsets = torch.randn(4, 2, 16, device=DEVICE), torch.tensor([0, 1, 4], device=DEVICE)
    stream = DepthStream.append(DepthStream.empty(1), x, x)
    attend = functools.partial(DepthStream.attend, stream, x, x, x, cu_seqlens=offsets)
    kinds = [{}, {"window": 2}, {"backend": "torch"}, {"cu_seqlens_k": offsets.clone()}]
    kinds += [{"depth_bias": x[0, :, 0]}, {"depth_bias": x[0, :, 0].clone().requires_grad_()}]
    with mock.patch.object(moda.REGISTRY, "select", wraps=moda.REGISTRY.select) as select:
        for options in kinds * 2:
            attend(**options)
        assert select.call_count == len(kinds)
        for switch in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with sdpa_kernel([switch, SDPBackend.MATH]):
                attend()
        request.getfixturevalue("deterministic")
        attend()
        assert select.call_count == len(kinds) + 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": True}, "window must be an int"),
        ({"causal": 1}, "causal must be True or False"),
        ({"depth_bias": torch.zeros(3, device=DEVICE)}, "depth_bias must be"),
        ({"v": torch.zeros(1, 4, 2, 16, device=DEVICE).double()}, "v must have q's dtype"),
    ],
)
def test_a_call_that_only_resembles_an_earlier_one_is_validated(change, message):
    x = torch.randn(1, 4, 2, 16, device=DEVICE)
    stream = DepthStream.append(DepthStream.empty(1), x, x)
    given = {"q": x, "k": x, "v": x, "window": 1, "causal": True, "depth_bias": x[0, 0, :, 0]}
    DepthStream.attend(stream, **given)
    with pytest.raises((TypeError, ValueError), match=message):
        DepthStream.attend(stream, **given | change)

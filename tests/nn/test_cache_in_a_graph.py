"""A `KVCache` moves on at each replay of a CUDA graph."""

import copy
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from moda_dispatch.nn import DepthStream, KVCache
from tests import models
from tests.harness import DEVICE, ON_GPU


def captured(step, x, caches):
    """Returns the replay. Without a GPU, a trace stands in: it too repeats no Python."""
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step(x)
        return lambda new: (x.copy_(new), graph.replay(), out.clone())[-1]
    lengths = [cache.length for cache in caches]
    with mock.patch("moda_dispatch.nn.cache.is_capturing", lambda _: True):
        trace = make_fx(lambda x: step(x))(x)
    for cache, length in zip(caches, lengths, strict=True):
        cache.length = length  # Unlike a capture, tracing ran the step.
    return trace


def prefilled(reserve, **options):
    stack = models.blocks(3, torch.float32, DEVICE)
    x, caches = models.tokens(2, 12, like=stack), [KVCache(reserve) for _ in stack]

    def step(x, caches=caches):
        stream = DepthStream.empty(6)
        for block, cache in zip(stack, caches, strict=True):
            x, stream = block(x, stream, cache=cache, **options)
        return x

    step(x[:, :4])
    return step, x, caches, models.streamed(stack, x, **options)


@pytest.mark.parametrize("tokens", [1, 2])
@torch.no_grad()
def test_replays_and_eager_steps_take_turns(tokens):
    step, x, caches, expected = prefilled(12, kv_start=torch.tensor([0, 2], device=DEVICE))
    replay = captured(step, x[:, :tokens].clone(), caches)
    for run, start in zip((replay, replay, step, replay), range(4, 12, tokens), strict=False):
        assert caches[0].length == start
        models.assert_same(run(x[:, start : start + tokens]), expected[:, start : start + tokens])

    for cache in caches:
        cache.length = 6
    copies = copy.deepcopy(caches)
    models.assert_same(replay(x[:, 6 : 6 + tokens]), expected[:, 6 : 6 + tokens])
    models.assert_same(step(x[:, 6:], copies), expected[:, 6:])


@torch.no_grad()
def test_it_cannot_grow_in_a_graph():
    step, x, caches, _ = prefilled(0)
    with pytest.raises(ValueError, match="room for 4 tokens and needs 5"):
        captured(step, x[:, :1], caches)
    step, x, caches, _ = prefilled(6)
    captured(step, x[:, :1], caches)
    with pytest.raises(ValueError, match="enough `reserve`"):
        step(x[:, 4:])
    assert caches[0].length == 4


@torch.no_grad()
def test_replays_past_the_reserve_give_nan_and_can_be_rewound():
    step, x, caches, expected = prefilled(6)
    replay = captured(step, x[:, :1].clone(), caches)
    finite = [bool(replay(x[:, token, None]).isfinite().all()) for token in range(4, 8)]
    assert finite == [True, True, False, False]
    with pytest.raises(ValueError, match="added 8 tokens to a KVCache with room for 6"):
        step(x[:, :1])
    for cache in caches:
        cache.length = 5
    models.assert_same(replay(x[:, 5:6]), expected[:, 5:6])


@torch.no_grad()
def test_extend_cannot_be_captured():
    k, cache = torch.zeros(1, 1, 1, 8, device=DEVICE), KVCache(4)
    cache.extend(k, k)
    with pytest.raises(RuntimeError, match="the same place at every replay"):
        captured(lambda k: cache.extend(k, k), k, [cache])

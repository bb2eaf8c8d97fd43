"""Layers, caches and models that each release pickled still load and work."""

from pathlib import Path

import pytest
import torch

from moda_dispatch.nn import DepthStream, record_depth_share
from tests import models
from tests.harness import DEVICE
from tests.models import assert_same, streamed


def load(name, release="0.1.0"):
    path = Path(__file__).parents[1] / "saved_models" / release / f"{name}.pt"
    return torch.load(path, DEVICE, weights_only=False)


@pytest.fixture
def saved():
    return load("layers_expected")


def test_whole_blocks(saved):
    """The second block had been through `record_depth_share`."""
    stack = load("blocks")
    assert_same(streamed(stack, saved["x"], kv_start=saved["kv_start"]), saved["out"])
    with record_depth_share(stack) as shares:
        streamed(stack, saved["x"])
    assert len(shares) == 3


def test_a_block_that_was_saved_during_a_recording(saved):
    stack = load("blocks")
    stack[0] = load("recording_block")
    assert_same(streamed(stack, saved["x"], kv_start=saved["kv_start"]), saved["out"])


def test_a_state_dict(saved):
    sizes = {"dim": 16, "heads": 2, "kv_heads": 1, "ffn": 8}
    stack = models.blocks(3, torch.float32, DEVICE, qk_norm=True, depth_bias=0.0, **sizes)
    stack.load_state_dict(saved["state_dict"])
    assert_same(streamed(stack, saved["x"], kv_start=saved["kv_start"]), saved["out"])


@torch.no_grad()
def test_caches_go_on_generating(saved):
    """Each holds 5 tokens, with room for 5, 6 and 16."""
    stack, caches = load("blocks"), load("caches")
    for token in range(5, 8):
        x, stream = saved["x"][:, token, None], DepthStream.empty(5)
        for block, cache in zip(stack, caches, strict=True):
            x, stream = block(x, stream, cache=cache, kv_start=saved["kv_start"])
        assert_same(x[:, 0], saved["out"][:, token])


def test_a_whole_language_model(saved):
    model = load("causal_lm")
    assert_same(model(saved["input_ids"]).logits, saved["logits"])
    assert torch.equal(model.generate(saved["input_ids"], max_new_tokens=4), saved["generated"])


@torch.no_grad()
def test_blocks_with_gates_dropout_and_a_budget_of_slots():
    """Only the first of three writes. Their caches hold 5 tokens."""
    saved = load("layers", "0.3.0")
    stack, sizes = saved["blocks"], {"dim": 16, "heads": 2, "kv_heads": 1, "ffn": 8}
    options = {"qk_norm": True, "depth_bias": 0.0, "depth_gate": 1.0, "slot_layers": [0]}
    built = models.blocks(3, torch.float32, DEVICE, **sizes, **options)
    built.load_state_dict(saved["state_dict"])
    for each in (stack, built):
        assert_same(streamed(each, saved["x"]), saved["out"])
    x, stream = saved["x"][:, 5:], DepthStream.empty(2)
    for block, cache in zip(stack, saved["caches"], strict=True):
        x, stream = block(x, stream, cache=cache)
    assert_same(x, saved["out"][:, 5:])
    assert not torch.allclose(streamed(stack.train(), saved["x"]), saved["out"], atol=0.01)

"""Models in which only some layers write slots."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from moda_backends.stream import handles
from moda_dispatch.hf import MoDAConfig, MoDAForCausalLM, add_depth, from_llama
from moda_dispatch.nn import record_depth_share
from tests import models
from tests.harness import DEVICE
from tests.hf import families
from tests.hf.families import IDS, SIZES, stock, trained, turned_up, with_depth_of
from tests.models import assert_same

FIVE = {"num_hidden_layers": 5}


def ours(slot_layers):
    torch.manual_seed(0)
    config = MoDAConfig(**SIZES | FIVE, ffn_slot=True, depth_bias=0.0, slot_layers=slot_layers)
    return MoDAForCausalLM(config).to(DEVICE).eval()


def added(slot_layers, **options):
    return add_depth(stock("llama", **FIVE), input_ids=IDS, slot_layers=slot_layers, **options)


def copied(slot_layers, **options):
    options |= {"ffn_slot": True, "input_ids": IDS, "slot_layers": slot_layers}
    return from_llama(stock("llama", **FIVE), **options)


def with_depth_that_matters(make, slot_layers=(1, 3)):
    return turned_up(make(slot_layers))


every_kind = pytest.mark.parametrize("make", [ours, added, copied])


@every_kind
@pytest.mark.parametrize(
    ("slot_layers", "seen"),
    [
        ([3, 1], [0, 0, 1, 1, 2]),
        (range(0, 5, 4), [0, 1, 1, 1, 1]),
        (np.array([2]), [0, 0, 0, 1, 1]),
    ],
    ids=["a list", "a range", "NumPy's"],
)
def test_every_layer_reads_what_the_listed_ones_write(make, slot_layers, seen, tmp_path):
    model = with_depth_that_matters(make, slot_layers)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["slot_layers"] == sorted(slot_layers)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    with record_depth_share(loaded, per_slot=True) as shares:
        assert_same(loaded(IDS).logits, model(IDS).logits)
    assert [x.shape[-1] for x in shares] == [n * (1 if make is added else 2) for n in seen]
    projections = {int(x.split(".")[2]) for x in model.state_dict() if "slot_proj" in x}
    assert projections == (set() if make is added else set(slot_layers) - {4})


def test_our_model_against_concatenation():
    model = with_depth_that_matters(ours).model
    expected = model.norm(models.concatenated(model.layers, model.embed_tokens(IDS)))
    assert_same(model(IDS).last_hidden_state, expected, 1e-4)


def test_a_converted_model_against_concatenation():
    model = with_depth_that_matters(added)
    plain = stock("llama", **FIVE, attn_implementation="concatenated", use_cache=False)
    for index, layer in enumerate(with_depth_of(model, plain).model.layers):
        if index not in (1, 3):
            layer.register_forward_hook(lambda own, *_: own.self_attn.slots.__delitem__(-1))
    assert_same(trained(model, IDS), trained(plain, IDS), 1e-4)


@pytest.mark.parametrize("make", [added, copied])
def test_an_empty_list_is_the_model_with_no_depth(make):
    model = with_depth_that_matters(make, [])
    with mock.patch.object(handles, "Buffer", side_effect=AssertionError("memory for slots")):
        assert_same(model(IDS).logits, stock("llama", **FIVE)(IDS).logits)


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "compiled"])
def test_training(make, way):
    model = with_depth_that_matters(make).train()
    expected = trained(model, IDS)
    assert all(x.grad is not None for x in model.parameters())  # or DDP would object
    if way == "compiled":
        torch.compiler.reset()
        model.compile(backend="aot_eager", fullgraph=True)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    assert_same(trained(model, IDS), expected, 1e-4)


@every_kind
@pytest.mark.parametrize("cache", [None, "static"])
def test_generation(make, cache):
    model = with_depth_that_matters(make)
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got = model.generate(IDS, max_new_tokens=3, cache_implementation=cache, **options)
    expected = model(got.sequences[:, :-1], use_cache=False).logits[:, -3:]
    assert_same(torch.stack(got.logits, 1), expected, 1e-4)


@every_kind
@pytest.mark.parametrize(
    ("slot_layers", "error", "message"),
    [
        ([0, 5], ValueError, "slot_layers has 5, but the layers are 0 to 4"),
        ([-1], ValueError, "each of slot_layers must be at least 0"),
        ([1, 2, 1], ValueError, "slot_layers has 1 more than once"),
        ([True, False], TypeError, "each of slot_layers must be an int, got bool"),
        (4, TypeError, "slot_layers must be a list"),
        ("0,2", TypeError, "slot_layers must be a list"),
    ],
    ids=str,
)
def test_bad_indices(make, slot_layers, error, message):
    with pytest.raises(error, match=message):
        make(slot_layers)


def test_indices_count_the_layers_without_attention_too():
    model = families.stock("lfm2")
    with pytest.raises(ValueError, match="slot_layers has 1, but that layer has no attention"):
        add_depth(model, input_ids=IDS, slot_layers=[1])
    with record_depth_share(add_depth(model, input_ids=IDS, slot_layers=[0, 2])) as shares:
        model(IDS)
    assert [bool(x.any()) for x in shares] == [False, True]


@every_kind
@pytest.mark.parametrize("changed", [[0, 2], None])
def test_a_list_that_changes_later_is_refused(make, changed, tmp_path):
    model = make([1, 3])
    model.config.slot_layers = changed
    for use in (lambda: model(IDS), lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=r"built with slot_layers=\[1, 3\]"):
            use()
    assert not any(tmp_path.iterdir())


@every_kind
def test_loading_with_a_range(make, tmp_path):
    make([0, 1]).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, slot_layers=range(2))
    model.save_pretrained(tmp_path / "again")
    for text in (
        repr(MoDAConfig(slot_layers=np.arange(2))),
        (tmp_path / "again/config.json").read_text(),
    ):
        assert json.loads(text[text.index("{") :])["slot_layers"] == [0, 1]

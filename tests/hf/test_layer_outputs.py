"""Hooks on layers, and the hidden states that a model returns."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.debug_utils import DebugUnderflowOverflow

from tests.hf.families import IDS, concatenated, converted, needs_transformers
from tests.hf.test_masks import both_kinds, ours
from tests.models import assert_same

MODELS = {"ours": ours, "llama": lambda: converted("llama"), "gpt2": lambda: converted("gpt2")}
DROPS = {"alone": lambda x: x[0], "in a tuple": lambda x: x[:1], "None": lambda x: (x[0], None)}


def change(layer, when, function):
    if when == "before":
        return layer.register_forward_pre_hook(lambda _, args: function(args))
    return layer.register_forward_hook(lambda _, args, output: function(output))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_hook_that_drops_the_stream(name, when, drop, checkpointed):
    model = MODELS[name]().train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    for layer in model.base_model.h if name == "gpt2" else model.model.layers:
        with change(layer, when, DROPS[drop]), pytest.raises(TypeError, match="stream"):
            model(IDS)  # Its two samples would unpack as (hidden_states, stream).


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("drop", DROPS)
def test_a_hook_on_a_wrapper_of_our_layer(when, drop):
    model = ours()
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    with change(model.model.layers[1], when, DROPS[drop]), pytest.raises(TypeError, match="stream"):
        model(IDS)


@both_kinds
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_that_keeps_the_stream(build, when):
    torch.compiler.reset()
    model, reference = build(), concatenated("llama")
    change(model.model.layers[1], when, lambda x: (x[0] * 2, *x[1:]))
    change(reference.model.layers[1], when, lambda x: (x[0] if when == "before" else x) * 2)
    for run in (model, torch.compile(model, backend="eager", fullgraph=True)):
        assert_same(run(IDS).logits, reference(IDS).logits)


@both_kinds
@needs_transformers("5.27", "Llama chooses its hidden states differently")
@pytest.mark.parametrize("asked", [[0, 2], (3,), [-1, -4], [7, -9], range(2), [], 0, 1, -2, True])
@pytest.mark.parametrize("tied", [None, False])
def test_chosen_hidden_states_are_llamas(build, asked, tied):
    options = {"output_hidden_states": asked, "tie_last_hidden_states": tied}
    got, expected = (x(IDS, **options).hidden_states for x in (build(), concatenated("llama")))
    assert (got is None) == (expected is None)
    for state, llamas in zip(got or (), expected or (), strict=True):
        assert (state is None) == (llamas is None)
        if llamas is not None:
            assert_same(state, llamas)


def test_chosen_hidden_states_in_a_compiled_graph():
    torch.compiler.reset()
    model = ours()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    first, second, third, last = compiled(IDS, output_hidden_states=[1, -1]).hidden_states
    every = model(IDS, output_hidden_states=True).hidden_states
    assert first is None and third is None
    assert_same(torch.stack([second, last]), torch.stack(every[1::2]))


@pytest.mark.parametrize("name", MODELS)
def test_a_search_for_overflows_finds_none_in_the_stream(name):
    model = MODELS[name]()
    expected = model(IDS).logits
    DebugUnderflowOverflow(model)
    torch.testing.assert_close(model(IDS).logits, expected)

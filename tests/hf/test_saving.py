"""A saved model opens with its depth, or not at all."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from moda_dispatch.hf import (
    MoDAConfig,
    MoDAForCausalLM,
    MoDAForSequenceClassification,
    add_depth,
    from_llama,
    with_depth,
)
from moda_dispatch.nn import record_depth_share
from tests.harness import DEVICE
from tests.hf.families import (
    IDS,
    OPTIONS,
    SIZES,
    auto_class,
    biases,
    converted,
    gates,
    main_input,
    stock,
    turned_up,
)
from tests.models import assert_same


@pytest.mark.parametrize("family", OPTIONS)
def test_the_auto_classes_give_the_same_model_back(family, tmp_path):
    model, x = converted(family), main_input(family)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        loaded, report = auto_class(family).from_pretrained(
            tmp_path, output_loading_info=True, attn_implementation="sdpa"
        )
        assert type(loaded) is type(model) and not any(report.values())
        assert_same(loaded.to(DEVICE)(x).logits, converted(family)(x).logits)
        model = loaded
    body = AutoModel.from_pretrained(tmp_path).to(DEVICE)
    assert_same(body(x)[0], (model.model if family == "llama4_text" else model.base_model)(x)[0])


@pytest.mark.parametrize("family", OPTIONS)
def test_a_converted_model_can_be_pickled(family):
    model, x = converted(family), main_input(family)
    same = pickle.loads(pickle.dumps(model))(x, output_hidden_states=True)
    assert_same(same.logits, model(x).logits)
    assert len(same.hidden_states) == model.config.num_hidden_layers + 1


def test_slot_bits_are_saved(tmp_path):
    model = add_depth(stock("qwen3"), input_ids=IDS, depth_share=0.5, slot_bits=8)
    model.save_pretrained(tmp_path)
    assert torch.equal(
        type(model).from_pretrained(tmp_path).to(DEVICE)(IDS).logits, model(IDS).logits
    )


@pytest.mark.parametrize("ours", [True, False])
def test_a_classifier_keeps_the_language_models_depth(ours, tmp_path):
    model = from_llama(stock("llama"), depth_share=0.5) if ours else converted("qwen3")
    model.save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    classifier = auto.from_pretrained(tmp_path, num_labels=3, pad_token_id=0).to(DEVICE)
    assert isinstance(classifier, MoDAForSequenceClassification) == ours
    ids = IDS.clone()
    ids[1, 6:] = 0
    out = classifier(ids, ids != 0, labels=torch.tensor([0, 2], device=DEVICE))
    assert_same(out.logits[1], classifier.score(model.model(IDS[1:, :6])[0][0, -1]))
    out.loss.backward()
    assert all(bias.grad.all() for bias in list(biases(classifier).values())[1:])


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_from_its_config_has_depth(device, ours, deterministic):
    config = (from_llama if ours else add_depth)(stock("llama"), depth_share=0.25).config
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    if device == "meta":
        model.to_empty(device="cpu").init_weights()
    assert [bias.tolist() for bias in biases(model).values()] == [[0] * 4] * 3
    assert [gate.tolist() for gate in gates(model).values()] == [[0.25] * 4] * 3


class Doubled(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 2 * output.logits
        return output


class DoubledLater(with_depth(transformers.LlamaForCausalLM)):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 2 * output.logits
        return output


@pytest.mark.parametrize("kind", [Doubled, DoubledLater])
def test_a_users_class_is_never_lost(kind, tmp_path):
    if kind is Doubled:
        model = add_depth(kind(stock("llama").config))
    else:
        model = kind(converted("llama").config)
    expected = turned_up(model).to(DEVICE).eval()(IDS).logits
    model.save_pretrained(tmp_path)
    for same in (copy.deepcopy(model), with_depth(kind).from_pretrained(tmp_path).to(DEVICE)):
        assert_same(same(IDS).logits, expected)
    with pytest.raises(ValueError, match=rf"with_depth\({kind.__name__}\).from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, user_class=None).to(DEVICE)
    assert_same(2 * plain(IDS).logits, expected)


@pytest.mark.parametrize("make", [add_depth, from_llama])
@pytest.mark.parametrize("slot_layers", [None, [0, 1]], ids=str)
def test_layers_that_are_added_later(make, slot_layers, tmp_path):
    model = turned_up(make(stock("llama", use_cache=False), slot_layers=slot_layers))
    layers = model.model.layers
    layers.extend(copy.deepcopy(layers[index]) for index in (1, 2))
    model.config.num_hidden_layers = 5
    with record_depth_share(model, per_slot=True) as shares:
        expected = model(IDS).logits
    assert shares[-1].shape[-1] == (4 if slot_layers is None else 3)
    model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)(IDS).logits, expected)


def test_a_layer_that_would_load_with_a_random_projection_is_not_saved(tmp_path):
    model = from_llama(stock("llama"), ffn_slot=True)
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))
    model.config.num_hidden_layers = 4
    with pytest.raises(ValueError, match="layer 2 was the last"):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


def test_nothing_opens_it_without_depth(tmp_path):
    converted("qwen3").save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    assert not hasattr(transformers, *settings["architectures"])
    for options in ({}, {"attn_implementation": "sdpa"}):
        with pytest.raises(ValueError, match=r"import moda_dispatch\.hf"):
            transformers.Qwen3ForCausalLM.from_pretrained(tmp_path, **options)
    for options in ({"config": stock("qwen3").config}, {"depth_gate": None}):
        with pytest.raises(ValueError, match=r"these weights have a depth_"):
            AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    with pytest.raises(ValueError, match=r"these weights have a depth_"):
        stock("qwen3").load_state_dict(converted("qwen3").state_dict(), strict=False)
    (tmp_path / "config.json").write_text(json.dumps(settings | {"base_model_type": "qwen99"}))
    with pytest.raises(ValueError, match="type 'qwen99', which transformers"):
        AutoConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "sdpa"}], ids=str)
@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "LlamaModel", "Qwen3ForCausalLM"])
def test_no_stock_class_opens_our_own_model(kind, options, tmp_path):
    MoDAForCausalLM(MoDAConfig(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(Exception, match=r"import moda_dispatch\.hf"):
        getattr(transformers, kind).from_pretrained(tmp_path, **options)


def test_llama_does_not_run_with_our_config(tmp_path):
    MoDAForCausalLM(MoDAConfig(**SIZES)).save_pretrained(tmp_path)
    given = {"config": AutoConfig.from_pretrained(tmp_path), "attn_implementation": "sdpa"}
    with pytest.raises(ValueError, match="got no depth stream"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, **given).to(DEVICE)(IDS)


def test_what_stops_stock_classes_is_only_in_the_file(tmp_path):
    MoDAConfig(**SIZES).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    for config in (AutoConfig.from_pretrained(tmp_path), MoDAConfig.from_json_file(path)):
        assert config.to_dict().get("layer_types") is None
        assert config.to_json_string() == path.read_text()


def test_a_checkpoint_without_depth_is_not_given_some(tmp_path):
    stock("qwen3").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="call add_depth"):
        type(converted("qwen3")).from_pretrained(tmp_path)


STRANGER = """
import sys, torch
from transformers import AutoModelForCausalLM as Auto

*folders, result = sys.argv[1:]
for folder in folders:
    try:
        Auto.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        continue
    sys.exit("it opened without us")
assert "moda_dispatch" not in sys.modules
models = [Auto.from_pretrained(folder, trust_remote_code=True) for folder in folders]
torch.save([model(torch.arange(9)[None]).logits for model in models], result)
for folder, model in zip(folders, models):
    model.save_pretrained(folder + "-again")
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["ours", "added"])
def test_a_program_that_has_not_imported_us(first, tmp_path):
    models = {"ours": MoDAForCausalLM(MoDAConfig(**SIZES)), "added": converted("gpt_oss").cpu()}
    names = sorted(models, key=lambda name: name != first)
    for name in names:
        models[name].save_pretrained(tmp_path / name)
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", STRANGER, *names, "logits.pt"]
    subprocess.run(command, check=True, cwd=tmp_path, env=environment)
    for name, logits in zip(names, torch.load(tmp_path / "logits.pt"), strict=True):
        assert_same(logits, models[name](torch.arange(9)[None]).logits)
        assert sorted(os.listdir(tmp_path / f"{name}-again")) == sorted(os.listdir(tmp_path / name))


def test_a_class_that_no_auto_class_gives(tmp_path):
    kind, config = (
        transformers.CLIPTextModelWithProjection,
        transformers.CLIPTextConfig(**SIZES | {"eos_token_id": 2}),
    )
    model = add_depth(kind(config).to(DEVICE).eval(), depth_share=0.5)
    model.save_pretrained(tmp_path)
    assert_same(with_depth(kind).from_pretrained(tmp_path).to(DEVICE)(IDS)[0], model(IDS)[0])
    with pytest.raises(TypeError, match="must be a subclass of PreTrainedModel"):
        with_depth(model)

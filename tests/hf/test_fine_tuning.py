"""Fine-tuning as people do it: with the Trainer, TRL and PEFT."""

import copy
import math
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from moda_dispatch.hf import add_depth, from_llama
from moda_dispatch.nn import record_depth_share
from tests.harness import DEVICE, ON_GPU
from tests.hf.families import IDS, biases, converted, gates, rows, stock
from tests.hf.test_releases import SAVED
from tests.models import assert_same

peft, trl, datasets = map(pytest.importorskip, ("peft", "trl", "datasets"))
WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(47))]
TEXTS = [" ".join(WORDS[3 + n : 8 + 2 * n]) for n in range(8)]
QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": not ON_GPU, "bf16": False}
SHORT = QUIET | {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
LORA = {"task_type": "CAUSAL_LM"}
SAVES_DEPTH = {"task_type": "CAUSAL_LM", "modules_to_save": ["depth_bias"]}


@pytest.fixture(params=["ours", "added"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    is_ours = request.param == "ours"
    model = from_llama(stock("llama"), depth_share=0.5) if is_ours else converted("qwen3")
    model.save_pretrained(tmp_path / "model")
    words = Tokenizer(models.WordLevel({x: n for n, x in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), WORDS, strict=False))
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def assert_depth_was_trained(model, folder):
    for kind in (biases, gates):
        before, after = (list(kind(each).values())[1:] for each in (load(folder), model))
        assert len(after) == 2 and all((x != y).all() for x, y in zip(before, after, strict=True))


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 24}], ids=str)
def test_sft_from_a_folder(folder, options, tmp_path):
    data = datasets.Dataset.from_dict({"text": TEXTS})
    config = trl.SFTConfig(str(tmp_path / "out"), **SHORT, **options)
    trainer = trl.SFTTrainer(folder, config, train_dataset=data)
    trainer.train()
    assert_depth_was_trained(load(tmp_path / "out" / "checkpoint-2"), folder)


def test_grpo_from_a_folder(folder, tmp_path):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "save_strategy": "no"}
    config = trl.GRPOConfig(str(tmp_path / "out"), **SHORT, **options)
    data = datasets.Dataset.from_dict({"prompt": TEXTS})
    trainer = trl.GRPOTrainer(folder, reward, config, train_dataset=data)
    trainer.train()
    assert_depth_was_trained(trainer.model, folder)


@pytest.mark.parametrize("folder", ["added"], indirect=True)
@pytest.mark.parametrize("lora", [None, peft.LoraConfig()], ids=["in full", "LoRA"])
def test_default_settings_move_a_new_models_depth_in_bfloat16(folder, lora, tmp_path):
    model, tokenizer = add_depth(stock("qwen3").bfloat16()), AutoTokenizer.from_pretrained(folder)
    config = trl.SFTConfig(str(tmp_path / "out"), **QUIET, max_steps=4, weight_decay=0.1)
    data = datasets.Dataset.from_dict({"text": TEXTS})
    given = {"processing_class": tokenizer, "peft_config": copy.deepcopy(lora)}
    trainer = trl.SFTTrainer(model, config, train_dataset=data, **given)
    trainer.train()
    groups = trainer.optimizer.param_groups
    decayed = {id(x) for group in groups if group["weight_decay"] for x in group["params"]}
    saved = "adapter_model" if lora else "model"
    saved = load_file(tmp_path / "out" / "checkpoint-4" / f"{saved}.safetensors")
    for kind, first in ((biases, 0), (gates, 1e-5)):
        trained = {name: x for name, x in kind(model).items() if x.requires_grad}
        assert len(trained) == 3 and decayed and decayed.isdisjoint(map(id, trained.values()))
        name = next(iter(trained)).rpartition(".")[2]
        (last,) = (x for key, x in saved.items() if ".2." in key and key.endswith(name))
        assert (last.float() - first).abs().max() > 1e-6


@pytest.mark.parametrize("folder", ["added"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_dpo_on_a_model_that_was_never_saved(folder, family, tmp_path):
    stock(family, router_aux_loss_coef=0.0).save_pretrained(tmp_path / "original")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    model = add_depth(load(tmp_path / "original"))
    data = datasets.Dataset.from_dict(
        {"prompt": TEXTS, "chosen": [" w1"] * 8, "rejected": [" w2"] * 8}
    )
    config = trl.DPOConfig(str(tmp_path / "out"), **SHORT, logging_steps=1, save_strategy="no")
    trainer = trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    first, second = (each["loss"] for each in trainer.state.log_history[:2])
    assert second < first == pytest.approx(math.log(2), abs=1e-3)  # It starts as its reference.


def test_sft_with_lora(folder, tmp_path):
    data = datasets.Dataset.from_dict({"text": TEXTS})
    config, lora = trl.SFTConfig(str(tmp_path / "out"), **SHORT), peft.LoraConfig(**LORA)
    trainer = trl.SFTTrainer(folder, config, train_dataset=data, peft_config=lora)
    trainer.train()
    expected = trainer.model.eval()(IDS).logits
    for auto in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        loaded = auto.from_pretrained(tmp_path / "out" / "checkpoint-2").to(DEVICE)
        assert_same(loaded(IDS).logits, expected)
    assert_depth_was_trained(trainer.model.merge_and_unload(), folder)


def test_label_smoothing_shifts_the_labels(folder, tmp_path):
    model = load(folder)
    arguments = TrainingArguments(tmp_path, label_smoothing_factor=1e-9, **QUIET)
    loss = Trainer(model, arguments).compute_loss(model, {"input_ids": IDS, "labels": IDS})
    assert_same(loss, model(IDS, labels=IDS).loss)


def stepped(model):
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.05)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    return model(IDS).logits.detach()


@pytest.mark.parametrize("options", [LORA, SAVES_DEPTH], ids=["by default", "if asked"])
def test_lora_trains_saves_and_merges_depth(folder, options, tmp_path):
    base = load(folder)
    names, before = list(base.state_dict()), base(IDS).logits
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    after = stepped(model)
    with model.disable_adapter():
        assert_same(model(IDS).logits, before)
    assert_same(copy.deepcopy(model).unload()(IDS).logits, before)
    model.save_pretrained(tmp_path / "adapter")
    assert_same(
        peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter")(IDS).logits, after
    )

    lean = peft.PeftModel.from_pretrained(
        load(folder), tmp_path / "adapter", low_cpu_mem_usage=True
    )
    assert_same(lean(IDS).logits, after)

    merged = model.merge_and_unload()
    assert sorted(merged.state_dict()) == sorted(names)
    assert_depth_was_trained(merged, folder)
    merged.save_pretrained(tmp_path / "merged")
    assert_same(load(tmp_path / "merged")(IDS).logits, after)


def test_each_adapters_parameters_are_float32_until_they_are_merged(folder):
    model = peft.get_peft_model(load(folder, dtype=torch.bfloat16), peft.LoraConfig(**LORA))
    model.add_adapter("second", peft.LoraConfig(**LORA))
    own = [x for name, x in (biases(model) | gates(model)).items() if "modules_to_save" in name]
    assert [x.dtype for x in own] == [torch.float32] * 12
    stepped(model)
    assert {x.dtype for x in model.merge_and_unload().parameters()} == {torch.bfloat16}


def without_depths_parameters():
    return peft.LoraConfig(**LORA, exclude_modules=["depth_bias", "depth_gate"])


def test_a_later_adapter_has_depth_though_the_first_has_not(folder):
    model = peft.get_peft_model(load(folder), without_depths_parameters())
    assert not any(x.requires_grad for x in (biases(model) | gates(model)).values())
    first = stepped(model)
    model.add_adapter("second", peft.LoraConfig(**LORA))
    assert_same(model(IDS).logits, first)
    model.set_adapter("second")
    second = stepped(model)
    assert_same((merged := model.merge_and_unload())(IDS).logits, second)
    assert_depth_was_trained(merged, folder)


def test_an_adapter_saved_without_depths_parameters_loads_to_train(folder, tmp_path):
    expected = stepped(model := peft.get_peft_model(load(folder), without_depths_parameters()))
    model.peft_config["default"].exclude_modules = None  # as release 0.2.0 saved them
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter", is_trainable=True)
    loaded.load_adapter(tmp_path / "adapter", "again", is_trainable=True)
    assert_same(loaded(IDS).logits, expected)


def test_prompt_tuning_trains_and_saves_depth(folder, tmp_path):
    config = peft.PromptTuningConfig(**LORA, num_virtual_tokens=3)
    expected = stepped(model := peft.get_peft_model(load(folder), config))
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter")
    assert_same(loaded(IDS).logits, expected)
    assert all(x.grad is not None for x in gates(model).values() if x.requires_grad)
    assert sum(x.requires_grad for x in gates(model).values()) == 3
    with model.disable_adapter():
        assert_same(model(IDS).logits, load(folder)(IDS).logits)
    assert_same(model(IDS).logits, expected)


class Holder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.held = model

    def forward(self, *args, **kwargs):
        return self.held(*args, **kwargs)


def test_lora_on_a_module_that_holds_the_model(folder, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    expected = stepped(model := peft.get_peft_model(Holder(load(folder)), config))
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(Holder(load(folder)), tmp_path / "adapter")
    loaded.merge_and_unload().held.save_pretrained(tmp_path / "merged")
    assert_same((merged := load(tmp_path / "merged"))(IDS).logits, expected)
    assert_depth_was_trained(merged, folder)


@pytest.mark.parametrize("make", [add_depth, from_llama])
def test_lora_with_replicated_layers(make):
    config = peft.LoraConfig(**LORA, layer_replication=[[0, 2], [0, 3]])
    model = peft.get_peft_model(make(stock("llama")), config)
    with record_depth_share(model, per_slot=True) as shares:
        model(IDS, use_cache=False)
    assert [x.shape[-1] for x in shares] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("folder", ["added"], indirect=True)
def test_our_adapter_on_the_stock_base(folder, tmp_path):
    peft.get_peft_model(load(folder), peft.LoraConfig(**LORA)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="these weights have a depth_"):
        peft.PeftModel.from_pretrained(stock("qwen3"), tmp_path / "adapter")
    with pytest.raises(ValueError, match="these weights have a depth_"):
        stock("qwen3").load_adapter(str(tmp_path / "adapter"))


def test_a_stock_models_adapter_is_left_alone():
    model = peft.get_peft_model(stock("qwen3"), peft.LoraConfig(**LORA))
    assert model.peft_config["default"].modules_to_save is None


def test_lora_on_a_model_saved_by_the_first_release():
    model = peft.get_peft_model(load(SAVED / "0.1.0"), peft.LoraConfig(**SAVES_DEPTH))
    expected = torch.load(SAVED / "0.1.0" / "expected.pt", DEVICE)
    assert_same(model(expected["input_ids"]).logits, expected["logits"])
    assert sum(x.requires_grad for x in biases(model).values()) == model.config.num_hidden_layers


@pytest.mark.parametrize("make", [add_depth, from_llama])
def test_an_adapter_whose_base_was_never_saved_says_so(make, tmp_path):
    stock("llama").save_pretrained(tmp_path)
    with mock.patch("socket.socket.connect", side_effect=AssertionError("the network")) as connect:
        peft.get_peft_model(make(load(tmp_path)), peft.LoraConfig(**LORA)).save_pretrained(
            tmp_path / "adapter"
        )
        for auto in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
            with pytest.raises((OSError, ValueError), match="save the converted model"):
                auto.from_pretrained(tmp_path / "adapter")
    assert not connect.called


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_before_left_padding(folder, kind):
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(load(folder), config)
    mask = rows("000111111", "111111111")
    other = IDS.masked_fill(mask == 0, 7)
    outputs = [model(ids, attention_mask=mask, labels=IDS) for ids in (IDS, other)]
    assert_same(*(each.logits[:, -6:] for each in outputs))
    outputs[0].loss.backward()
    assert all(x.grad.any() for x in model.prompt_encoder.parameters())

"""`add_depth` on a model with several towers gives its language model depth."""

import copy
import importlib.util

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from moda_dispatch.hf import add_depth
from tests.harness import DEVICE
from tests.hf.families import IDS, SIZES, SLIDING, gates, rows, trained, turned_up, with_depth_of
from tests.models import assert_same

IMAGE, START = 49, 48
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START}
HYBRID = {"layer_types": ["full_attention", "linear_attention", "full_attention"], "head_dim": 8}
HYBRID |= {f"linear_{x}": 4 for x in ("num_key_heads", "num_value_heads", "key_head_dim")}
HYBRID |= {"linear_value_head_dim": 4, "rope_parameters": AXES | {"partial_rotary_factor": 1.0}}
OPTIONS = {
    "llava": {
        "text_config": SIZES | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
    },
    "gemma3": {
        "text_config": SIZES | SLIDING | {"sliding_window": 3, "query_pre_attn_scalar": 16},
        "vision_config": TOWER,
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
    },
    "qwen3_vl": QWEN
    | {
        "text_config": SIZES | {"head_dim": 8, "rope_parameters": AXES},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": QWEN | {"text_config": SIZES | HYBRID, "vision_config": QWEN_TOWER},
}
if importlib.util.find_spec("fla"):  # Qwen3.5's linear layers then use it, and it rounds to TF32.
    del OPTIONS["qwen3_5"]
every_family = pytest.mark.parametrize("family", OPTIONS)


def stock(family, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(OPTIONS[family]))
    model = AutoModelForImageTextToText.from_config(config, **options)
    for weight in model.parameters():  # Gemma3's projection of the image starts as zeros.
        if weight.ndim == 2 and not weight.any():
            weight.detach().normal_(std=0.2)
    return model.to(DEVICE).eval()


def with_images(family):
    """Each sample has an image of four tokens, and the first has padding on its left."""
    ids = IDS.clamp(max=START - 1)
    ids[0, 2], ids[0, 3:7], ids[1, 0], ids[1, 1:5] = START, IMAGE, START, IMAGE
    given = {"input_ids": ids, "attention_mask": rows("011111111", "111111111")}
    size = (32, 24) if family.startswith("qwen") else (2, 3, 8, 8)
    given["pixel_values"] = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    if family.startswith("qwen"):
        given |= {"image_grid_thw": rows("144", "144"), "mm_token_type_ids": (ids == IMAGE).int()}
    return given | ({"token_type_ids": (ids == IMAGE).long()} if family == "gemma3" else {})


def to_train(family):
    positions = {"position_ids": rows("001234567", "012345678")} if family == "gemma3" else {}
    return with_images(family) | positions | {"use_cache": False}


def pair(family):
    """A model with depth turned up, and its reference."""
    model = turned_up(add_depth(stock(family)))
    attention = {"text_config": "concatenated", "vision_config": "sdpa", "": "concatenated"}
    return model, with_depth_of(model, stock(family, attn_implementation=attention))


@every_family
def test_it_starts_as_the_original_and_leaves_the_other_tower_alone(family):
    model, given = add_depth(stock(family)), with_images(family)
    real = given["attention_mask"].bool()
    assert_same(model(**given).logits[real], stock(family)(**given).logits[real], 1e-3)
    assert gates(model) and all("language_model" in name for name in gates(model))
    assert model.config.vision_config._attn_implementation == "sdpa"


@every_family
def test_gradients(family):
    model, reference = pair(family)
    model.train().gradient_checkpointing_enable()
    given = to_train(family)
    assert_same(trained(model, **given), trained(reference, **given), 1e-4)


@pytest.mark.kernels
def test_an_image_attends_both_ways_on_our_kernels(monkeypatch):
    model, reference = pair("gemma3")
    monkeypatch.setenv("MODA_BACKEND", "triton")
    given = to_train("gemma3")
    assert_same(trained(model, **given), trained(reference, **given), 1e-4)


@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_images(family, cache):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"pad_token_id": 0, "suppress_tokens": [IMAGE, START], **with_images(family)}
    model, reference = pair(family)
    got = model.generate(cache_implementation=cache, disable_compile=True, **options)
    expected = reference.generate(use_cache=False, **options)
    assert_same(torch.stack(got.logits), torch.stack(expected.logits), 1e-4)


@every_family
def test_saving_and_loading(family, tmp_path):
    model, given = turned_up(add_depth(stock(family), slot_layers=[0])), with_images(family)
    expected = model(**given).logits
    for _ in range(2):
        model.save_pretrained(tmp_path)
        model, report = AutoModelForImageTextToText.from_pretrained(
            tmp_path, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values()) and model.config.slot_layers == [0]
        assert_same(copy.deepcopy(model.to(DEVICE))(**given).logits, expected)
    assert model.config.vision_config._attn_implementation == "eager"
    for kind in (type(stock(family)), type(stock(family).model.language_model)):
        with pytest.raises((ValueError, AttributeError), match=r"import moda_dispatch\.hf"):
            kind.from_pretrained(tmp_path, attn_implementation="sdpa")


@pytest.mark.skipif("qwen3_5" not in OPTIONS, reason="fla is installed")
def test_the_language_model_that_an_auto_class_takes_out_keeps_its_depth(tmp_path):
    (model := pair("qwen3_5")[0]).save_pretrained(tmp_path)
    alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert_same(alone(IDS).logits, model(IDS).logits)


def test_left_padding_under_an_outer_models_masks():
    model, _ = pair("gemma3")
    assert_same(
        model(**with_images("gemma3")).logits[:, 1:], model(**to_train("gemma3")).logits[:, 1:]
    )


def test_sequences_packed_under_an_outer_models_masks():
    model, _ = pair("gemma3")
    packed = model(IDS[:1], position_ids=rows("012301234"), use_cache=False).logits
    assert_same(packed[:, 4:], model(IDS[:1, 4:]).logits)


def test_two_towers_that_do_not_generate(tmp_path):
    config = transformers.SiglipConfig(text_config=SIZES, vision_config=TOWER)
    model = turned_up(add_depth(transformers.SiglipModel(config).to(DEVICE).eval()))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path).to(DEVICE)
    assert all(name.startswith("text_model") for name in gates(loaded)) and gates(loaded)
    assert_same(*(x.text_model(IDS).last_hidden_state for x in (loaded, model)))

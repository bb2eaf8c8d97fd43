"""The folders, adapters and pickles that each release saved give the logits that they gave."""

import importlib
from pathlib import Path

import pytest
import torch
import transformers

from moda_dispatch.hf import MoDAConfig
from tests.harness import DEVICE
from tests.hf.families import SIZES
from tests.models import assert_same

SAVED = Path(__file__).parents[1] / "saved_models"


def each(*patterns):
    found = [sorted(SAVED.glob(pattern)) for pattern in patterns]
    assert all(found)
    paths = [path for some in found for path in some]
    return pytest.mark.parametrize("path", paths, ids=lambda x: x.relative_to(SAVED).as_posix())


def check(model, folder):
    given = torch.load(folder / "expected.pt", DEVICE)
    expected = given.pop("logits")
    assert_same(model.to(DEVICE)(**given).logits, expected)


def opened(folder):
    has_images = folder.name == "multimodal"
    auto = (
        transformers.AutoModelForImageTextToText
        if has_images
        else transformers.AutoModelForCausalLM
    )
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@each("**/config.json")
def test_a_folder(path):
    check(opened(path.parent), path.parent)


@each("*/adapter")
def test_an_adapter(path):
    peft = pytest.importorskip("peft")
    check(peft.PeftModel.from_pretrained(opened(path.parent), path), path)


@each("*/added_depth.pt", "*/added_depth/pickled.pt", "*/own/pickled.pt")
def test_a_pickled_model_runs_and_is_saved_again(path, tmp_path):
    model = torch.load(path, weights_only=False)
    check(model, path.parent)
    model.save_pretrained(tmp_path)
    check(opened(tmp_path), path.parent)


@each("*/with_lora/pickled.pt")
def test_a_pickled_model_with_an_adapter_runs_and_is_merged(path):
    pytest.importorskip("peft")
    model = torch.load(path, weights_only=False)
    check(model, path.parent)
    check(model.merge_and_unload(), path.parent)


@each("**/configuration_moda.py")
def test_the_code_in_a_saved_folder_stays_as_it_was_released(path, tmp_path):
    """Every later release must run it, so it may import only public names."""
    MoDAConfig(**SIZES).save_pretrained(tmp_path)
    assert (tmp_path / path.name).read_text() == path.read_text()


def test_a_transformers_that_drops_an_adapters_depth_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "5.17.0")
    with pytest.raises(ImportError, match=r"transformers>=5\.18 is required"):
        importlib.reload(importlib.import_module("moda_dispatch.hf"))

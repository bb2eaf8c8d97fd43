"""What is refused, and what the entry point costs."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import vllm
from safetensors.torch import load_file, save_file
from vllm.engine.arg_utils import EngineArgs

import moda_vllm
from benchmarks.families import tiny
from moda_dispatch.hf import add_depth
from moda_vllm import internals
from tests.serving.engines import SETTINGS, engine, generate, saved

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
REFUSED = {
    "a cache in fp8": ({}, {"kv_cache_dtype": "fp8"}),
    "a cache in bfloat16": ({}, {"kv_cache_dtype": "bfloat16"}),
    "pipeline stages": ({}, {"pipeline_parallel_size": 2}),
    "context parallelism": ({}, {"tensor_parallel_size": 4, "decode_context_parallel_size": 2}),
    "the TRITON_ATTN backend": ({}, {"attention_backend": "TRITON_ATTN"}),
    "dynamic RoPE": ({"family": "llama", "rope_parameters": DYNAMIC}, {}),
    "ngram_gpu speculation": ({}, {"speculative_config": DRAFTS}),
    "conv layers": ({"family": "lfm2"}, {}),
    "chunked_attention layers": ({"family": "llama4_text"}, {}),
    "a class of your own": ({"family": "llama"}, {"hf_overrides": {"user_class": "Mine"}}),
    "not causal": ({}, {"hf_overrides": {"is_causal": False}}),
    "pooling": ({}, {"runner": "pooling"}),
}


def settle(folder, **settings):
    return EngineArgs(str(folder), **SETTINGS | settings).create_engine_config()


@pytest.mark.parametrize("reason", REFUSED)
def test_what_is_not_served_is_refused_with_the_reason(reason, tmp_path):
    options, settings = REFUSED[reason]
    saved(tmp_path, **options)
    with pytest.raises(ValueError, match=reason):
        settle(tmp_path, **settings)


MISREAD = {"jetmoe": "its KV heads", "moshi": "its window", "roberta": "positions from 0"}
MISREAD["minimax_m3_vl_text"] = "no plain SwiGLU"


@pytest.mark.parametrize(("family", "reason"), MISREAD.items())
def test_a_family_that_vllm_would_misread_is_refused(family, reason, tmp_path):
    """On a GPU, vLLM runs the model as it starts. Here only a request does."""
    add_depth(tiny(family, sliding_window=5, vocab_size=50, pad_token_id=1)).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match=reason), engine(tmp_path) as llm:
        generate(llm)


def test_the_stock_transformers_back_end_is_refused(tmp_path):
    """It would leave depth out."""
    saved(tmp_path, "llama")
    with pytest.raises(ValueError, match="back end"), engine(tmp_path, model_impl="transformers"):
        pass


def test_this_release_has_every_name_that_we_rely_on(monkeypatch):
    assert internals.missing() == []
    monkeypatch.setattr(internals, "METHODS", ["Attention.renamed"])
    assert internals.missing() == ["Attention.renamed"]


def test_only_one_module_names_vllms_internals():
    for path in Path(moda_vllm.__file__).parent.glob("*.py"):
        assert not re.search(r"(from|import) vllm\.", path.read_text()), path


def test_a_config_that_asks_for_what_the_model_lacks_is_refused(tmp_path):
    saved(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 4}))
    with pytest.raises(ValueError, match="sliding_window"):
        settle(tmp_path)


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.depth_bias", "model.norm.weight"])
def test_a_missing_weight_is_an_error(name, tmp_path):
    saved(tmp_path, "llama")
    weights = load_file(tmp_path / "model.safetensors")
    del weights[name]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name.split(".")[-1]), engine(tmp_path):
        pass


def test_a_broken_registry_only_logs(monkeypatch):
    monkeypatch.setattr(vllm, "ModelRegistry", None)
    with mock.patch("logging.Logger.warning") as warning:
        moda_vllm.register()
    assert "cannot be served" in warning.call_args.args[0]


FRESH = """
import sys
import pytest
from transformers import AutoConfig
from vllm.plugins import load_general_plugins

load_general_plugins()
assert "moda_vllm" in sys.modules
assert not {"moda_dispatch", "moda_backends"} & set(sys.modules)

from moda_vllm import refusals

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(refusals, "version", lambda _: "0.350.1")
    with pytest.raises(RuntimeError, match="need vLLM 0.35 or 0.36, got 0.350.1"):
        AutoConfig.from_pretrained(sys.argv[1])
assert type(AutoConfig.from_pretrained(sys.argv[1])).__name__ == "MoDAConfig"
"""


def test_nothing_is_imported_until_a_moda_model_opens_and_then_the_version_is_checked(tmp_path):
    saved(tmp_path)
    subprocess.run([sys.executable, "-c", FRESH, tmp_path], check=True)

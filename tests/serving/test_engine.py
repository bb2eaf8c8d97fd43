"""vLLM's tokens and log-probabilities against transformers'."""

import json
from pathlib import Path

import pytest
from vllm import SamplingParams

from tests.serving.engines import MODELS, NGRAMS, PROMPTS, check, engine, generate, saved


@pytest.mark.parametrize("name", MODELS)
def test_chunked_and_mixed_steps_match_transformers(name, tmp_path):
    model = saved(tmp_path, **MODELS[name])
    with engine(tmp_path) as llm:
        check(model, generate(llm))


def test_a_cached_prefix_and_preemption_change_nothing(tmp_path):
    model = saved(tmp_path, ffn_slot=True)
    with engine(tmp_path, num_gpu_blocks_override=6, disable_log_stats=False) as llm:
        generate(llm, PROMPTS[:1])
        (again,) = generate(llm, PROMPTS[3:])
        crowded = generate(llm, [PROMPTS[0][n : n + 14] for n in range(4)], tokens=8)
        (preempted,) = [x for x in llm.get_metrics() if x.name == "vllm:num_preemptions"]
    assert again.num_cached_tokens == 32
    assert preempted.value > 0
    check(model, [again, *crowded])


def test_speculation_by_ngrams_changes_nothing(tmp_path):
    model = saved(tmp_path, "llama")
    with engine(tmp_path, speculative_config=NGRAMS, disable_log_stats=False) as llm:
        check(model, generate(llm, PROMPTS[:2], tokens=10))
        (drafted,) = [x for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_drafts"]
    assert drafted.value > 0


def test_compiled_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = saved(tmp_path, ffn_slot=True, qk_norm=True, depth_bias=0.0)
    with engine(tmp_path, enforce_eager=False) as llm:
        check(model, generate(llm))


def test_tensor_parallel(tmp_path):
    model = saved(tmp_path, ffn_slot=True, qk_norm=True, depth_bias=0.0, depth_gate=0.5)
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        check(model, generate(llm))


def test_a_model_that_olmo_core_trained():
    folder = Path(__file__).with_name("from_olmo_core")
    prompt, expected = json.loads((folder / "olmo_core.json").read_text()).values()
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    with engine(folder) as llm:
        (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    got = [
        x[token].logprob for x, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    assert got == pytest.approx(expected, abs=1e-4)

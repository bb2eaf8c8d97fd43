"""vLLM's real FlashAttention and CUDA graphs, which need 16 bits and a GPU."""

import copy
import random

import pytest
import torch

from moda_vllm import flash
from moda_vllm.model import choose_backend
from tests.harness import ON_HOPPER, needs_gpu
from tests.serving.engines import MODELS, engine, expected, generate, saved

pytestmark = needs_gpu
TOLERANCE = 1e-2  # of a log-probability, between float16 and float32


@pytest.mark.parametrize("name", MODELS)
def test_half_precision_matches_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = saved(tmp_path, **MODELS[name])
    assert choose_backend(model.config.head_dim, torch.float16) is flash.Backend
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0} if name != "paper" else {}
    with engine(tmp_path, dtype="float16", enforce_eager=False, compilation_config=graphs) as llm:
        results = generate(llm)
    for result in results:
        (answer,) = result.outputs
        tokens = list(answer.token_ids)
        right = expected(model, result.prompt_token_ids, tokens)
        got = torch.tensor(
            [x[token].logprob for x, token in zip(answer.logprobs, tokens, strict=True)]
        )
        # Rounding may break a near tie either way.
        for exact in (right[range(len(tokens)), tokens], right.amax(-1)):
            torch.testing.assert_close(got, exact, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("version", [2, 3])
def test_hundreds_of_requests_in_padded_batches(version, tmp_path, monkeypatch):
    """They end at different steps, so each graph replays with many numbers of empty rows.

    FlashAttention-2 spoils real rows with them only in layers with grouped heads and no window.
    """
    if version == 3 and not ON_HOPPER:
        pytest.skip("needs an H100 or H200")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16}
    model, draw = saved(tmp_path, **MODELS["plain"], **heads), random.Random(0)
    prompts = [draw.choices(range(2, 50), k=draw.randint(1, 60)) for _ in range(300)]
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}
    settings = {"enforce_eager": False, "attention_config": {"flash_attn_version": version}}
    settings |= {"max_num_seqs": 320, "max_num_batched_tokens": 4096}
    settings |= {"compilation_config": graphs | {"cudagraph_capture_sizes": [8, 64, 320]}}
    with engine(tmp_path, dtype="float16", kv_cache_memory_bytes=2**28, **settings) as llm:
        results = generate(llm, prompts, [draw.randint(2, 18) for _ in prompts])
    half, errors = copy.deepcopy(model).half(), []
    for result in results:
        (answer,) = result.outputs
        tokens = list(answer.token_ids)
        got = [x[token].logprob for x, token in zip(answer.logprobs, tokens, strict=True)]
        right, plain = (
            expected(each, result.prompt_token_ids, tokens)[range(len(tokens)), tokens]
            for each in (model, half)
        )
        errors.append(torch.stack([torch.tensor(got), plain]) - right)
    served, in_transformers = torch.cat(errors, 1).abs().amax(1).tolist()
    assert served <= 2 * in_transformers

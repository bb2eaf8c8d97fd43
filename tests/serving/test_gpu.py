"""vLLM's real FlashAttention and CUDA graphs, which need 16 bits and a GPU."""

import pytest
import torch

from moda_vllm import attention, flash
from tests.harness import needs_gpu
from tests.serving.engines import MODELS, engine, expected, generate, saved

pytestmark = needs_gpu
TOLERANCE = 1e-2  # of a log-probability, between float16 and float32


@pytest.mark.parametrize("name", MODELS)
def test_half_precision_matches_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = saved(tmp_path, **MODELS[name])
    assert attention.choose_backend(model.config.head_dim, torch.float16) is flash.Backend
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

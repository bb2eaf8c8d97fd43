"""vLLM's real FlashAttention and CUDA graphs, which need 16 bits and a GPU."""

import contextlib
import copy
import random

import pytest
import torch
import triton

from moda_vllm import flash
from moda_vllm.model import choose_backend
from tests.harness import ON_HOPPER, needs_gpu, needs_hopper
from tests.hf.families import stock
from tests.serving.engines import MODELS, NGRAMS, SIZES, engine, expected, generate, saved
from tests.serving.test_adapters import LORA, adapter

pytestmark = needs_gpu
ONLY_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}
TOLERANCE = 1e-2  # of a log-probability, between float16 and float32


def errors(model, results):
    """Of each chosen token's log-probability, and how far it falls short of the best token's."""
    found = []
    for result in results:
        (answer,) = result.outputs
        tokens = list(answer.token_ids)
        right = expected(model, result.prompt_token_ids, tokens)
        got = [x[token].logprob for x, token in zip(answer.logprobs, tokens, strict=True)]
        exact = torch.stack([right[range(len(tokens)), tokens], right.amax(-1)])
        found.append(torch.tensor(got) - exact)
    return torch.cat(found, 1).abs()


def beside_transformers(model, dtype, results):
    """The errors of the chosen tokens' log-probabilities, and transformers' own in that dtype."""
    rounded, found = copy.deepcopy(model).to(dtype), []
    for result in results:
        (answer,) = result.outputs
        tokens = list(answer.token_ids)
        got = [x[token].logprob for x, token in zip(answer.logprobs, tokens, strict=True)]
        right, plain = (
            expected(each, result.prompt_token_ids, tokens)[range(len(tokens)), tokens]
            for each in (model, rounded)
        )
        found.append(torch.stack([torch.tensor(got), plain]) - right)
    return torch.cat(found, 1).abs()


@contextlib.contextmanager
def compiling_none_of_ours():
    modules = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda fn, **_: modules.append(fn.module)
        yield
    assert not [x for x in modules if x.startswith("moda_")]


@pytest.fixture(autouse=True)
def own_compile_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def in_half_precision(name, folder, version):
    model = saved(folder, **MODELS[name])
    assert choose_backend(SIZES["head_dim"], torch.float16) is flash.Backend
    graphs = {} if name in ("paper", "qwen3") and version is None else ONLY_GRAPHS
    # vLLM takes no Gemma in float16, and only in bfloat16 can a graph hold gpt-oss's experts.
    dtype = torch.bfloat16 if name.startswith(("gemma", "gpt_oss")) else torch.float16
    settings = {"dtype": str(dtype).removeprefix("torch."), "enforce_eager": False}
    settings |= {"attention_config": {"flash_attn_version": version}, "compilation_config": graphs}
    with engine(folder, **settings) as llm, compiling_none_of_ours():
        results = generate(llm, tokens=20)
    served, in_transformers = beside_transformers(model, dtype, results).mean(1).tolist()
    assert served <= 2 * in_transformers


@pytest.mark.parametrize("name", MODELS)
def test_half_precision_matches_transformers(name, tmp_path):
    in_half_precision(name, tmp_path, None)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt_oss"])
def test_flash_attention_2(name, tmp_path):
    in_half_precision(name, tmp_path, 2)


def test_speculation_by_ngrams_in_cuda_graphs(tmp_path):
    model = saved(tmp_path, "llama")
    settings = {"dtype": "float16", "enforce_eager": False, "compilation_config": ONLY_GRAPHS}
    with engine(tmp_path, speculative_config=NGRAMS, **settings) as llm:
        assert errors(model, generate(llm, tokens=20)).max() < TOLERANCE


def test_adapters_in_cuda_graphs(tmp_path):
    adapted, request = adapter(model := saved(tmp_path, "llama"), tmp_path, 1)
    settings = {"dtype": "float16", "enforce_eager": False, "compilation_config": ONLY_GRAPHS}
    with engine(tmp_path, **settings, **LORA) as llm:
        results = generate(llm, lora_request=[request, None] * 2)
    assert errors(adapted, results[::2]).max() < TOLERANCE
    assert errors(model, results[1::2]).max() < TOLERANCE


@needs_hopper
@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_fp8_costs_about_what_it_costs_the_stock_model(setting, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    models = {
        "ours": saved(tmp_path / "ours", "llama", **sizes),
        "stock": stock("llama", **SIZES | sizes),
    }
    models["stock"].save_pretrained(tmp_path / "stock")
    mean = {}
    for name, model in models.items():
        with engine(tmp_path / name, dtype="bfloat16", **{setting: "fp8"}) as llm:
            mean[name] = errors(model, generate(llm, tokens=30))[0].mean()
    assert mean["ours"] <= 2 * mean["stock"]


@pytest.mark.parametrize("version", [2, 3])
def test_hundreds_of_requests_in_padded_batches(version, tmp_path):
    """They end at different steps, so each graph replays with many numbers of empty rows.

    FlashAttention-2 spoils real rows with them only in layers with grouped heads and no window.
    """
    if version == 3 and not ON_HOPPER:
        pytest.skip("needs an H100 or H200")
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16}
    model, draw = saved(tmp_path, **MODELS["plain"], **heads), random.Random(0)
    prompts = [draw.choices(range(2, 50), k=draw.randint(1, 60)) for _ in range(300)]
    settings = {"enforce_eager": False, "attention_config": {"flash_attn_version": version}}
    settings |= {"max_num_seqs": 320, "max_num_batched_tokens": 4096}
    settings |= {"compilation_config": ONLY_GRAPHS | {"cudagraph_capture_sizes": [8, 64, 320]}}
    with engine(tmp_path, dtype="float16", kv_cache_memory_bytes=2**28, **settings) as llm:
        with compiling_none_of_ours():
            results = generate(llm, prompts, [draw.randint(2, 18) for _ in prompts])
    served, in_transformers = beside_transformers(model, torch.float16, results).amax(1)
    assert served <= 2 * in_transformers

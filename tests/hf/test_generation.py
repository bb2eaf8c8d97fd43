"""Static caches, compiled `generate` and continuous batching, against a forward with no cache."""

import functools
from unittest import mock

import pytest
import torch
from transformers import (
    CompileConfig,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
    StaticCache,
)

from moda_dispatch.hf import batching, masks
from moda_dispatch.nn import record_depth_share
from tests.harness import needs_gpu
from tests.hf.families import IDS, converted, needs_transformers, rows
from tests.hf.test_model import build
from tests.models import assert_same

FAMILIES = ["llama", "qwen3", "olmo2", "gemma2", "mistral", "gpt_oss", "gpt2", "deepseek_v3"]
MODELS = {family: functools.partial(converted, family) for family in FAMILIES}
MODELS |= {"ours": build, "ours, 8 bits": functools.partial(build, slot_bits=8, post_norm=True)}
PADDING = rows("111111111", "000011111")
OUTPUTS = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def check_compiled(model, **options):
    config = CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    for mask in (PADDING, PADDING.flip(0)):
        given = OUTPUTS | {"attention_mask": mask, "pad_token_id": 0}
        got = model.generate(IDS, cache_implementation="static", compile_config=config, **given)
        expected = model.generate(IDS, use_cache=False, **given)
        assert_same(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["ours", "ours, 8 bits", "qwen3"])
def test_every_step_is_one_graph_that_a_cuda_graph_can_hold(name):
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        assert all(isinstance(x, torch.Tensor) for x in inputs)  # No size is left to vary.
        return graph

    check_compiled(MODELS[name](), backend=backend)
    (graph,) = graphs
    targets = [node.target for node in graph.graph.nodes]
    assert sum("moda_in_" in str(x) for x in targets) == 3
    assert not [x for x in targets if torch.Tag.cudagraph_unsafe in getattr(x, "tags", ())]


@needs_gpu
@pytest.mark.parametrize("name", ["ours", "llama"])
def test_the_compilers_own_cuda_graphs(name):
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        check_compiled(MODELS[name](), mode="reduce-overhead")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ours", "llama"])
@torch.no_grad()
def test_compiled_chunks_of_a_prompt(name):
    model = MODELS[name]()
    cache = StaticCache(config=model.config, max_cache_len=12)
    step = torch.compile(model, fullgraph=True, backend="eager")
    model(IDS[:, :5], PADDING[:, :5], past_key_values=cache)
    logits = step(IDS[:, 5:], PADDING, past_key_values=cache).logits
    assert_same(logits, model(IDS, PADDING).logits[:, 5:])
    if name == "ours" and IDS.is_cpu:  # A GPU's assertion would end the process's use of it.
        with pytest.raises(RuntimeError, match=r"cached \+ new tokens"):
            step(IDS[:, :2], PADDING, past_key_values=cache)


CACHES = {
    "growing": lambda config: DynamicCache(),
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config=config, max_cache_len=12),
}


def interrupt(model, module, ids, cache):
    hook = module.register_forward_pre_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with hook, pytest.raises(KeyboardInterrupt):
        model(ids, past_key_values=cache)


@pytest.mark.parametrize("name", ["ours", "llama", "gemma2"])
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("where", ["layers.2", "norm"])
@pytest.mark.parametrize("cached", [0, 8])
@torch.no_grad()
def test_an_interrupted_step_is_not_repeated(name, kind, where, cached):
    model = MODELS[name]()
    cache = CACHES[kind](model.config)
    if cached:
        model(IDS[:, :cached], past_key_values=cache)
    interrupt(model, model.model.get_submodule(where), IDS[:, cached:], cache)
    for _ in range(2):
        with pytest.raises(ValueError, match="caches' lengths differ"):
            model(IDS[:, cached:], past_key_values=cache)
    cache.reset()
    if any(layer.get_seq_length() for layer in cache.layers):  # Some versions only zero them.
        cache = CACHES[kind](model.config)
    assert_same(model(IDS, past_key_values=cache).logits, model(IDS).logits)


@pytest.mark.parametrize("name", ["ours", "llama"])
@pytest.mark.parametrize("kind", CACHES)
@torch.no_grad()
def test_a_step_that_stored_nothing_is_repeated(name, kind):
    model = MODELS[name]()
    cache = CACHES[kind](model.config)
    with mock.patch.object(masks, "require", side_effect=AssertionError("it waited for the GPU")):
        model(IDS[:, :7], past_key_values=cache)
        model(IDS[:, 7:8], past_key_values=cache)
    interrupt(model, model.model.layers[0], IDS[:, 8:], cache)
    assert_same(model(IDS[:, 8:], past_key_values=cache).logits, model(IDS).logits[:, 8:])


@pytest.mark.skipif(not IDS.is_cpu, reason="a GPU's assertion would end the process's use of it")
@pytest.mark.parametrize("name", ["ours", "llama"])
@torch.no_grad()
def test_a_graph_refuses_a_static_cache_that_another_left_uneven(name):
    model = MODELS[name]()
    cache = CACHES["static"](model.config)
    model(IDS[:, :8], past_key_values=cache)
    first = cache.layers[0]
    cache.update(first.keys[:, :, :1].clone(), first.values[:, :, :1].clone(), 0)
    with pytest.raises(RuntimeError, match="caches' lengths differ"):
        torch.compile(model, fullgraph=True, backend="eager")(IDS[:, 8:], past_key_values=cache)


@torch.no_grad()
def test_a_static_cache_that_is_too_short():
    model = build()
    with pytest.raises(ValueError, match="room for 8 tokens, and this step needs 9"):
        model(IDS, past_key_values=StaticCache(config=model.config, max_cache_len=8))


needs_batching = needs_transformers("5.25", "continuous batching is refused")
PROMPTS = [IDS[0].tolist() * 2, IDS[1, :3].tolist(), [*IDS[0].tolist(), 7], [5]]


def in_a_batch(model, **options):
    """Small pages and steps make it mix chunks of prompts with decoding, and share prefixes."""
    sizes = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 8, "max_requests_per_batch": 4}
    config = ContinuousBatchingConfig(return_logprobs=True, **sizes | options)
    generation = GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(PROMPTS, generation, config, progress_bar=False)
    assert [x.error for x in results.values()] == [None] * len(PROMPTS)
    return list(results.values())


def check_batch(model, **options):
    for prompt, result in zip(PROMPTS, in_a_batch(model, **options), strict=True):
        ids = torch.tensor([prompt + result.generated_tokens], device=IDS.device)
        best = model(ids[:, :-1]).logits[0, -5:].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert_same(torch.tensor(result.logprobs), best.values.cpu())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@needs_batching
def test_generate_batch(name):
    model = MODELS[name]()
    if name == "gpt_oss":  # Its Python loop over experts waits for the GPU, which no graph can.
        model.set_experts_implementation("batched_mm")
    with mock.patch.object(batching, "_on_pages", wraps=batching._on_pages) as on_pages:
        check_batch(model)
    assert on_pages.called == (name not in ("gemma2", "mistral", "gpt_oss", "deepseek_v3"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ours", "llama", "gemma2"])
@pytest.mark.parametrize("pages", [0, 3, None])
@needs_batching
def test_a_batch_padded_as_for_a_graph(name, pages):
    unchanged = CompileConfig(backend="eager", mode=None)
    with mock.patch("torch.compile", lambda function, **_: function):
        options = {"kv_padding_interval_size": 16, "decode_compile_config": unchanged}
        check_batch(MODELS[name](), max_blocks_per_request=pages, **options)


@pytest.mark.parametrize("name", ["ours", "llama"])
@needs_batching
def test_a_model_is_as_before_after_a_batch(name):
    model = MODELS[name]()
    before = model.generate(IDS, max_new_tokens=3), model.config.to_json_string()
    with record_depth_share(model) as shares:
        in_a_batch(model)
    assert 0 < shares[-1][0].mean() < 1
    assert torch.equal(model.generate(IDS, max_new_tokens=3), before[0])
    assert model.config.to_json_string() == before[1]

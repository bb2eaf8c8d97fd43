"""Tiny saved models, engines for them, and the comparison with transformers."""

import contextlib

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from moda_dispatch.hf import MoDAConfig, MoDAForCausalLM, add_depth
from tests.harness import DEVICE
from tests.hf import families

_RANDOM = torch.randint(2, 50, (70,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [_RANDOM[:41], _RANDOM[50:53], [5], _RANDOM[:36] + _RANDOM[60:]]
SIZES = {"max_position_embeddings": 128, "head_dim": 16}
# Steps of 24 tokens split the long prompts, and mix them with others' decoding.
SETTINGS = {"max_model_len": 80, "max_num_batched_tokens": 24, "max_num_seqs": 4, "block_size": 16}
SETTINGS |= {"skip_tokenizer_init": True, "dtype": "float32", "kv_cache_memory_bytes": 2**20}
SETTINGS |= {"gpu_memory_utilization": 0.01} if DEVICE == "cuda" else {}  # to share the GPU
SETTINGS |= {"enforce_eager": True, "kernel_config": {"enable_jit_warmup": False}}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "attention_factor": 1.3}
YARN["original_max_position_embeddings"] = 32
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
SLIDING["layer_types"] = ["full_attention", "sliding_attention", "sliding_attention"]
PAPER = {"qk_norm": True, "ffn_slot": True, "post_norm": True, "rotate_depth": False}
BIASES = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    "plain": {"tie_word_embeddings": True},
    "paper": PAPER | {"hidden_act": "gelu"},
    "biases": BIASES | {"ffn_slot": True, "depth_bias": 0.0, "rope_parameters": YARN},
    "8 bits": {"slot_bits": 8, "depth_gate": 0.5, "ffn_slot": True},
    "llama": BIASES | {"family": "llama", "slot_bits": 8},
    "qwen3": SLIDING | {"family": "qwen3"},
    "a budget": {"ffn_slot": True, "num_hidden_layers": 5, "slot_layers": [1, 3]},
    "no slots": {"family": "llama", "slot_layers": []},
    "latent": {"family": "deepseek_v3", "head_dim": 8, "qk_rope_head_dim": 8},
    "granite": {"family": "granite", "logits_scaling": 3.0, "attention_multiplier": 0.3},
    "olmo2": {"family": "olmo2", "depth_share": 1},
    **{
        x: {"family": x}
        for x in ("qwen2", "mistral", "gemma2", "gemma3_text", "qwen3_moe", "gpt_oss")
    },
}


def saved(folder, family="moda", **options):
    """Norms and biases are random too, so that a weight in the wrong place shows."""
    if family == "moda":
        torch.manual_seed(0)
        model = MoDAForCausalLM(MoDAConfig(**families.SIZES | SIZES | options)).to(DEVICE).eval()
    else:
        slots = {name: options.pop(name, None) for name in ("slot_bits", "slot_layers")}
        slots["depth_share"] = options.pop("depth_share", 1e-5)
        stock = families.stock(family, **SIZES | options)
        model = add_depth(stock, input_ids=families.IDS, **slots)
    for name, x in model.named_parameters():
        if x.ndim == 1:
            x.detach().normal_(float("norm" in name), 1 if "depth_" in name else 0.2)
    model.save_pretrained(folder)
    return model


@contextlib.contextmanager
def engine(folder, **settings):
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(folder), **SETTINGS | settings)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, prompts=PROMPTS, tokens=6, **more):
    options = {"temperature": 0, "logprobs": 0, "detokenize": False}
    counts = tokens if isinstance(tokens, list) else [tokens] * len(prompts)
    sampling = [SamplingParams(max_tokens=count, **options) for count in counts]
    return llm.generate(
        [{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False, **more
    )


@torch.no_grad()
def expected(model, prompt, tokens):
    """The log-probabilities before each of the tokens."""
    logits = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE)).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1).cpu()


def check(model, results, atol=1e-4):
    assert results
    for result in results:
        (answer,) = result.outputs
        tokens = list(answer.token_ids)
        right = expected(model, result.prompt_token_ids, tokens)
        assert tokens == right.argmax(-1).tolist()
        got = [step[token].logprob for step, token in zip(answer.logprobs, tokens, strict=True)]
        torch.testing.assert_close(torch.tensor(got), right.amax(-1), atol=atol, rtol=0)

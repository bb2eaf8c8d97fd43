"""Says at start-up what is not served, and why."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from moda_vllm import internals

RELEASES = ("0.35", "0.36")  # We build on vLLM's internals, which change with every release.


def knows_this_version() -> bool:
    return ".".join(version("vllm").split(".")[:2]) in RELEASES


def check_version() -> None:
    if not knows_this_version():
        raise RuntimeError(
            f"MoDA models need vLLM {' or '.join(RELEASES)}, got {version('vllm')}: "
            f"pip install 'vllm=={RELEASES[-1]}.*'"
        )


def _of_the_model(model: Any) -> Iterator[str]:
    config = model.hf_text_config
    if model.is_multimodal_model and model.is_mm_prefix_lm:
        yield "images whose tokens attend both ways: pass --language-model-only"
    if model.runner_type != "generate" or not getattr(config, "is_causal", True):
        yield "pooling or attention that is not causal: only generation has been checked"
    if name := getattr(model.hf_config, "user_class", None):
        yield f"a class of your own, {name}, whose code vLLM would not run"
    kinds = set(getattr(config, "layer_types", None) or ())
    for kind in kinds - {"full_attention", "sliding_attention"}:
        yield f"{kind} layers, which vLLM's transformers back end lacks"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if (kind := each.get("rope_type")) in ("dynamic", "longrope"):
            yield f"{kind} RoPE, whose frequencies would have to follow each request's length"
    if config.model_type == "moda":
        from moda_dispatch.hf.inputs import refuse_unsupported

        refuse_unsupported(vars(config))


def has_flash_attention_3(config: Any) -> bool:
    platform, asked = internals.current_platform, config.attention_config.flash_attn_version
    on_hopper = platform.is_cuda() and platform.is_device_capability_family(90)
    return bool(on_hopper) and asked in (None, 3)


def _of_the_engine(config: Any) -> Iterator[str]:
    parallel, model, cache = config.parallel_config, config.model_config, config.cache_config
    if cache.cache_dtype in ("fp8", "fp8_e4m3"):
        if not has_flash_attention_3(config):
            yield "a cache in fp8, except on FlashAttention 3, which needs an H100 or H200"
    elif cache.cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        yield f"a cache in {cache.cache_dtype}: it must be in the model's {model.dtype}, or in fp8"
    if "mxfp4" in (model.quantization or ""):
        yield "MXFP4 weights, which vLLM's transformers back end lacks"
    if parallel.pipeline_parallel_size > 1:
        yield "pipeline stages, which would have to send the depth slots: use tensor parallelism"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism, which would count the depth slots once for each rank"
    if parallel.use_ubatching:
        yield "overlapped microbatches, which would overwrite each other's depth slots"
    if (drafts := config.speculative_config) is not None and drafts.method != "ngram":
        yield f"{drafts.method} speculation: only ngram has been checked with depth"
    attention = config.attention_config
    for backend in (attention.backend, *attention.backend_per_kind.values()):
        if backend is not None and backend.name != "FLASH_ATTN":
            yield f"the {backend.name} backend: depth needs the lse that FLASH_ATTN returns"


def _refuse(reasons: Iterator[str]) -> None:
    if (reason := next(reasons, None)) is not None:
        raise ValueError(f"a MoDA model cannot be served with {reason}")


class Checks:
    """vLLM calls these on its settings, before it starts a worker."""

    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        _refuse(_of_the_model(model_config))
        config, sizes = model_config.hf_text_config, model_config.model_arch_config
        if getattr(config, "kv_lora_rank", None):
            # vLLM's latent attention never forms the keys that are the slots, so it is not used.
            sizes.is_deepseek_mla = False
            sizes.head_size = config.qk_nope_head_dim + config.qk_rope_head_dim

    @staticmethod
    def verify_and_update_config(config: Any) -> None:
        _refuse(_of_the_engine(config))

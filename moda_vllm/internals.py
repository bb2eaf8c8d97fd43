"""Every internal name of vLLM's that we rely on. Each is imported when it is first used."""

import pkgutil
from typing import Any

_MODELS, _BACKENDS = "vllm.model_executor.models", "vllm.v1.attention.backends"
NAMES = {
    "Attention": "vllm.model_executor.layers.attention.attention",
    "AttentionBackend": "vllm.v1.attention.backend",
    "AttentionCGSupport": "vllm.v1.attention.backend",
    "AttentionImpl": "vllm.v1.attention.backend",
    "AttentionMetadataBuilder": "vllm.v1.attention.backend",
    "FlashAttentionBackend": f"{_BACKENDS}.flash_attn",
    "FlashAttentionImpl": f"{_BACKENDS}.flash_attn",
    "LoRAModelManager": "vllm.lora.model_manager",
    "TransformersForCausalLM": f"{_MODELS}.transformers",
    "TransformersMoEForCausalLM": f"{_MODELS}.transformers",
    "TransformersMultiModalForCausalLM": f"{_MODELS}.transformers",
    "TransformersMultiModalMoEForCausalLM": f"{_MODELS}.transformers",
    "WorkerLoRAManager": "vllm.lora.worker_manager",
    "canonicalize_singleton_dim_strides": "vllm.utils.torch_utils",
    "current_platform": "vllm.platforms",
    "fa_utils": _BACKENDS,
    "get_adapter_absolute_path": "vllm.lora.utils",
    "get_forward_context": "vllm.forward_context",
    "register_model_config": f"{_MODELS}.config",
}
# Those that we override or wrap. One that was renamed would silently never be called.
METHODS = (
    "LoRAModelManager.activate_adapter",
    "TransformersForCausalLM._create_model",
    "TransformersForCausalLM._decorate_cls_for_torch_compile",
    "TransformersForCausalLM._get_attn_cls",
    "TransformersForCausalLM._patch_config",
    "WorkerLoRAManager._load_adapter",
)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    globals()[name] = found = pkgutil.resolve_name(f"{NAMES[name]}.{name}")
    return found


def missing() -> list[str]:
    """What the installed release lacks."""
    lacking = []
    for path in (*NAMES, *METHODS):
        try:
            pkgutil.resolve_name(f"{NAMES[path.partition('.')[0]]}.{path}")
        except (ImportError, AttributeError):
            lacking.append(path)
    return lacking

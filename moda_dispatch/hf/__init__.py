"""MoDA for transformers. Importing this registers our models with the Auto classes."""

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "moda_dispatch.hf needs transformers: pip install 'transformers>=5.18,<6'"
    ) from error

from transformers.models.auto import modeling_auto
from transformers.utils.versions import require_version

from moda_dispatch.hf import adapters, patches
from moda_dispatch.hf.convert import from_llama
from moda_dispatch.hf.converted import ConvertedConfig, with_depth
from moda_dispatch.hf.in_place import add_depth
from moda_dispatch.hf.model import (
    MoDAConfig,
    MoDAForCausalLM,
    MoDAForSequenceClassification,
    MoDAModel,
)

require_version("transformers>=5.18", "Earlier ones load an adapter without its trained depth.")
patches.apply()
adapters.apply(MoDAConfig.model_type)
for _config in (MoDAConfig, ConvertedConfig):  # In vLLM, these replace stand-ins.
    transformers.AutoConfig.register(_config.model_type, _config, exist_ok=True)
for _auto, _names, _model in (
    (transformers.AutoModel, modeling_auto.MODEL_MAPPING_NAMES, MoDAModel),
    (
        transformers.AutoModelForCausalLM,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MoDAForCausalLM,
    ),
    (
        transformers.AutoModelForSequenceClassification,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        MoDAForSequenceClassification,
    ),
):
    _auto.register(MoDAConfig, _model)
    # With label smoothing, the Trainer shifts the labels only for a model that is named here.
    _names[MoDAConfig.model_type] = _model.__name__

__all__ = [
    "ConvertedConfig",
    "MoDAConfig",
    "MoDAForCausalLM",
    "MoDAForSequenceClassification",
    "MoDAModel",
    "add_depth",
    "from_llama",
    "with_depth",
]

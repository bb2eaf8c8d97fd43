"""Lets vLLM serve MoDA models.

vLLM calls `register` in every process, whatever the model. So this package stands beside
`moda_dispatch`, and imports none of it until a MoDA model is opened.
"""

import logging
from typing import Any

from moda_vllm import internals, refusals


def register() -> None:
    try:
        _register_configs()
        _register_models()
    except Exception as error:  # It must not stop anyone from serving another model.
        logging.getLogger("vllm.moda").warning("MoDA models cannot be served: %r", error)


def _register_configs() -> None:
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    def from_dict(settings: dict[str, Any], **options: Any) -> Any:
        refusals.check_version()
        import moda_dispatch.hf  # noqa: F401  (It replaces these stand-ins with the real classes.)

        return CONFIG_MAPPING[settings["model_type"]].from_dict(settings, **options)

    for kind in ("moda", "moda_converted"):
        if kind not in CONFIG_MAPPING:
            members = {"model_type": kind, "from_dict": staticmethod(from_dict)}
            members["__module__"] = __name__
            AutoConfig.register(kind, type("LazyConfig", (PreTrainedConfig,), members))


def _register_models() -> None:
    from transformers.models.auto import modeling_auto
    from vllm import ModelRegistry

    classes = {"MoDAForCausalLM": "MoDAForCausalLM"}
    for ours, families in (
        ("MoDAForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("MoDAMultiModal", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ):
        classes |= {f"MoDA{x.removeprefix('MoDA')}": ours for x in families.values()}
    for name, ours in classes.items():
        ModelRegistry.register_model(name, f"moda_vllm.model:{ours}")
        if refusals.knows_this_version():
            internals.register_model_config(name, refusals.Checks)

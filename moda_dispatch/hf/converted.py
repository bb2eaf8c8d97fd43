"""The classes of a model from `add_depth`, and how it is saved and loaded.

In memory it keeps its family's names and `model_type`, so the tools that know the family go on
working. On disk it has neither, so none of them can open it without its depth.
"""

import functools
import json
from typing import Any

import transformers
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, initialization
from transformers.models.auto import modeling_auto

from moda_dispatch.hf import layers
from moda_dispatch.hf.common import CommonToModels, OurAttention, RemoteCode
from moda_dispatch.hf.subclass import Added, subclass

MODEL_TYPE = "moda_converted"
_PREFIX = "MoDA"
# Saved as `attn_implementation`. A family's own class would open the folder without its depth, but
# it raises on this unknown name, and the error shows it.
_WARNING = "MoDA: import moda_dispatch.hf and load this model with an Auto class, or with_depth"


def _in_memory(saved: dict[str, Any]) -> dict[str, Any]:
    if saved.get("model_type") != MODEL_TYPE:
        return saved
    settings = dict(saved)
    settings["model_type"] = settings.pop("base_model_type")
    return settings


class _Config(OurAttention, RemoteCode, Added):
    slot_bits: Any = None
    slot_layers: Any = None

    @staticmethod
    def _members(stock: Any) -> dict[str, Any]:
        # A dataclass's __init__ would replace the family's. Some versions of the Auto classes
        # ignore a config that is registered from one of transformers' own modules.
        return {"__init__": stock.__init__, "__module__": __name__}

    @classmethod
    def is_custom_code(cls) -> bool:
        """transformers would rename the layer types of one that is."""
        return bool(cls._stock.is_custom_code())

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> Any:
        settings, unused = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        return _in_memory(settings), unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(_in_memory(config_dict), **kwargs)  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        added = {"attn_implementation": _WARNING, "slot_bits": self.slot_bits}
        return {"slot_layers": None} | super().to_dict() | added

    def to_json_string(self, use_diff: bool = True) -> str:
        settings = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        settings |= {"model_type": MODEL_TYPE, "base_model_type": settings["model_type"]}
        if names := settings.get("architectures"):  # TRL and others look these up in transformers.
            settings["architectures"] = [_PREFIX + name.removeprefix(_PREFIX) for name in names]
        return json.dumps(settings, indent=2, sort_keys=True) + "\n"


class _Model(CommonToModels, Added):
    @staticmethod
    def _members(stock: Any) -> dict[str, Any]:
        @functools.wraps(stock.__init__)
        def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(config, _Config):
                raise TypeError("config must be that of a model from add_depth")
            register(config._stock)  # Some models build their base through an Auto class.
            stock.__init__(self, config, *args, **kwargs)
            if not layers.has_depth(self):  # A base model from an Auto class has it already.
                layers.install(layers.find_stack(self))

        return {"__init__": __init__, "config_class": config_class(stock.config_class)}

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        load = super().from_pretrained  # type: ignore[misc]
        model, report = load(*args, output_loading_info=True, **kwargs)
        if missing := [name for name in report["missing_keys"] if name.endswith(".depth_bias")]:
            raise ValueError(
                f"this checkpoint has no {min(missing)}: load it as a model of its own family, "
                "and call add_depth"
            )
        return (model, report) if output_loading_info else model

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)  # type: ignore[misc]
        if isinstance(bias := getattr(module, "depth_bias", None), nn.Parameter):
            initialization.zeros_(bias)


def with_depth(model_class: Any) -> Any:
    """The class that `add_depth` makes of this one, to load a model that no Auto class gives."""
    if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        raise TypeError(f"model_class must be a subclass of PreTrainedModel, got {model_class!r}")
    stock: Any = model_class
    return stock if issubclass(model_class, _Model) else subclass(_Model, stock)


def config_class(stock: Any) -> Any:
    return subclass(_Config, stock)


@functools.cache
def register(stock: type) -> None:
    """Makes every Auto class that knows a family's config give that family with depth."""
    for auto in vars(modeling_auto).values():
        mapping = getattr(auto, "_model_mapping", None) if isinstance(auto, type) else None
        if mapping is not None and stock in mapping:
            kinds = mapping[stock]
            ours = tuple(map(with_depth, kinds)) if isinstance(kinds, tuple) else with_depth(kinds)
            mapping.register(config_class(stock), ours, exist_ok=True)


class ConvertedConfig(RemoteCode, PreTrainedConfig):
    """What `AutoConfig` finds for a saved model. It gives a config of the model's own family."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if (family := config_dict.get("base_model_type")) not in CONFIG_MAPPING:
            raise ValueError(
                f"this model was converted from one of type {family!r}, which transformers "
                f"{transformers.__version__} does not know"
            )
        register(CONFIG_MAPPING[family])
        return config_class(CONFIG_MAPPING[family]).from_dict(config_dict, **kwargs)

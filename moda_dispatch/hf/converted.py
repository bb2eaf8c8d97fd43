"""The classes of a model from `add_depth`, and how it is saved and loaded.

In memory it keeps its family's names and `model_type`, so the tools that know the family go on
working. On disk it has neither, so none of them can open it without its depth.
"""

import functools
import json
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from moda_dispatch.hf import attention, layers
from moda_dispatch.hf.common import CommonToModels, OurAttention, RemoteCode
from moda_dispatch.hf.subclass import Added, subclass
from moda_dispatch.nn.attention import PER_HEAD

MODEL_TYPE = "moda_converted"
_PREFIX = "MoDA"
# A family's own class would open the folder without its depth. So this is saved as the name of the
# attention and of the weights' file: the class raises on either, and the error shows it.
_WARNING = "MoDA: import moda_dispatch.hf and load this model with an Auto class, or with_depth"
_STOP = "transformers_weights"
_SETTINGS = ("slot_bits", "slot_layers", "depth_gate", "layer_heads")


def _in_memory(saved: dict[str, Any]) -> dict[str, Any]:
    settings = {name: x for name, x in saved.items() if (name, x) != (_STOP, _WARNING)}
    if isinstance(text := settings.get("text_config"), dict):
        settings["text_config"] = _in_memory(text)
    if settings.get("model_type") == MODEL_TYPE:
        settings["model_type"] = settings.pop("base_model_type")
    return settings


class _Saved(OurAttention, RemoteCode, Added):
    user_class: str | None = None  # of the model, if it is none of transformers'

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

    @classmethod
    def from_json_file(cls, json_file: Any) -> Any:
        return cls.from_dict(cls._dict_from_json_file(json_file))  # type: ignore[attr-defined]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"attn_implementation": _WARNING}

    def to_json_string(self, use_diff: bool = True) -> str:
        settings = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        settings |= {"model_type": MODEL_TYPE, "base_model_type": settings["model_type"]}
        for part in (settings, settings.get("text_config") or {}):
            part[_STOP] = _WARNING
        if names := settings.get("architectures"):  # TRL and others look these up in transformers.
            settings["architectures"] = [_PREFIX + name.removeprefix(_PREFIX) for name in names]
        return json.dumps(settings, indent=2, sort_keys=True) + "\n"


class _Config(_Saved):
    slot_bits: Any = None
    slot_layers: Any = None
    depth_gate: float | None = None  # the gates' first value, or None if there are none
    layer_heads: Any = None  # each layer's [Hq, Hkv, D, Dv], if they differ

    def to_dict(self) -> dict[str, Any]:
        return dict.fromkeys(_SETTINGS) | super().to_dict()


def _of_the_text(name: str) -> property:
    return property(
        lambda self: getattr(self.text_config, name),
        lambda self, value: setattr(self.text_config, name, value),
    )


class _MultimodalConfig(_Saved):
    """Its `text_config` has the depth. The other towers keep their own attention."""

    @staticmethod
    def _members(stock: Any) -> dict[str, Any]:
        kinds = dict(stock.sub_configs)
        if kinds["text_config"] is not AutoConfig:
            kinds["text_config"] = config_class(kinds["text_config"])
        settings = {name: _of_the_text(name) for name in _SETTINGS}
        return _Saved._members(stock) | settings | {"sub_configs": kinds}

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "text_config" and isinstance(value, PreTrainedConfig):
            value.__class__ = config_class(type(value))
        if name == "_attn_implementation" and value not in (None, attention.NAME, _WARNING):
            for key in self.sub_configs:
                asked = value.get(key) if isinstance(value, dict) else value
                if (tower := getattr(self, key, None)) is not None and asked is not None:
                    tower._attn_implementation = asked
        super().__setattr__(name, value)


def _user_class(kind: type) -> str | None:
    """The name of the last class that anyone but transformers, PyTorch or we derived it by."""
    for each in kind.__mro__:
        is_known = each.__module__.split(".")[0] in ("transformers", "torch", "moda_dispatch")
        if issubclass(each, PreTrainedModel) and not is_known:
            return each.__name__
    return None


class _Model(CommonToModels, Added):
    @staticmethod
    def _members(stock: Any) -> dict[str, Any]:
        @functools.wraps(stock.__init__)
        def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(config, _Saved):
                raise TypeError("config must be that of a model from add_depth")
            register(config)  # Some models build their base through an Auto class.
            stock.__init__(self, config, *args, **kwargs)
            if not layers.has_depth(self):  # A base model from an Auto class has it already.
                layers.install(layers.find_stack(self))

        return {"__init__": __init__, "config_class": config_class(stock.config_class)}

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := _user_class(type(self))) is not None:
            self.config.user_class = name
        return super().save_pretrained(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        load = super().from_pretrained  # type: ignore[misc]
        model, report = load(*args, output_loading_info=True, **kwargs)
        if missing := [name for name in report["missing_keys"] if name.endswith(PER_HEAD)]:
            raise ValueError(
                f"this checkpoint has no {min(missing)}: load it as a model of its own family, "
                "and call add_depth"
            )
        if (name := model.config.user_class) is not None and _user_class(cls) is None:
            raise ValueError(
                f"this model was a {name}, which is not one of transformers' classes: load it with "
                f"with_depth({name}).from_pretrained. With user_class=None it loads as a plain "
                f"{cls.__name__}."
            )
        return (model, report) if output_loading_info else model


def with_depth(model_class: Any) -> Any:
    """The class that `add_depth` makes of this one, to load a model that no Auto class gives."""
    if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        raise TypeError(f"model_class must be a subclass of PreTrainedModel, got {model_class!r}")
    stock: Any = model_class
    return stock if issubclass(model_class, _Model) else subclass(_Model, stock)


def config_class(stock: Any) -> Any:
    if issubclass(stock, _Saved):
        return stock
    return subclass(_MultimodalConfig if "text_config" in stock.sub_configs else _Config, stock)


def register(config: Any) -> None:
    for part in (config, layers.depth_config(config)):
        _register(part._stock)


@functools.cache
def _register(stock: type) -> None:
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
                f"{transformers.__version__} does not know. If its code is your own, load it with "
                "with_depth(ItsClass).from_pretrained"
            )
        result = config_class(CONFIG_MAPPING[family]).from_dict(config_dict, **kwargs)
        register(result[0] if isinstance(result, tuple) else result)
        return result

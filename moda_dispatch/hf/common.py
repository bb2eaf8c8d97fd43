"""What our own transformers model and those from `add_depth` both add to transformers' classes."""

import functools
import sys
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import initialization

from moda_dispatch import arguments
from moda_dispatch.hf import attention, batching, inputs, masks

_SOURCE = '''"""Opens this model with the moda_dispatch package, which must be installed."""

from moda_dispatch.hf import ConvertedConfig, MoDAConfig  # noqa: F401
'''


class RemoteCode:
    """Lets `trust_remote_code` open a saved model in a program that has not imported us.

    The config is loaded first, and importing us for it registers the models.
    """

    MODULE = "configuration_moda"
    auto_map: ClassVar = {"AutoConfig": f"{MODULE}.ConvertedConfig"}

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would then copy our source into every folder that it saves."""

    def to_dict(self) -> dict[str, Any]:
        settings: dict[str, Any] = super().to_dict()  # type: ignore[misc]
        if (listed := getattr(self, "slot_layers", None)) is not None:  # such as a range
            settings["slot_layers"] = arguments.slot_layers(listed, sys.maxsize)
        return settings | {"auto_map": dict(type(self).auto_map)}

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        Path(save_directory, f"{self.MODULE}.py").write_text(_SOURCE)


class OurAttention:
    """For configs. A stock model that is handed one raises, since it gives attention no stream."""

    has_depth = True

    @property
    def _attn_implementation(self) -> str:
        name = getattr(self, "_attn_implementation_internal", None)
        return batching.AS_FLASH if name == batching.AS_FLASH else attention.NAME

    @_attn_implementation.setter
    def _attn_implementation(self, name: Any) -> None:
        """Scripts ask for one by habit. MODA_BACKEND is what chooses."""
        if str(name).startswith(("vllm", "sglang")):  # We would bypass the engine's cache.
            raise ValueError(
                f"the transformers back end of {name} cannot run a model with depth. vLLM serves "
                "it unless model_impl is set"
            )
        self._attn_implementation_internal = attention.NAME


def _keeping_the_stream(offloading: Any, layer: Any, *args: Any) -> Any:
    """A checkpoint that is not reentrant would offload the stream, and need not be shown it."""
    return offloading(lambda *x: layer(*x, *args[1:]), *args[:1])


def start_gate(gate: Tensor, value: float) -> None:
    """Rounded towards 0, since it is a bound. A checkpoint's own gate is left alone."""
    rounded = torch.tensor(value, dtype=gate.dtype, device="cpu")
    if abs(rounded.item()) > abs(value):
        rounded = rounded.nextafter(torch.zeros_like(rounded))
    initialization.constant_(gate, rounded.item())


class CommonToModels:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        for module in self.modules():
            if hasattr(type(module), "_moda_slot_layers"):
                inputs.require_slot_layers_as_built(module)
                module._describe_layers()  # They may have been added to, or copied.
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Any = checkpoint, **kwargs: Any
    ) -> None:
        run = gradient_checkpointing_func
        if isinstance(run, functools.partial) and run.func is not checkpoint:
            if not run.keywords.get("use_reentrant", True):
                run = functools.partial(_keeping_the_stream, run)
        super()._set_gradient_checkpointing(enable, run, **kwargs)  # type: ignore[misc]

    @staticmethod
    def create_masks_for_generate(
        attention_mask: Any = None, inputs_embeds: Any = None, **given: Any
    ) -> Any:
        """For a static cache, `generate` would make a 4D mask. The forward needs the 2D one.

        While decoding it gets the cache's width, so that every step fits one compiled graph.
        """
        if attention_mask is None or inputs_embeds.shape[1] != 1:
            return attention_mask
        spare = inputs.cache_among(given).get_max_length() - attention_mask.shape[1]
        return F.pad(masks.real_tokens(attention_mask), (0, max(spare, 0)))

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        stock = super().init_continuous_batching  # type: ignore[misc]
        settings = generation_config, continuous_batching_config
        return batching.manager(self, lambda *x: stock(*x, *args, **kwargs), *settings)

"""The model that vLLM runs, for every family: its transformers back end, on our attention."""

from moda_vllm import refusals

refusals.check_version()  # before another release's internals fail less clearly

import copy
import functools
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

from moda_backends.triton_common.support import MAX_HEAD_SIZE
from moda_dispatch.dispatch import AUTO, ENVIRONMENT_VARIABLE
from moda_dispatch.hf import MoDAConfig
from moda_dispatch.nn import checked_slot_layers
from moda_vllm import adapters, depth, family, internals, own_model, paged


def choose_backend(head_size: int, dtype: torch.dtype) -> Any:
    platform = internals.current_platform
    is_ours_to_choose = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower() in ("", AUTO)
    if is_ours_to_choose and platform.is_cuda() and head_size <= MAX_HEAD_SIZE:
        from moda_vllm.flash import Backend

        fits = Backend.supports_dtype(dtype) and Backend.supports_head_size(head_size)
        if fits and Backend.supports_compute_capability(platform.get_device_capability()):
            return Backend
    return paged.Backend


def _attention(longest: int, **options: Any) -> Any:
    backend = choose_backend(options["head_size"], torch.get_default_dtype())
    layer = internals.Attention(**options, attn_backend=backend)
    layer.built = family.Options(options["scale"], options["logits_soft_cap"], longest)
    return layer


class MoDAForCausalLM(internals.TransformersForCausalLM):
    config: Any
    text_config: Any

    def __new__(cls, *, vllm_config: Any, prefix: str = "") -> Any:
        """A saved model's name does not say whether it has experts."""
        return super().__new__(_WITH_EXPERTS[cls] if vllm_config.model_config.is_moe else cls)

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        if lacking := internals.missing():
            raise RuntimeError(f"MoDA models need {', '.join(lacking)}, which this vLLM lacks")
        self._saved = saved = vllm_config.model_config.hf_text_config
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.text_config._attn_implementation = {"": family.ATTENTION}
        self._compile_decoder()
        listed = checked_slot_layers(saved.slot_layers, saved.num_hidden_layers)
        slots = 1 + getattr(saved, "ffn_slot", False)
        self.depth_layers: dict[str, depth.Depth] = {}
        for index, (path, _) in sorted(self.attention_fusers.items()):
            owner, writes = self.get_submodule(path), listed is None or index in listed
            layer = depth.Depth(owner, slots * writes, saved.slot_bits is not None)
            self.depth_layers[path] = owner.attn.depth = layer
            self._give_parameters(layer)
        like = {"dtype": self.model_config.dtype, "device": self.device_config.device}
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        depth.share_slots(list(self.depth_layers.values()), tokens, like)
        for block in self.model.layers if isinstance(saved, MoDAConfig) else ():
            share = self.tp_group.rank_in_group * saved.num_key_value_heads
            block.first_kv_head = share // self.tp_group.world_size

    def _give_parameters(self, layer: depth.Depth) -> None:
        heads, device = layer.owner.attn.num_heads, self.device_config.device
        rank = self.tp_group.rank_in_group

        def load(param: Tensor, loaded_weight: Tensor) -> None:  # vLLM passes these by name too.
            param.data.copy_(loaded_weight.view(-1, heads)[rank])

        for name in ("depth_bias", "depth_gate"):
            if getattr(self._saved, name, 0.0) is not None:  # A converted model always has a bias.
                weight = torch.empty(heads, dtype=torch.float32, device=device)
                setattr(layer.owner, name, weight := torch.nn.Parameter(weight, False))
                vars(weight)["weight_loader"] = load
        if (lora := self.vllm_config.lora_config) is not None:
            adapters.follow_vllm()
            layer.adapters = adapters.Adapters(self, lora.max_loras, heads, device)

    def _patch_config(self) -> None:
        """The back end builds the family's own model, which knows nothing of depth."""
        self.config = config = copy.deepcopy(self.config)
        self.text_config = config.get_text_config()
        if isinstance(self._saved, MoDAConfig):
            plan, config.__class__ = config.base_model_tp_plan, LlamaConfig
            config.base_model_tp_plan, config.architectures = plan, []
        else:
            config.__class__, self.text_config.__class__ = config._stock, self.text_config._stock
            config.architectures = [x.removeprefix("MoDA") for x in config.architectures]
        super()._patch_config()

    def _decorate_cls_for_torch_compile(self, cls: Any, **options: Any) -> None:
        """vLLM changes the class, so it gets its own. A trainer here may use the family's."""
        if not options["is_encoder"]:
            stock = own_model.Model if isinstance(self._saved, MoDAConfig) else cls
            members = {"__module__": stock.__module__, "__init__": lambda _self: None}
            self._compiled = cls = type(stock.__name__, (stock,), members)
        super()._decorate_cls_for_torch_compile(cls=cls, **options)

    def _compile_decoder(self) -> None:
        """Only now, since vLLM finds the family's output head by the class of its base model."""
        decoder = self.model.get_decoder()
        decoder.__class__ = self._compiled
        decoder.__init__()  # vLLM's part alone

    def _create_model(self) -> Any:
        if isinstance(self._saved, MoDAConfig):
            return own_model.Model._from_config(self.config, dtype=self.model_config.dtype)
        model = super()._create_model()
        family.check(model.get_decoder())
        return model

    def _get_attn_cls(self) -> Any:
        return functools.partial(_attention, self.model_config.max_model_len)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return super().load_weights((adapters.plain_name(name), x) for name, x in weights)


class MoDAMultiModal(MoDAForCausalLM, internals.TransformersMultiModalForCausalLM):
    pass


_WITH_EXPERTS = {
    ours: type(ours.__name__, (ours, stock), {})
    for ours, stock in (
        (MoDAForCausalLM, internals.TransformersMoEForCausalLM),
        (MoDAMultiModal, internals.TransformersMultiModalMoEForCausalLM),
    )
}

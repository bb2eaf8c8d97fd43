"""OLMo-core's transformer with depth, and the config that builds it."""

import collections
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import torch
from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.nn.attention import Attention
from olmo_core.nn.transformer import (
    ReorderedNormTransformerBlock,
    Transformer,
    TransformerBlock,
    TransformerConfig,
)
from olmo_core.nn.transformer.init import init_linear
from olmo_core.nn.utils import _get_custom_checkpoint_policy
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from examples.olmo.layers import FFNSlot, MoDABlock, MoDAttention, ReorderedNormMoDABlock
from moda_dispatch.nn import SAVED_OPERATORS, DepthStream, checked_slot_layers

_BLOCKS = {TransformerBlock: MoDABlock, ReorderedNormTransformerBlock: ReorderedNormMoDABlock}
_NOT_SERVED = ("gate", "use_recompute_qkv_prep", "mxfp8_save_qkv_for_backward")


def _saving_attention() -> Any:
    """OLMo-core's own selective policy, which knows only PyTorch's attentions."""
    stock = _get_custom_checkpoint_policy(collections.defaultdict(int))

    def policy(ctx: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if operator in SAVED_OPERATORS:
            return CheckpointPolicy.MUST_SAVE
        return stock(ctx, operator, *args, **kwargs)

    return create_selective_checkpoint_contexts(policy)


class MoDATransformer(Transformer):
    def forward(self, input_ids: Tensor, *, labels: Tensor | None = None, **options: Any) -> Any:
        x = options.pop("input_embeddings", None)
        if x is not None and self._cp_load_balancer is not None:
            raise OLMoConfigurationError("context parallelism cannot shard input_embeddings")
        ids, labels, shared, own, for_head = self._prepare_inputs(input_ids, labels, **options)
        if x is None:
            x = self.embeddings(ids)
            x = x if self.embed_scale is None else x * self.embed_scale
            x = x if self.embedding_norm is None else self.embedding_norm(x)
        stream = DepthStream.empty(sum(block.slots for block in self.blocks.values()))
        for name, block in self.blocks.items():
            x, stream = block(x, stream=stream, **shared, **own[int(name)])
        return self.lm_head(x, **for_head, **({} if labels is None else {"labels": labels}))

    @torch.no_grad()
    def init_weights(self, **options: Any) -> Any:
        generator = super().init_weights(**options)
        for slot in (x for x in self.modules() if isinstance(x, FFNSlot)):
            for projection in (slot.w_k, slot.w_v):
                init_linear(projection, std=self.init_std, generator=generator)
        return generator

    def apply_activation_checkpointing(self, mode: Any, **options: Any) -> None:
        if mode != "selected_ops":
            super().apply_activation_checkpointing(mode, **options)
            return
        check = options.get("determinism_check", "default")
        for name, block in list(self.blocks.items()):
            self.blocks[name] = checkpoint_wrapper(
                block, context_fn=_saving_attention, determinism_check=check
            )

    def apply_pp(self, pp_mesh: Any) -> None:
        raise OLMoConfigurationError(
            "OLMo-core's pipeline sends one tensor of width d_model, which has no room for depth"
        )


@dataclass
class MoDATransformerConfig(TransformerConfig):
    """Any dense config with depth, as in `MoDATransformerConfig.olmo2_1B(..., ffn_slot=True)`.

    Args:
        slot_layers: the blocks that write slots; all by default. Every block reads.
        ffn_slot: whether those blocks write a second slot, from their FFN's input.
    """

    slot_layers: list[int] | None = None
    ffn_slot: bool = False

    @property
    def writers(self) -> list[int]:
        listed = checked_slot_layers(self.slot_layers, self.n_layers)
        # Nothing would read the last block's slots.
        return [x for x in range(self.n_layers - 1) if listed is None or x in listed]

    def build(self, *, init_device: str = "cpu") -> Any:
        writers, model = self.writers, super().build(init_device=init_device)
        if type(model) is not Transformer:
            raise OLMoConfigurationError(f"a {type(model).__name__} cannot take depth")
        for index, config in enumerate(self.resolved_block_configs):
            block = model.blocks[str(index)]
            attention = block.attention
            if type(block) not in _BLOCKS or type(attention) is not Attention:
                kinds = f"{type(block).__name__} with {type(attention).__name__}"
                raise OLMoConfigurationError(f"a {kinds} cannot take depth")
            if asked := [name for name in _NOT_SERVED if getattr(attention, name)]:
                raise OLMoConfigurationError(f"attention with depth takes no {asked[0]}")
            block.__class__, attention.__class__ = _BLOCKS[type(block)], MoDAttention
            attention.writes, block.ffn_slot = index in writers, None
            if self.ffn_slot and attention.writes:
                block.ffn_slot = FFNSlot(attention, config.sequence_mixer, init_device)
        model.__class__ = MoDATransformer
        for name, weight in model.named_parameters():
            if ".ffn_slot." in name:
                weight.requires_grad = not any(fnmatch(name, x) for x in self.freeze_params or ())
                model.num_params += weight.numel()
                model.num_non_embedding_params += weight.numel()
        return model

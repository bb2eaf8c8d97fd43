"""torchtitan's Llama 3 and Qwen3 with depth. `with_depth` turns a trainer's config into one."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.distributed.activation_checkpoint import SelectiveAC
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.protocols.module import Module

from moda_dispatch.nn import SAVED_OPERATORS, ContextParallel, DepthStream, checked_slot_layers


@dataclass
class Depth:
    """Lives for one call of a block, which hands it to its attention as the mask."""

    stream: Tensor
    first_key: Tensor | None
    parallel: ContextParallel | None


class MoDAttention(Module):
    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        writes: bool  # a slot

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.writes = config.writes

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, attention_masks: Depth, scale: float | None,
        enable_gqa: bool,
    ) -> Any:  # fmt: skip
        depth = attention_masks
        attend: Any = DepthStream.attend if depth.parallel is None else depth.parallel.attend
        options = {"append": self.writes, "first_key": depth.first_key, "scale": scale}
        out, depth.stream = attend(depth.stream, q, k, v, **options)
        return out


class _Block:
    def forward(
        self, x: Tensor, stream: Tensor, positions: Tensor | None, *masks: Any
    ) -> tuple[Tensor, Tensor]:
        """Checkpoints and FSDP follow only the tensors that go into a block and come out of it."""
        depth = Depth(stream, *masks)
        return super().forward(x, depth, positions), depth.stream  # type: ignore[misc]


def _first_keys(positions: Tensor, parallel: ContextParallel | None) -> Tensor:
    """Where each token's document starts. Unlike offsets, these fit a CUDA graph."""
    starts = (positions if parallel is None else parallel.gather(positions)) == 0
    token = torch.arange(starts.shape[1], dtype=torch.int32, device=starts.device)
    first_key = (starts * token).cummax(1).values
    return first_key if parallel is None else parallel.shard(first_key)


class _Model:
    """A whole model, or a pipeline's stage, which lacks some of its parts."""

    context_parallel: ContextParallel | None = None

    def forward(self: Any, x: Tensor, *slots: Tensor, positions: Tensor | None = None) -> Any:
        writes = [layer.attention.inner_attention.writes for layer in self.config.layers]
        if slots:
            stream = DepthStream.from_slots(*slots, sum(writes))  # type: ignore[call-arg,arg-type]
        else:
            stream = DepthStream.empty(sum(writes))
        x, parallel = (
            x if self.tok_embeddings is None else self.tok_embeddings(x),
            self.context_parallel,
        )
        first_key = None if positions is None else _first_keys(positions, parallel)
        for layer in self.layers.values():
            x, stream = layer(x, stream, positions, first_key, parallel)
        x = x if self.norm is None else self.norm(x)
        if self.lm_head is not None:
            return x if self._skip_lm_head else self.lm_head(x)
        own = [int(name) for name in self.layers]
        has_slots = slots or any(writes[index] for index in own)
        return (x, *DepthStream.read(stream)) if has_slots and len(writes) - 1 not in own else x


class MoDALlama3Block(_Block, Llama3TransformerBlock):
    @dataclass(kw_only=True, slots=True)
    class Config(Llama3TransformerBlock.Config):
        pass


class MoDAQwen3Block(_Block, Qwen3TransformerBlock):
    @dataclass(kw_only=True, slots=True)
    class Config(Qwen3TransformerBlock.Config):
        pass


class MoDALlama3(_Model, Llama3Model):
    @dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        pass


class MoDAQwen3(_Model, Qwen3Model):
    @dataclass(kw_only=True, slots=True)
    class Config(Qwen3Model.Config):
        pass


class SavingAttention(SelectiveAC):
    @dataclass(kw_only=True, slots=True)
    class Config(SelectiveAC.Config):
        pass

    def get_save_ops(self) -> set[Any]:
        return {*super().get_save_ops(), *SAVED_OPERATORS}


_WITH_DEPTH: dict[Any, Any] = {
    stock.Config: ours.Config
    for stock, ours in (
        (Llama3Model, MoDALlama3),
        (Qwen3Model, MoDAQwen3),
        (Llama3TransformerBlock, MoDALlama3Block),
        (Qwen3TransformerBlock, MoDAQwen3Block),
        (SelectiveAC, SavingAttention),
    )
}


def _ours(config: Any, **changes: Any) -> Any:
    if type(config) not in _WITH_DEPTH:
        raise ValueError(
            f"{type(config).__qualname__} cannot take depth: only Llama 3 and Qwen3 can"
        )
    fields = {x.name: getattr(config, x.name) for x in dataclasses.fields(config)}
    return _WITH_DEPTH[type(config)](**fields | changes)


def _parallelize(stock: Any, model: Any, *, ac_config: Any, **options: Any) -> Any:
    dims, settings = options["parallel_dims"], options["parallelism"]
    if settings.spmd_backend != "spmd_types":
        raise ValueError(
            "depth needs the default spmd_backend, whose activations are plain tensors"
        )
    if dims.cp_enabled:
        if settings.context_parallel_load_balancer != "headtail":  # `ContextParallel`'s order
            raise ValueError("with depth, context_parallel_load_balancer must be headtail")
        model.context_parallel = ContextParallel(dims.get_mesh("cp").get_group())
    for layer in model.layers.values():  # It would gather the keys, and a slot needs this rank's.
        layer.attention.inner_attention._sharding_config = None
    ac_config = _ours(ac_config) if type(ac_config) is SelectiveAC.Config else ac_config
    return stock(model, ac_config=ac_config, **options)


def with_depth(config: Any, slot_layers: Sequence[int] | None = None) -> Any:
    """`slot_layers` are the blocks that write a slot, by default all. Every block reads."""
    spec, layers = config.model_spec, []
    count = len(spec.model.layers)
    listed = checked_slot_layers(slot_layers, count)
    for index, layer in enumerate(spec.model.layers):
        if getattr(layer.attention.inner_attention, "window_size", (-1, 0)) != (-1, 0):
            raise ValueError("these models take depth only with causal attention and no window")
        # Nothing would read the last block's slot.
        inner = MoDAttention.Config(
            writes=index < count - 1 and (listed is None or index in listed)
        )
        attention = dataclasses.replace(layer.attention, inner_attention=inner)
        layers.append(_ours(layer, attention=attention))
    spec = dataclasses.replace(
        spec, name=f"moda_{spec.name}", model=_ours(spec.model, layers=layers),
        parallelize_fn=functools.partial(_parallelize, spec.parallelize_fn),
        state_dict_adapter=None,  # transformers would open its files as a model with no depth.
    )  # fmt: skip
    # The weights do not show which blocks write, so another model's checkpoint would resume.
    folder = "-".join(map(str, (config.checkpoint.folder, "slots", *(listed or ()))))
    folder += "-all" if listed is None else ""
    checkpoint = dataclasses.replace(config.checkpoint, folder=folder)
    return dataclasses.replace(config, model_spec=spec, checkpoint=checkpoint)

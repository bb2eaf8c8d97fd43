"""Shards layers' heads and FFNs over a device mesh. Slots go with their KV heads."""

from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from moda_dispatch import arguments
from moda_dispatch.nn import sharding
from moda_dispatch.nn.attention import MoDAttention
from moda_dispatch.nn.block import MoDABlock, ShardedSlotProjection
from moda_dispatch.nn.heads import HeadNorm

Module = TypeVar("Module", bound=nn.Module)

_GATED_FFNS = ("SwiGLU", "LlamaMLP")  # Another with these projections may mix its hidden units.
_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_ROWS = ("o_proj", "down_proj")


class _ReplicatedNorm(nn.RMSNorm):
    """Its weight is a DTensor, as optimizers want of all or none, and its input is not."""

    sees_some_tokens = False

    def forward(self, x: Tensor) -> Tensor:
        given: Any = self.weight
        weight = sharding.shared(given, None) if self.sees_some_tokens else given.to_local()
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


def _is_gated(block: MoDABlock) -> bool:
    return type(block.ffn).__name__ in _GATED_FFNS


def _require_stock(layer: nn.Module, kinds: tuple[type, ...], *names: str) -> None:
    for name in names:
        if (part := getattr(layer, name, None)) is None:
            continue
        if any(map(sharding.is_distributed, part.parameters())):
            raise ValueError(f"{name} is sharded already: call tensor_parallel once, before FSDP")
        if type(part) not in kinds:
            raise ValueError(f"tensor_parallel cannot shard a {name} of type {type(part).__name__}")


def _check(layer: MoDAttention | MoDABlock, layout: sharding.Layout) -> None:
    ranks = layout.mesh.size()
    _require_stock(layer, (nn.Linear,), *_COLUMNS, *_ROWS, "slot_proj")
    _require_stock(layer, (HeadNorm, nn.Identity), "q_norm", "k_norm", "slot_k_norm")
    _require_stock(layer, (nn.RMSNorm,), "attention_norm", "ffn_norm")
    if isinstance(layer, MoDAttention):
        sharding.check_kv_heads(layer.kv_heads, ranks)
    elif _is_gated(layer):
        ffn: Any = layer.ffn
        _require_stock(ffn, (nn.Linear,), *_COLUMNS, *_ROWS)
        if (hidden := ffn.down_proj.in_features) % ranks:
            raise ValueError(f"an FFN's {hidden} hidden units do not divide among {ranks} ranks")
    elif layout.shards_tokens:
        raise ValueError(f"sequence_parallel cannot serve a {type(layer.ffn).__name__} as the FFN")


def _shard_projections(module: nn.Module, layout: sharding.Layout) -> None:
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    result = Shard(-2) if layout.shards_tokens else Replicate()
    plan: dict[str, Any] = {name: ColwiseParallel() for name in _COLUMNS}
    plan |= {name: RowwiseParallel(output_layouts=result) for name in _ROWS}
    parallelize_module(module, layout.mesh, {x: plan[x] for x in plan if hasattr(module, x)})


def _distribute(module: nn.Module | None, mesh: Any, by_rows: bool) -> None:
    """The module's own parameters, and not its children's."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    for name, weight in [] if module is None else list(module.named_parameters(recurse=False)):
        value = distribute_tensor(weight.detach(), mesh, [Shard(0) if by_rows else Replicate()])
        setattr(module, name, nn.Parameter(value, weight.requires_grad))


def _shard_attention(attention: MoDAttention, layout: sharding.Layout) -> None:
    _shard_projections(attention, layout)
    _distribute(attention, layout.mesh, by_rows=True)  # depth_bias and depth_gate
    for norm in (attention.q_norm, attention.k_norm):
        _distribute(norm, layout.mesh, by_rows=False)
    attention._layout = layout


def _shard_block(block: MoDABlock, layout: sharding.Layout) -> None:
    if _is_gated(block):
        _shard_projections(block.ffn, layout)
        block._shards_ffn = True
    _distribute(block.slot_proj, layout.mesh, by_rows=True)
    if block.slot_proj is not None:
        block.slot_proj.__class__ = ShardedSlotProjection
    _distribute(block.slot_k_norm, layout.mesh, by_rows=False)
    norm: Any
    for norm in (block.attention_norm, block.ffn_norm):
        _distribute(norm, layout.mesh, by_rows=False)
        norm.__class__, norm.sees_some_tokens = _ReplicatedNorm, layout.shards_tokens


def tensor_parallel(module: Module, mesh: Any, *, sequence_parallel: bool = False) -> Module:
    """Shards every `MoDABlock` and `MoDAttention` under `module`, in place, and returns it.

    Their parameters become DTensors with the same names and full values, taken from the mesh's
    first rank. They still take and return plain tensors. An FFN of your own is left as it is.

    Args:
        mesh: a 1D `DeviceMesh`.
        sequence_parallel: x is then this rank's equal run of the tokens, and the norms work on
            that. Every other argument still describes all the tokens.
    """
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, such as mesh["tp"]; got {mesh.ndim}')
    layout = sharding.Layout(mesh, arguments.flag("sequence_parallel", sequence_parallel))
    layers = [x for x in module.modules() if isinstance(x, (MoDAttention, MoDABlock))]
    if not layers:
        raise ValueError(f"this {type(module).__name__} holds no MoDABlock or MoDAttention")
    for layer in layers:
        _check(layer, layout)
    for layer in layers:
        if isinstance(layer, MoDAttention):
            _shard_attention(layer, layout)
        else:
            _shard_block(layer, layout)
    return module

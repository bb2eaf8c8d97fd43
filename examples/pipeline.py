"""A recipe for pipeline parallelism: the slots so far go on beside the activations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from moda_dispatch.nn import DepthStream, MoDABlock


class Stage(nn.Module):
    """Some of a model's blocks, with what comes before the first of all or after the last."""

    def __init__(
        self, blocks: Sequence[MoDABlock], embed: nn.Module | None, head: nn.Module | None
    ) -> None:
        super().__init__()
        self.embed, self.blocks, self.head = embed, nn.ModuleList(blocks), head
        self.new_slots = sum(x.attention.slot + (x.slot_proj is not None) for x in blocks)

    def forward(self, x: Tensor, *slots: Tensor) -> Tensor | tuple[Tensor, ...]:
        x, stream = x if self.embed is None else self.embed(x), DepthStream.empty(self.new_slots)
        if slots:
            depth_k, depth_v = slots
            stream = DepthStream.from_slots(depth_k, depth_v, depth_k.shape[2] + self.new_slots)
        for block in self.blocks:
            x, stream = block(x, stream)
        if self.head is None:
            return (x, *DepthStream.read(stream)) if slots or self.new_slots else x
        logits: Tensor = self.head(x)
        return logits


def own_stages(
    embed: nn.Module, blocks: Sequence[MoDABlock], head: nn.Module, count: int, device: torch.device
) -> list[PipelineStage]:
    """Of `count` stages, dealt to the ranks in turn. Give them to a schedule."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if count % ranks or count > len(blocks):
        raise ValueError(f"{ranks} ranks and {len(blocks)} blocks cannot make {count} stages")
    stages = []
    for index in range(rank, count, ranks):
        own = blocks[index * len(blocks) // count : (index + 1) * len(blocks) // count]
        stage = Stage(own, embed if index == 0 else None, head if index == count - 1 else None)
        stages.append(PipelineStage(stage.to(device), index, count, device))
    return stages

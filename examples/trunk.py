"""A stack of MoDA blocks: the part that every model shares."""

from typing import Any

from torch import Tensor, nn

from moda_dispatch.nn import ContextParallel, DepthStream, MoDABlock


class Trunk(nn.Module):
    """With `depth=False` it is an ordinary transformer."""

    context_parallel: ContextParallel | None = None

    def __init__(
        self, layers: int, dim: int, depth: bool = True, slot_bits: int | None = None, **block: Any
    ) -> None:
        super().__init__()
        self.depth, self.slot_bits, self.capacity = depth, slot_bits, 2 * layers - 2
        self.blocks: Any = nn.ModuleList(
            MoDABlock(dim, ffn_slot=depth and index < layers - 1, last=index == layers - 1, **block)
            for index in range(layers)
        )
        self.norm = nn.RMSNorm(dim, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        stream = DepthStream.empty(self.capacity, slot_bits=self.slot_bits) if self.depth else None
        parallel = self.context_parallel
        rotation = self.blocks[0].attention.default_rotation(x, context_parallel=parallel)
        for block in self.blocks:
            x, stream = block(x, stream, rotation=rotation, context_parallel=parallel)
        out: Tensor = self.norm(x)
        return out

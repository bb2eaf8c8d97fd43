"""A stack of MoDA blocks: the part that every model shares."""

from typing import Any

from torch import Tensor, nn

from moda_dispatch.nn import DepthStream, MoDABlock


class Trunk(nn.Module):
    """With `depth=False` it is an ordinary transformer."""

    def __init__(self, layers: int, dim: int, depth: bool = True, **block: Any) -> None:
        super().__init__()
        self.depth = depth
        self.blocks: Any = nn.ModuleList(
            MoDABlock(dim, ffn_slot=depth and index < layers - 1, **block)
            for index in range(layers)
        )
        self.norm = nn.RMSNorm(dim, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        stream = DepthStream.empty(2 * len(self.blocks) - 1) if self.depth else None
        rotation = self.blocks[0].attention.default_rotation(x)
        for block in self.blocks:
            x, stream = block(x, stream, rotation=rotation)
        out: Tensor = self.norm(x)
        return out

"""A stack of MoDA blocks: the part that every model shares."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from moda_dispatch.nn import ContextParallel, DepthStream, MoDABlock


class Trunk(nn.Module):
    """With `depth=False` it is an ordinary transformer. `slot_layers` write two slots each."""

    context_parallel: ContextParallel | None = None

    def __init__(
        self, layers: int, dim: int, depth: bool = True, slot_bits: int | None = None,
        slot_layers: Sequence[int] | None = None, **block: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if not set(slot_layers or ()) <= set(range(layers)):
            raise ValueError(f"slot_layers must be from 0 to {layers - 1}, got {slot_layers}")
        # Nothing would read the last block's slots.
        writers = [i for i in range(layers - 1) if slot_layers is None or i in slot_layers]
        self.depth, self.slot_bits, self.capacity = depth, slot_bits, 2 * len(writers)
        self.blocks: Any = nn.ModuleList(
            MoDABlock(dim, slot=index in writers, ffn_slot=depth, **block)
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

"""Depth, for the attention backends. They run outside vLLM's compiled graph, and so does this.

A token reads only its own slots, so they last for one step and need no cache.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moda_backends.moda import eight_bit
from moda_backends.stream.buffer import write
from moda_backends.stream.call import UNCHANGED, Pair
from moda_dispatch import depth_attention
from moda_dispatch.nn.attention import PER_HEAD
from moda_vllm import internals


class Depth:
    """One layer's. `owner` is transformers' attention module, and `owner.attn` vLLM's."""

    slots: Tensor  # [the most tokens, all the model's, 2, Hkv, D]: one address, for CUDA graphs
    live = 0  # of them, which earlier layers wrote
    adapters: Any = None

    def __init__(self, owner: Any, writes: int, in_eight_bits: bool) -> None:
        self.owner, self.writes, self.in_eight_bits = owner, writes, in_eight_bits

    @property
    def writes_own(self) -> bool:
        """Whether a slot is the keys and values that attention gets. A model may have others."""
        return bool(self.writes and getattr(self.owner, "rotate_depth", True))

    def _as_held(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return eight_bit.rounded(k, v) if self.in_eight_bits else (k, v)

    def _per_head(self, tokens: int) -> list[Any]:
        own = [getattr(self.owner, name, None) for name in PER_HEAD]
        return own if self.adapters is None else self.adapters.per_token(own, tokens)

    def write(self, k: Tensor, v: Tensor, which: int = 0) -> None:
        if which < self.writes:
            place = Pair(*self.slots[None, : len(k), self.live + which].unbind(2))
            write(Pair(*(x[None] for x in self._as_held(k, v))), UNCHANGED, place, None)

    def in_one_launch(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float,
        softcap: float | None, sinks: Tensor | None,
    ) -> None:  # fmt: skip
        """Extends the sequence's attention to the sinks and slots in place, and writes a slot."""
        from moda_backends.moda import serving

        if (writes := self.writes_own) or self.live or sinks is not None:
            logits = serving.Logits(scale, softcap, sinks, *self._per_head(len(q)))
            own = self._as_held(k, v) if writes else (k, v)
            serving.step(out, lse, q, own, self.slots, self.live, writes, logits)

    def on_any_backend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, **logits: Any
    ) -> Tensor:
        """Returns the sequence's attention extended to the slots, and writes a slot."""
        if self.writes_own:
            self.write(k, v)
        if not self.live:
            return out
        bias, gate = self._per_head(len(q))
        # Raising the slots' logits is the same as lowering the sequence's.
        lse = lse if bias is None else lse - torch.atleast_2d(bias).mT
        slots = self.slots[: len(q), : self.live].unbind(2)
        both = depth_attention(q, *slots, partial=(out, lse), **logits)
        return both if gate is None else torch.addcmul(out, gate[..., None], both.float() - out)


def share_slots(layers: Sequence[Depth], tokens: int, like: dict[str, Any]) -> None:
    """Layers whose keys have the same sizes share their slots. Only those that are read exist."""
    kinds = collections.defaultdict(list)
    for layer in layers:
        kinds[layer.owner.attn.num_kv_heads, layer.owner.attn.head_size].append(layer)
    for sizes, sharing in kinds.items():
        sharing[-1].writes, count = 0, 0
        for layer in sharing:
            layer.live, count = count, count + layer.writes
        slots = torch.zeros(tokens, count, 2, *sizes, **like)
        for layer in sharing:
            layer.slots = slots


@torch.library.custom_op("moda_vllm::write_slot", mutates_args=["before"])
def write_slot(before: Tensor, k: Tensor, v: Tensor, layer: str, which: int) -> None:
    """For a slot that attention never sees. The graph runs it before whatever reads `before`."""
    internals.get_forward_context().no_compile_layers[layer].depth.write(k, v, which)

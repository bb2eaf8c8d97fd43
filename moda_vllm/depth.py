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
from moda_dispatch import checks, depth_attention
from moda_dispatch.nn.attention import PER_HEAD
from moda_vllm import internals


class Depth:
    """One layer's. `owner` is transformers' attention module, and `owner.attn` vLLM's."""

    slots: Tensor  # [2, all the model's, the most tokens, Hkv, D]: one address, for CUDA graphs
    live = 0  # of them, which earlier layers wrote
    adapters: Any = None

    def __init__(self, owner: Any, writes: int, in_eight_bits: bool) -> None:
        self.owner, self.writes, self.in_eight_bits = owner, writes, in_eight_bits

    def write(self, k: Tensor, v: Tensor, which: int = 0) -> None:
        if which < self.writes:
            place = Pair(*self.slots[:, self.live + which, None, : len(k)])
            slot = eight_bit.rounded(k, v) if self.in_eight_bits else (k, v)
            write(Pair(*(x[None] for x in slot)), UNCHANGED, place, None)

    def write_own(self, k: Tensor, v: Tensor) -> None:
        """The keys and values that attention gets, unless the model has others for this slot."""
        if getattr(self.owner, "rotate_depth", True):
            self.write(k, v)

    def add(self, q: Tensor, out: Tensor, lse: Tensor, in_one_launch: bool, **logits: Any) -> None:
        """Extends the sequence's attention to the slots, in place."""
        if not self.live:
            return
        k, v = self.slots[:, : self.live, : len(q)].transpose(1, 2).unbind()
        per_head: dict[str, Any] = {name: getattr(self.owner, name, None) for name in PER_HEAD}
        if self.adapters is not None:
            bias, gate = self.adapters.per_token(per_head, len(q))
            # Raising the slots' logits is the same as lowering the sequence's.
            lse = lse if bias is None else lse - bias.mT
            both = depth_attention(q, k, v, partial=(out, lse), **logits)
            out.copy_(both if gate is None else out + gate[..., None] * (both.float() - out))
        elif in_one_launch:
            from moda_backends.moda import depth

            call = checks.depth_call(q, k, v, partial=(out, lse), **per_head, **logits)
            merged_lse = torch.empty(call.lse_shape, dtype=lse.dtype, device=lse.device)
            depth.launch_forward(depth.DepthCall.of(call), out[None], merged_lse, None, None, None)
        else:
            out.copy_(depth_attention(q, k, v, partial=(out, lse), **per_head, **logits))


def share_slots(layers: Sequence[Depth], tokens: int, like: dict[str, Any]) -> None:
    """Layers whose keys have the same sizes share their slots. Only those that are read exist."""
    kinds = collections.defaultdict(list)
    for layer in layers:
        kinds[layer.owner.attn.num_kv_heads, layer.owner.attn.head_size].append(layer)
    for sizes, sharing in kinds.items():
        sharing[-1].writes, count = 0, 0
        for layer in sharing:
            layer.live, count = count, count + layer.writes
        slots = torch.zeros(2, count, tokens, *sizes, **like)
        for layer in sharing:
            layer.slots = slots


@torch.library.custom_op("moda_vllm::write_slot", mutates_args=["before"])
def write_slot(before: Tensor, k: Tensor, v: Tensor, layer: str, which: int) -> None:
    """For a slot that attention never sees. The graph runs it before whatever reads `before`."""
    internals.get_forward_context().no_compile_layers[layer].depth.write(k, v, which)

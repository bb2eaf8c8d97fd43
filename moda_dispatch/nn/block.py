"""A transformer block around `MoDAttention`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from moda_dispatch import arguments
from moda_dispatch.nn.attention import MoDAttention
from moda_dispatch.nn.cache import KVCache
from moda_dispatch.nn.context_parallel import ContextParallel
from moda_dispatch.nn.heads import HeadNorm, split_slot
from moda_dispatch.nn.rotary import Rotation
from moda_dispatch.nn.stream import DepthStream


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden, bias)
        self.up_proj = nn.Linear(dim, hidden, bias)
        self.down_proj = nn.Linear(hidden, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class MoDABlock(nn.Module):
    """Attention and a feed-forward network (FFN), each with a residual and an RMS norm.

    It writes one slot to the stream, or two with `ffn_slot`.

    Args:
        dim: the model's width.
        heads: query heads.
        kv_heads: key and value heads; `heads` by default.
        ffn: the hidden width of a SwiGLU, about 8/3 of `dim` by default; or a module of your own.
        ffn_slot: also write a projection of the FFN's input. Leave it off in the last block, where
            nothing would read it and DDP would object to the unused weights.
        post_norm: `norm(x + branch(x))`, the paper's best, instead of `x + branch(norm(x))`.
        bias: give the projections biases.
        eps: for the norms.
        attention: the rest of `MoDAttention`'s options.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        ffn: int | nn.Module | None = None,
        ffn_slot: bool = False,
        post_norm: bool = False,
        bias: bool = False,
        eps: float = 1e-6,
        **attention: Any,
    ) -> None:
        super().__init__()
        arguments.flag("ffn_slot", ffn_slot)
        arguments.flag("post_norm", post_norm)
        self.post_norm = post_norm
        self.attention = MoDAttention(dim, heads, kv_heads, bias=bias, eps=eps, **attention)
        self.attention_norm = nn.RMSNorm(dim, eps)
        if not isinstance(ffn, nn.Module):
            hidden = -(-dim // 24) * 64 if ffn is None else arguments.integer("ffn", ffn, 1)
            ffn = SwiGLU(dim, hidden, bias)
        self.ffn = ffn
        self.ffn_norm = nn.RMSNorm(dim, eps)
        head_dim, normed = self.attention.head_dim, ffn_slot and attention.get("qk_norm")
        width = 2 * self.attention.kv_heads * head_dim
        self.slot_proj = nn.Linear(dim, width, bias) if ffn_slot else None
        self.slot_k_norm = HeadNorm(head_dim, eps) if normed else nn.Identity()

    def forward(
        self,
        x: Tensor,
        stream: Tensor | None = None,
        *,
        rotation: Rotation | None = None,
        cu_seqlens: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_end: Tensor | None = None,
        cache: KVCache | None = None,
        context_parallel: ContextParallel | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns (x, stream) for the next block. The arguments are `MoDAttention.forward`'s."""
        attention = self.attention
        attention._check_input(x, cu_seqlens)
        if rotation is None:
            rotation = attention.default_rotation(x, cu_seqlens, kv_start, cache, context_parallel)
        out, stream = attention(
            x if self.post_norm else self.attention_norm(x),
            stream,
            rotation=rotation,
            cu_seqlens=cu_seqlens,
            kv_start=kv_start,
            kv_end=kv_end,
            cache=cache,
            context_parallel=context_parallel,
        )
        x = self.attention_norm(x + out) if self.post_norm else x + out

        ffn_input = x if self.post_norm else self.ffn_norm(x)
        if stream is not None and self.slot_proj is not None:
            stacked = self.slot_proj(ffn_input).unflatten(-1, (2, -1, attention.head_dim))
            slot_rotation = rotation if attention.rotate_depth else None
            k, v = split_slot(stacked, self.slot_k_norm, slot_rotation, attention.backend)
            stream = DepthStream.append(stream, k, v)
        x = x + self.ffn(ffn_input)
        return self.ffn_norm(x) if self.post_norm else x, stream

"""A transformer block around `MoDAttention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moda_dispatch import arguments
from moda_dispatch.nn import sharding
from moda_dispatch.nn.attention import DROPPED, KeepsStream, MoDAttention
from moda_dispatch.nn.cache import KVCache
from moda_dispatch.nn.context_parallel import ContextParallel
from moda_dispatch.nn.heads import HeadNorm, on_own_heads
from moda_dispatch.nn.rotary import Rotation
from moda_dispatch.nn.stream import DepthStream, head_sizes


def detach_zero_rows(x: Tensor, padding: Tensor) -> Tensor:
    """Stops the gradient of the rows of padding that are all zero.

    Padding that sees no real token stays zero through every layer. An RMS norm multiplies such a
    row's gradient by 1 / sqrt(eps), so a dozen layers make it inf, and inf times the row's zeros is
    NaN in the weights' gradients. Its true share of them is zero, biases aside. Ignoring the
    padding's labels is not enough: the last pad on the left predicts the first real token.
    """
    return torch.where((padding & ~x.any(-1))[..., None], x.detach(), x)


def _outside(token: Tensor, kv_start: Tensor | None, kv_end: Tensor | None) -> Tensor:
    first = 0 if kv_start is None else kv_start[:, None]
    return token < first if kv_end is None else (token < first) | (token >= kv_end[:, None])


class ShardedSlotProjection(nn.Linear):
    """Returns this rank's keys, then its values.

    The stored rows are all the keys', then all the values', so the rank's own shard is not the rows
    that it needs. It gathers the weight, which is far smaller than the slots.
    """

    def forward(self, x: Tensor) -> Tensor:
        mesh = self.weight.device_mesh  # type: ignore[attr-defined]

        def own_rows(weight: Tensor) -> Tensor:
            by_rank: Tensor = sharding.shared(weight, mesh).unflatten(0, (2, mesh.size(), -1))
            return by_rank.select(1, mesh.get_local_rank()).flatten(0, 1)

        bias = None if self.bias is None else own_rows(self.bias)
        return F.linear(sharding.partly_used(x), own_rows(self.weight), bias)


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden, bias)
        self.up_proj = nn.Linear(dim, hidden, bias)
        self.down_proj = nn.Linear(hidden, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class MoDABlock(KeepsStream):
    """Attention and a feed-forward network (FFN), each with a residual and an RMS norm.

    It writes one slot to the stream, or two with `ffn_slot`, or with `slot=False` none.

    Args:
        dim: the model's width.
        heads: query heads.
        kv_heads: key and value heads; `heads` by default.
        ffn: the hidden width of a SwiGLU, about 8/3 of `dim` by default; or a module of your own.
        ffn_slot: also write a projection of the FFN's input. Leave it off in the last block, where
            nothing would read it and DDP would object to the unused weights.
        last: the same as `slot=False`, for the block after which nothing would read one.
        post_norm: `norm(x + branch(x))`, the paper's best, instead of `x + branch(norm(x))`.
        bias: give the projections biases.
        eps: for the norms.
        attention: the rest of `MoDAttention`'s options.
    """

    _guards_padding, _shards_ffn = True, False

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        ffn: int | nn.Module | None = None,
        ffn_slot: bool = False,
        last: bool = False,
        post_norm: bool = False,
        bias: bool = False,
        eps: float = 1e-6,
        **attention: Any,
    ) -> None:
        super().__init__()
        ffn_slot = arguments.flag("ffn_slot", ffn_slot)
        if arguments.flag("last", last):
            if ffn_slot:
                raise ValueError("nothing would read the last block's ffn_slot: leave it off")
            attention["slot"] = False
        self.post_norm = arguments.flag("post_norm", post_norm)
        dim, eps = arguments.integer("dim", dim, 1), arguments.positive("eps", eps)
        self.attention = MoDAttention(dim, heads, kv_heads, bias=bias, eps=eps, **attention)
        self.attention_norm = nn.RMSNorm(dim, eps)
        if not isinstance(ffn, nn.Module):
            hidden = -(-dim // 24) * 64 if ffn is None else arguments.integer("ffn", ffn, 1)
            ffn = SwiGLU(dim, hidden, bias)
        self.ffn = ffn
        self.ffn_norm = nn.RMSNorm(dim, eps)
        ffn_slot = ffn_slot and self.attention.slot
        head_dim, normed = self.attention.head_dim, ffn_slot and attention.get("qk_norm")
        width = 2 * self.attention.kv_heads * head_dim
        self.slot_proj = nn.Linear(dim, width, bias) if ffn_slot else None
        self.slot_k_norm = HeadNorm(head_dim, eps) if normed else nn.Identity()

    def _append_ffn_slot(self, stream: Tensor, both: Tensor, rotation: Rotation | None) -> Tensor:
        attention = self.attention
        if type(self.slot_proj) is not ShardedSlotProjection and (
            sharding.is_distributed(both) or sharding.mesh_of(self.slot_proj, both.shape[-1])
        ):
            raise ValueError(
                "slot_proj's rows are all the keys', then all the values', so it cannot be sharded "
                "by columns: leave it whole, or use moda_dispatch.nn.tensor_parallel"
            )
        stacked = both.unflatten(-1, (2, -1, attention.head_dim))
        group = attention.heads // attention.kv_heads
        mesh = attention._mesh(head_sizes(stream)[0] * group * attention.head_dim)
        if mesh is not None and type(self.slot_proj) is not ShardedSlotProjection:
            stacked = sharding.own_heads(stacked, stacked.ndim - 2, mesh)
        options: dict[str, Any] = {"k_norm": on_own_heads(self.slot_k_norm, mesh)}
        options.update(rotation=rotation if attention.rotate_depth else None)
        return DepthStream.append(stream, stacked, None, backend=attention.backend, **options)

    def forward(
        self,
        x: Tensor,
        stream: Tensor | None = None,
        *,
        rotation: Rotation | None = None,
        cu_seqlens: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_end: Tensor | None = None,
        key_mask: Tensor | None = None,
        first_key: Tensor | None = None,
        cache: KVCache | None = None,
        context_parallel: ContextParallel | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns (x, stream) for the next block. The arguments are `MoDAttention.forward`'s."""
        attention = self.attention
        attention._check_input(x, cu_seqlens)
        if rotation is None:
            attention._refuse_default_rotation(first_key)
            rotation = attention.default_rotation(x, cu_seqlens, kv_start, cache, context_parallel)
        result = attention(
            x if self.post_norm else self.attention_norm(x),
            stream,
            rotation=rotation,
            cu_seqlens=cu_seqlens,
            kv_start=kv_start,
            kv_end=kv_end,
            key_mask=key_mask,
            first_key=first_key,
            cache=cache,
            context_parallel=context_parallel,
        )
        if isinstance(result, Tensor):
            raise TypeError(DROPPED.format(type(attention).__name__))
        out, stream = result
        x = self.attention_norm(x + out) if self.post_norm else x + out

        ffn_input = x if self.post_norm else self.ffn_norm(x)
        whole = ffn_input if attention._layout is None else attention._layout.whole(ffn_input)
        if stream is not None and self.slot_proj is not None:
            stream = self._append_ffn_slot(stream, self.slot_proj(whole), rotation)
        x = x + self.ffn(whole if self._shards_ffn else ffn_input)
        x = self.ffn_norm(x) if self.post_norm else x
        is_padded = kv_start is not None or kv_end is not None or key_mask is not None
        if is_padded and self._guards_padding and x.requires_grad and cache is None:
            tokens = whole.shape[1]
            token = torch.arange(tokens, device=x.device)
            if context_parallel is not None:
                token = context_parallel.positions(tokens, x.device)
            padding = _outside(token, kv_start, kv_end)
            padding = padding if key_mask is None else padding | ~key_mask
            if attention._layout is not None and attention._layout.shards_tokens:
                first = attention._layout.mesh.get_local_rank() * x.shape[1]
                padding = padding.narrow(1, first, x.shape[1])
            x = detach_zero_rows(x, padding)
        return x, stream

"""The attention layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moda_dispatch import arguments
from moda_dispatch.nn.cache import KVCache
from moda_dispatch.nn.context_parallel import ContextParallel
from moda_dispatch.nn.heads import HeadNorm, norm_and_rotate
from moda_dispatch.nn.rotary import Rotation, packed_positions
from moda_dispatch.nn.stream import DepthStream


def _check_kinds(rotation: object, cache: object, context_parallel: object) -> None:
    arguments.optional("rotation", rotation, Rotation)
    arguments.optional("cache", cache, KVCache)
    arguments.optional("context_parallel", context_parallel, ContextParallel)


class MoDAttention(nn.Module):
    """Attends to the sequence and to the stream's slots, then adds its keys and values as a slot.

    Args:
        dim: the model's width.
        heads: query heads.
        kv_heads: key and value heads; `heads` by default.
        head_dim: `dim // heads` by default.
        causal: hide later tokens.
        window: see only tokens fewer than this many positions away.
        qk_norm: RMS-normalise each head's queries and keys.
        rope_theta: the base of the rotary embedding, or None for no rotation.
        rotate_depth: store slots' keys rotated, so that only relative positions matter. The
            paper's LLM stores them unrotated.
        depth_bias: the initial value of a learnable per-head bias on depth logits, or None.
        bias: give the projections biases.
        eps: for the norms.
        backend: as for `moda_attention`.
    """

    # While set, it is called with (stream, q, k, v, options) before each attention.
    _observer: Callable[..., None] | None = None

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        causal: bool = True,
        window: int | None = None,
        qk_norm: bool = False,
        rope_theta: float | None = 10_000.0,
        rotate_depth: bool = True,
        depth_bias: float | None = None,
        bias: bool = False,
        eps: float = 1e-6,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        dim, heads = arguments.integer("dim", dim, 1), arguments.integer("heads", heads, 1)
        kv_heads = arguments.integer("kv_heads", heads if kv_heads is None else kv_heads, 1)
        if heads % kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
        if head_dim is None and dim % heads:
            raise ValueError(f"dim must be a multiple of heads, got {dim} and {heads}")
        head_dim = arguments.integer("head_dim", dim // heads if head_dim is None else head_dim, 1)
        if rope_theta is not None:
            rope_theta = arguments.positive("rope_theta", rope_theta)
            if head_dim % 2:
                raise ValueError(
                    f"a rotary embedding needs an even head_dim, got {head_dim}; "
                    "rope_theta=None turns it off"
                )
        flags = {"causal": causal, "qk_norm": qk_norm, "rotate_depth": rotate_depth, "bias": bias}
        for name, value in flags.items():
            arguments.flag(name, value)
        window = None if window is None else arguments.integer("window", window, 1)
        if depth_bias is not None and depth_bias != -math.inf:
            depth_bias = arguments.finite("depth_bias", depth_bias)
        eps = arguments.positive("eps", eps)
        self.dim, self.heads, self.kv_heads, self.head_dim = dim, heads, kv_heads, head_dim
        self.causal, self.window, self.backend = causal, window, backend
        self.rope_theta, self.rotate_depth = rope_theta, rotate_depth
        self._initial_depth_bias = depth_bias

        self.q_proj = nn.Linear(dim, heads * head_dim, bias)
        self.k_proj = nn.Linear(dim, kv_heads * head_dim, bias)
        self.v_proj = nn.Linear(dim, kv_heads * head_dim, bias)
        self.o_proj = nn.Linear(heads * head_dim, dim, bias)
        self.q_norm = HeadNorm(head_dim, eps) if qk_norm else nn.Identity()
        self.k_norm = HeadNorm(head_dim, eps) if qk_norm else nn.Identity()
        self.depth_bias = None if depth_bias is None else nn.Parameter(torch.empty(heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.depth_bias is not None and self._initial_depth_bias is not None:
            nn.init.constant_(self.depth_bias, self._initial_depth_bias)

    def _check_input(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        layout = ("B", "T", "dim") if cu_seqlens is None else ("total", "dim")
        arguments.tensor("x", x, layout)
        arguments.shape("x", x, layout, (*x.shape[:-1], self.dim))

    def default_rotation(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        kv_start: Tensor | None = None,
        cache: KVCache | None = None,
        context_parallel: ContextParallel | None = None,
    ) -> Rotation | None:
        """Counts positions from each sequence's first real token. None if nothing rotates."""
        _check_kinds(None, cache, context_parallel)
        if self.rope_theta is None:
            return None
        tokens = x.shape[-2]
        if cu_seqlens is not None:
            offsets = arguments.offsets("cu_seqlens", cu_seqlens, tokens, ("", None), x.device)
            positions = packed_positions(offsets, tokens)
        elif context_parallel is not None:
            positions = context_parallel.positions(tokens, x.device)
        else:
            first = 0 if cache is None else cache.length
            positions = torch.arange(first, first + tokens, device=x.device)
        if kv_start is not None and cu_seqlens is None:
            arguments.indices("kv_start", kv_start, "B")
            arguments.shape("kv_start", kv_start, ("B",), (x.shape[0],))
            positions = positions - kv_start[:, None]
        return Rotation.at(positions, self.head_dim, self.rope_theta)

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
        """Returns (out, the stream for the next layer).

        Args:
            x: [B, T, dim], or [total, dim] with `cu_seqlens`.
            stream: from `DepthStream.empty` or the layer before. None is attention with no depth.
            rotation: replaces `default_rotation`, and with it `rope_theta`. Layers can share one.
            cu_seqlens: the offsets of packed sequences.
            kv_start: [B], the amount of left padding.
            kv_end: [B], each sample's length before right padding, for layers that are not causal.
            cache: this layer's cache, for generation.
            context_parallel: says that x is this rank's shard of each sequence.
        """
        self._check_input(x, cu_seqlens)
        _check_kinds(rotation, cache, context_parallel)
        if rotation is not None and self.rope_theta is None:
            raise ValueError("this layer has rope_theta=None, so it takes no rotation")
        if cache is not None and (not self.causal or cu_seqlens is not None or context_parallel):
            raise ValueError("a cache needs a causal layer, and no cu_seqlens or context_parallel")
        if kv_end is not None and (self.causal or self.window is not None):
            raise ValueError("kv_end needs causal=False and no window; a causal mask hides padding")
        if rotation is None:
            rotation = self.default_rotation(x, cu_seqlens, kv_start, cache, context_parallel)
        q = self.q_proj(x).unflatten(-1, (self.heads, self.head_dim))
        k = self.k_proj(x).unflatten(-1, (self.kv_heads, self.head_dim))
        v = self.v_proj(x).unflatten(-1, (self.kv_heads, self.head_dim))
        q = norm_and_rotate(q, self.q_norm, rotation, self.backend)
        k = norm_and_rotate(k, self.k_norm, rotation if self.rotate_depth else None, self.backend)
        slot = k, v
        if not self.rotate_depth:
            k = norm_and_rotate(k, None, rotation, self.backend)
        if cache is not None:
            cache._claim(self, stream, padded=kv_start is not None)
            k, v = cache.extend(k, v)

        options: dict[str, Any] = {"causal": self.causal, "window": self.window}
        options.update(cu_seqlens=cu_seqlens, kv_start=kv_start, kv_end=kv_end)
        options.update(depth_bias=self.depth_bias, backend=self.backend)
        if self._observer is not None:
            if context_parallel is not None:
                raise ValueError("attention cannot be observed under context parallelism")
            self._observer(stream, q, k, v, options)
        attend: Any = DepthStream.attend if context_parallel is None else context_parallel.attend
        out, renewed = attend(
            DepthStream.empty(0) if stream is None else stream, q, k, v, **options
        )
        stream = None if stream is None else DepthStream.append(renewed, *slot)
        return self.o_proj(out.flatten(-2)), stream

"""The attention layer."""

from typing import Any

import torch
from torch import Tensor, nn

from moda_backends.core import private
from moda_dispatch import arguments
from moda_dispatch.nn import sharding
from moda_dispatch.nn.cache import KVCache
from moda_dispatch.nn.context_parallel import ContextParallel
from moda_dispatch.nn.heads import HeadNorm, norm_and_rotate, norm_and_rotate_each, on_own_heads
from moda_dispatch.nn.rotary import Rotation, checked_theta, packed_positions
from moda_dispatch.nn.stream import DepthStream

PER_HEAD = ("depth_bias", "depth_gate")
DROPPED = (
    "a hook on {} dropped the depth stream. A pre-hook must return (x, *args[1:]), and a hook "
    "(x, *output[1:])."
)


def _check_kinds(rotation: object, cache: object, context_parallel: object) -> None:
    arguments.optional("rotation", rotation, Rotation)
    arguments.optional("cache", cache, KVCache)
    arguments.optional("context_parallel", context_parallel, ContextParallel)


def depth_options(layer: Any, mesh: Any) -> dict[str, Tensor]:
    """A layer's learnable options, for this rank's heads.

    Under PEFT each is a module, which returns the active adapter's.
    """
    found = {}
    for name in PER_HEAD:
        if (x := getattr(layer, name, None)) is not None:
            found[name] = sharding.own_heads(x() if isinstance(x, nn.Module) else x, 0, mesh)
    return found


class KeepsStream(nn.Module):
    """A layer whose hooks cannot drop the stream: a lone result would unpack into its samples."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        given = args[1] if len(args) > 1 else kwargs.get("stream")
        is_whole = isinstance(result, (tuple, list)) and len(result) > 1 and result[1] is not None
        if given is not None and not is_whole and private.has_hooks(self):
            raise TypeError(DROPPED.format(type(self).__name__))
        return result


class MoDAttention(KeepsStream):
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
        depth_gate: the initial value of a learnable per-head gate, or None for plain MoDA. The
            result is then sequence + gate * (MoDA - sequence).
        dropout: the chance of dropping each attention weight, in training mode.
        slot: write a slot. With False, the layer only reads the stream.
        bias: give the projections biases.
        eps: for the norms.
        backend: as for `moda_attention`.
    """

    # Layers that were pickled without these take them from here.
    _layout: sharding.Layout | None = None
    _initial_depth_gate: float | None = None
    slot, dropout = True, 0.0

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
        depth_gate: float | None = None,
        dropout: float = 0.0,
        slot: bool = True,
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
            rope_theta = checked_theta("rope_theta", rope_theta)
            if head_dim % 2:
                raise ValueError(
                    f"a rotary embedding needs an even head_dim, got {head_dim}; "
                    "rope_theta=None turns it off"
                )
        flags = {"causal": causal, "qk_norm": qk_norm, "rotate_depth": rotate_depth, "bias": bias}
        causal, qk_norm, rotate_depth, bias = map(arguments.flag, flags, flags.values())
        window = None if window is None else arguments.integer("window", window, 1)
        depth_bias = None if depth_bias is None else arguments.bias("depth_bias", depth_bias)
        depth_gate = None if depth_gate is None else arguments.finite("depth_gate", depth_gate)
        eps = arguments.positive("eps", eps)
        self.dim, self.heads, self.kv_heads, self.head_dim = dim, heads, kv_heads, head_dim
        self.causal, self.window, self.backend = causal, window, backend
        self.rope_theta, self.rotate_depth = rope_theta, rotate_depth
        self.slot, self._initial_depth_bias = arguments.flag("slot", slot), depth_bias
        self.dropout, self._initial_depth_gate = arguments.chance("dropout", dropout), depth_gate

        self.q_proj = nn.Linear(dim, heads * head_dim, bias)
        self.k_proj = nn.Linear(dim, kv_heads * head_dim, bias)
        self.v_proj = nn.Linear(dim, kv_heads * head_dim, bias)
        self.o_proj = nn.Linear(heads * head_dim, dim, bias)
        self.q_norm = HeadNorm(head_dim, eps) if qk_norm else nn.Identity()
        self.k_norm = HeadNorm(head_dim, eps) if qk_norm else nn.Identity()
        self.depth_bias = None if depth_bias is None else nn.Parameter(torch.empty(heads))
        self.depth_gate = None if depth_gate is None else nn.Parameter(torch.empty(heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.depth_bias is not None and self._initial_depth_bias is not None:
            nn.init.constant_(self.depth_bias, self._initial_depth_bias)
        if self._initial_depth_gate is not None and self.depth_gate is not None:
            nn.init.constant_(self.depth_gate, self._initial_depth_gate)

    def _check_input(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        layout = ("B", "T", "dim") if cu_seqlens is None else ("total", "dim")
        arguments.tensor("x", x, layout)
        arguments.shape("x", x, layout, (*x.shape[:-1], self.dim))

    def _refuse_default_rotation(self, first_key: Tensor | None) -> None:
        if first_key is not None and self.rope_theta is not None:
            raise ValueError("with first_key, pass a rotation: Rotation.at(positions, ...)")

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
        tokens = x.shape[-2] * (1 if self._layout is None else self._layout.token_shards)
        if cu_seqlens is not None:
            total = tokens * (1 if context_parallel is None else context_parallel.ranks)
            offsets = arguments.offsets("cu_seqlens", cu_seqlens, total, ("", None), x.device)
            positions = packed_positions(offsets, total)
            if context_parallel is not None:
                positions = context_parallel.shard(positions, 0)
        elif context_parallel is not None:
            positions = context_parallel.positions(tokens, x.device)
        elif cache is not None:
            positions = cache._positions(x, tokens)
        else:
            positions = torch.arange(tokens, device=x.device)
        if kv_start is not None and cu_seqlens is None:
            arguments.indices("kv_start", kv_start, "B")
            arguments.shape("kv_start", kv_start, ("B",), (x.shape[0],))
            positions = positions - kv_start[:, None]
        return Rotation.at(positions, self.head_dim, self.rope_theta)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Returns this rank's heads of q, k and v, and the mesh if they are sharded."""
        if self._layout is not None:
            x = self._layout.whole(x)
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        heads, kv_heads = self.heads, self.kv_heads
        if (mesh := self._mesh(q.shape[-1])) is not None:
            heads, kv_heads = (
                each.out_features // self.head_dim for each in (self.q_proj, self.k_proj)
            )
            sharding.check_kv_heads(kv_heads, mesh.size())
            heads, kv_heads = heads // mesh.size(), kv_heads // mesh.size()
        if sharding.is_distributed(q) or k.shape[-1] != kv_heads * self.head_dim:
            raise ValueError(
                "q_proj, k_proj and v_proj must return plain tensors, and be sharded alike if at "
                "all: moda_dispatch.nn.tensor_parallel does that"
            )
        size = (kv_heads, self.head_dim)
        return (
            q.unflatten(-1, (heads, self.head_dim)),
            k.unflatten(-1, size),
            v.unflatten(-1, size),
            mesh,
        )

    def _mesh(self, q_width: int) -> Any:
        return sharding.mesh_of(self.q_proj, q_width) if self._layout is None else self._layout.mesh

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
        """Returns (out, the stream for the next layer).

        Args:
            x: [B, T, dim], or [total, dim] with `cu_seqlens`.
            stream: from `DepthStream.empty` or the layer before. None is attention with no depth.
            rotation: replaces `default_rotation`, and with it `rope_theta`. Layers can share one.
            cu_seqlens: the offsets of packed sequences.
            kv_start: [B], the amount of left padding.
            kv_end: [B], each sample's length before right padding, for layers that are not causal.
            key_mask: [B, cached + new tokens], False for padding anywhere.
            first_key: [B, T], where each token's sequence starts. It needs a `rotation`.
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
            self._refuse_default_rotation(first_key)
            rotation = self.default_rotation(x, cu_seqlens, kv_start, cache, context_parallel)
        q, k, v, mesh = self._project(x)
        q_norm, k_norm = on_own_heads(self.q_norm, mesh), on_own_heads(self.k_norm, mesh)
        options: dict[str, Any] = {"causal": self.causal, "window": self.window}
        options.update(cu_seqlens=cu_seqlens, kv_start=kv_start, kv_end=kv_end)
        options.update(key_mask=key_mask, first_key=first_key)
        options.update(depth_options(self, mesh), backend=self.backend)
        options.update(dropout_p=self.dropout if self.training else 0.0)
        writes, slot = self.slot and stream is not None, None
        if cache is None and (self.rotate_depth or not writes):
            options.update(q_norm=q_norm, k_norm=k_norm, rotation=rotation)
        elif self.rotate_depth:  # A cache takes the keys as attention will see them.
            q, k = norm_and_rotate_each((q, k), (q_norm, k_norm), rotation, self.backend)
            slot = k, v
        else:  # Only the sequence's keys are rotated.
            slot = norm_and_rotate(k, k_norm, None, self.backend), v
            q, k = norm_and_rotate_each((q, slot[0]), (q_norm, None), rotation, self.backend)
        if cache is not None:
            cache._claim(self, stream, padded=kv_start is not None)
            k, v, bounds = cache._step(k, v)
            options.update(bounds)
            q = q[0] if "cu_seqlens" in bounds else q
            if self.rotate_depth and not bounds:
                slot = None  # It is the last tokens of k and v, which `append=True` finds.

        attend: Any = DepthStream.attend if context_parallel is None else context_parallel.attend
        given = DepthStream.empty(0) if stream is None else stream
        out, given = attend(given, q, k, v, append=writes and slot is None, **options)
        if writes and slot is not None:
            given = DepthStream.append(given, *slot)
        out = (out if cache is None else cache._compare(out, given)).flatten(-2)
        out = self.o_proj(out if out.ndim == x.ndim else out[None])
        return out, None if stream is None else given

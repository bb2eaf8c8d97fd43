"""Splits each sequence's tokens over the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moda_dispatch import arguments
from moda_dispatch.nn.heads import norm_and_rotate
from moda_dispatch.nn.stream import DepthStream

_NOT_SHARDED = ("kv_end", "key_mask")


class _AllGather(torch.autograd.Function):
    """Joins every rank's tensor along the first axis."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        ctx.group = group
        whole = shard.new_empty(dist.get_world_size(group) * len(shard), *shard.shape[1:])
        dist.all_gather_into_tensor(whole, shard.contiguous(), group)
        # PyTorch 2.11 compiles a gradient of zeros for a result that was last written in place.
        return whole.clone() if torch.compiler.is_compiling() else whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        shard = grad.new_empty(len(grad) // dist.get_world_size(ctx.group), *grad.shape[1:])
        dist.reduce_scatter_tensor(shard, grad.contiguous(), group=ctx.group)
        return shard, None


class ContextParallel:
    """Of 2N equal chunks, rank r holds chunks r and 2N - 1 - r, which evens out causal work.

    Only sequence keys and values cross ranks. Depth belongs to a token, and stays with it.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("ContextParallel needs torch.distributed.init_process_group() first")
        self.group = group
        self.ranks = dist.get_world_size(group)
        rank = dist.get_rank(group)
        self._chunks = (rank, 2 * self.ranks - 1 - rank)

    def shard(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a whole sequence."""
        tokens, count = tensor.shape[dim], 2 * self.ranks
        if tokens % count:
            raise ValueError(f"{self.ranks} ranks need a multiple of {count} tokens, got {tokens}")
        size = tokens // count
        return torch.cat([tensor.narrow(dim, chunk * size, size) for chunk in self._chunks], dim)

    def gather(self, shard: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence, in order, on every rank. Gradients are summed over the ranks."""
        if shard.shape[dim] % 2:
            raise ValueError(f"a shard has an even number of tokens, got {shard.shape[dim]}")
        by_rank: Tensor = _AllGather.apply(shard.movedim(dim, 0), self.group)
        early, late = by_rank.unflatten(0, (self.ranks, 2, -1)).unbind(1)
        return torch.cat([early, late.flip(0)]).flatten(0, 1).movedim(0, dim)

    def positions(self, local_tokens: int, device: torch.device) -> Tensor:
        """Where this rank's tokens stand in the whole sequence."""
        return self.shard(torch.arange(local_tokens * self.ranks, device=device), 0)

    def attend(
        self, stream: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool = True, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """`DepthStream.attend` for this rank's q, k and v.

        `cu_seqlens` cover all the ranks. `first_key` is a `shard` of the whole sequence's.
        """
        for name in (*_NOT_SHARDED, *(() if causal else ("window",))):
            if options.get(name) is not None:
                raise ValueError(f"context parallelism with causal={causal} cannot take {name}")
        if options.get("depth_chunk", 1) != 1:
            raise ValueError("context parallelism cannot take depth_chunk")
        backend, rotation = options.get("backend", "auto"), options.pop("rotation", None)
        q = norm_and_rotate(q, options.pop("q_norm", None), rotation, backend)
        k = norm_and_rotate(k, options.pop("k_norm", None), rotation, backend)
        if options.pop("append", False):
            out, stream = self.attend(stream, q, k, v, causal, **options)
            return out, DepthStream.append(stream, k, v)
        offsets, axis = options.pop("cu_seqlens", None), q.ndim - 3
        k, v = self.gather(torch.stack([k, v], -3), axis).unbind(-3)
        if not causal and offsets is None:
            return DepthStream.attend(stream, q, k, v, causal=False, **options)
        if offsets is not None:
            offsets = arguments.offsets("cu_seqlens", offsets, len(k), ("", None), q.device)
        if (first_key := options.get("first_key")) is not None:
            arguments.local_tensor("first_key", first_key, axes := ("B", "this rank's T"))
            arguments.shape("first_key", first_key, axes, q.shape[:2])
        size, outs = q.shape[axis] // 2, []
        for first, chunk in zip((0, size), self._chunks, strict=True):
            # A causal mask lines the last query up with the last key, in each sequence.
            seen = (chunk + 1) * size if causal else k.shape[axis]
            inputs = q.narrow(axis, first, size), k.narrow(axis, 0, seen), v.narrow(axis, 0, seen)
            if first_key is not None:
                options["first_key"] = first_key.narrow(1, first, size)
            if offsets is not None:
                options["cu_seqlens"] = (offsets - chunk * size).clamp(0, size)
                options["cu_seqlens_k"] = offsets.clamp(max=seen)
            out, stream = DepthStream.attend(
                stream, *inputs, causal=causal, first_token=first, **options
            )
            outs.append(out)
        return torch.cat(outs, axis), stream

"""Launches the one-pass backward, for any operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.triton_common import one_pass, sums
from moda_backends.triton_common.bulk import described, unswizzled
from moda_backends.triton_common.launch import constants, view
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.tiles import width

KEYS, BLOCK = one_pass.KEYS.value, sums.BLOCK.value


def tile_count(total: int, tokens: int, sequences: int | None) -> int:
    """For one row of the batch, as `bounds.locate` places them."""
    return ceil_div(total, tokens) if sequences is None else total // tokens + sequences + 1


def new_plan(like: Tensor, tiles: int) -> Tensor:
    return like.new_empty((tiles + 1) * sums.RECORD.value, dtype=torch.int32)


def queue(
    like: Tensor, tiles: int, batch: int, heads: int, sequences: int | None
) -> tuple[int, tuple[int, ...]]:
    """The number of programs, and a `Queue`'s sizes.

    Units that go together should be few, to share the L2 cache, but keep all SMs busy for as long
    as their longest tile takes.
    """
    units, sms = batch * heads, describe(like.device).sms
    together = min(ceil_div(2 * sms * (sequences or 1), tiles), units)
    return min(tiles * units, sms), (tiles, units, heads, together)


class Backward(NamedTuple):
    """Its operator fills the two plans and zeroes the sums, and then calls `run`."""

    q: Tensor
    k: Tensor
    v: Tensor
    sequences: int | None
    width: int
    step: int  # queries
    q_tiles: int
    k_tiles: int
    query_plan: Tensor
    key_plan: Tensor
    sums: Tensor

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, sequences: int | None) -> "Backward":
        (*batch, tokens, heads, dim), (*_, keys, kv_heads, v_dim) = q.shape, v.shape
        wide, rows = width(max(dim, v_dim)), batch[0] if batch else 1
        step = 2 * BLOCK // wide
        q_tiles = rows * tile_count(tokens, step, sequences)
        k_tiles = rows * tile_count(keys, KEYS, sequences)
        size = (heads * q_tiles * step + (heads > kv_heads) * kv_heads * k_tiles * 2 * KEYS) * wide
        total = q.new_empty((size // 256, 256), dtype=torch.float32)
        plans = new_plan(q, q_tiles), new_plan(q, k_tiles)
        return Backward(q, k, v, sequences, wide, step, q_tiles, k_tiles, *plans, total)

    @property
    def key_sums(self) -> int:
        """The block at which those of dk and dv begin, if a group's heads share them."""
        return 2 * self.q.shape[-2] * self.q_tiles

    def run(
        self, kernel: Any, dout: Tensor, terms: Tensor | None, scales: tuple[float, float],
        *extra: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """The scales are for dq and dk, and for dv. `extra` goes to the kernel's `weigh`."""
        q, k, v, sequences, wide, step, q_tiles, k_tiles, query_plan, plan, total = self
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        batch, heads = q.shape[0] if q.ndim == 4 else 1, q.shape[-2]
        group = heads // k.shape[-2]
        count = 0 if terms is None else terms.shape[0] // (heads * q_tiles * step)
        programs, jobs = queue(q, k_tiles // batch, batch, heads, sequences)
        config = one_pass.Config(*constants(q.shape[-1], v.shape[-1], wide, step, count))
        start(
            kernel, programs, *described(q, 1, step, wide), *described(k, 1, KEYS, wide),
            *described(v, 1, KEYS, wide), *described(dout, 1, step, wide),
            None if terms is None else unswizzled(terms, step), unswizzled(total, 16, 256),
            *(None if group > 1 else view(x) for x in (dk, dv)), plan, *jobs, group, q_tiles,
            k_tiles, self.key_sums, *scales, extra, config, maxnreg=168,
        )  # fmt: skip
        start(
            sums.finish, total.numel() // BLOCK, view(dq),
            *(view(x) if group > 1 else None for x in (dk, dv)), total, query_plan, plan, *scales,
            q_tiles, k_tiles, heads, heads // group, step, KEYS, wide, q.shape[-1], v.shape[-1],
        )  # fmt: skip
        return dq, dk, dv

"""Launches the depth part of a serving engine's layer."""

import math
from typing import NamedTuple

from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.moda.kernels import serving as kernels
from moda_backends.moda.tiles import serving_tiles
from moda_backends.triton_common.launch import cap, constants, dense, precision, view
from moda_backends.triton_common.launch_cache import start
from moda_backends.triton_common.tiles import head_rows


class Logits(NamedTuple):
    """The bias and the gate are both [Hq], or both [T, Hq]."""

    scale: float
    softcap: float | None
    sinks: Tensor | None
    depth_bias: Tensor | None = None
    depth_gate: Tensor | None = None


def step(
    out: Tensor, lse: Tensor, q: Tensor, own: tuple[Tensor, Tensor], slots: Tensor, readable: int,
    writes: bool, logits: Logits,
) -> None:  # fmt: skip
    """Extends the sequence's attention, [T, Hq, D] with an lse of [Hq, T], in place.

    `slots` is [at least T, L, 2, Hkv, D]. If it `writes`, `own` follows the `readable` ones there.
    """
    (tokens, heads, dim), (_, count, _, kv_heads, _) = q.shape, slots.shape
    group, gpu = heads // kv_heads, describe(q.device)
    pack, tiles = serving_tiles(tokens, kv_heads, group, dim, readable, gpu)
    scale, softcap, sinks, *per_head = logits
    per_token = any(x is not None and x.ndim == 2 for x in per_head)
    sizes = kv_heads, group, dim, pack, tiles.rows, tiles.keys
    config = kernels.Config(*constants(*sizes, precision(q.dtype, dim), per_token))
    start(
        kernels.step, tokens * kv_heads // pack * ceil_div(group * pack, tiles.rows),
        view(out), dense(lse), view(q), *map(view, own), slots, sinks, *map(dense, per_head), scale,
        cap(softcap, math.log2(math.e)), tokens, count, readable, int(writes), config,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def write_cache(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, places: Tensor) -> None:
    """Copies [T, Hkv, D] to those `places` in [pages, page size, Hkv, D] that are not negative."""
    (_, page, kv_heads, dim), rows = keys.shape, head_rows(keys.shape[3])
    count = min(len(places), len(k)) * kv_heads
    args = (*map(view, (keys, values, k, v)), dense(places), count, page, kv_heads, dim, rows)
    start(kernels.write_cache, ceil_div(count, rows), *args)

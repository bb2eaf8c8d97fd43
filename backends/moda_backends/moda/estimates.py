"""How long each backend would take over a call, from its arithmetic, bytes and launches.

It is plain arithmetic on sizes, so that `torch.compile` guards only on which backend wins.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from moda_backends.core import gpu, private
from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.moda.call import MoDACall, sequence_count
from moda_backends.moda.engines import flash_versions
from moda_backends.moda.tiles import FUSED_FORWARD, FUSED_HEAD_SIZE
from moda_backends.triton_common.support import device_objection, has_known_gluon, suits_role_sizes
from moda_backends.triton_common.tiles import width


class Costs(NamedTuple):
    narrow: float  # TFLOP/s of the inner loops, for head sizes up to 64
    wide: float  # and for larger ones
    passes: float  # over the bytes of q, k, v and out: prologues, workspaces and casts
    host: float  # microseconds to issue the launches


# Fitted to tests/h100_times.csv and the random suite. tests/held_out_times.csv checks them.
# "One pass" is fitted to its time over flash-attn's on an H200.
HOPPER = {
    "triton": Costs(422, 485, 2.6, 570),
    "one pass": Costs(575, 730, 3.0, 800),  # `triton`, where its kernels for Hopper serve
    "flash": Costs(555, 718, 6.0, 1050),
    "cudnn": Costs(461, 657, 5.7, 1050),
    "torch_flash": Costs(306, 339, 8.1, 900),  # It leaves Hopper's wgmma unused.
}
# For the copies that widen heads to a size that flash-attn 4 takes.
PADDING_PASSES, PADDING_HOST = 17, 500
# Times as long, for arithmetic and for bytes: where heads are narrower than a power of two, and
# where their rows are not whole words of 16 bytes either. A vendor gets aligned copies of those.
NARROWER, UNALIGNED = (1.13, 1.32), (1.48, 1.59)
PACKED_HOST = {"triton": 600, "flash": 750}  # to repair the offsets, and share the sequences out
# Only the number of packed sequences is known, but tokens are likelier to be in the long ones.
# If lengths are uniform from 0, a token's sequence is a third longer than the mean.
PACKED_SPREAD = 1 / 3
SLOT_PASSES = 2.55  # Of two reads and a write, a part hides under the sequence part.
DEPTH_KERNEL_PASSES = 19.5  # over q's bytes. The fused kernels have them in registers already.
HOST_WITHOUT_DEPTH = 0.75  # as a share of `Costs.host`

# Other GPUs are not measured. There, the vendors are taken to lead as they do for wide heads, and
# the kernels inside PyTorch to tie, which leaves their order to PyTorch.
ELSEWHERE = {name: x._replace(narrow=x.wide) for name, x in HOPPER.items()}
ELSEWHERE["torch_flash"] = ELSEWHERE["cudnn"]
SLOWDOWN, OTHERS_SLOWDOWN = {9: 1.0, 10: 0.5}, 3.0  # by major capability, from published peaks

_NARROW = 64  # Smaller heads are not measured, and count as this size.
_TILE = 128  # queries or keys
_PRODUCTS = 7  # two in the forward and five in the backward


def _must_serve_every_size(call: MoDACall) -> bool:
    """An exported program cannot be traced again when another backend would win."""
    if not torch.compiler.is_compiling() or not private.is_exporting():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which imports SymPy

    sizes = (*call.q.shape, *call.v.shape, call.k_total, call.current_depth, sequence_count(call))
    return not all(has_static_value(size) for size in sizes)


@private.constant
def _has_flash_4(device: torch.device) -> bool:
    """Without importing it, which takes seconds that a short call should not pay."""
    return flash_versions.has_4(device)


@private.constant
def _has_gluon(device: torch.device) -> bool:
    return device_objection(device, False) is None and has_known_gluon()


@private.constant
def _gpu(device: torch.device) -> tuple[int, int, float]:
    capability, _, sms, bus = describe(device)
    return capability, sms, bus if capability == 90 else gpu.HOPPER.bus  # which SLOWDOWN scales


def microseconds(call: MoDACall, backends: Iterable[str]) -> dict[str, float]:
    """For the forward and the backward, even if there is none: training and its checkpoints' first
    passes then get the same backend.
    """
    if _must_serve_every_size(call):
        return dict.fromkeys(backends, math.inf)
    (batch, tokens, heads, dim), (_, _, kv_heads, v_dim) = call.q.shape, call.v.shape
    packed = max(sequence_count(call), 1)
    queries = tokens / packed
    keys = call.k_total / (1 if call.cu_seqlens_k is None else packed)
    seen = keys - min(queries, keys) / 2 if call.causal else keys
    seen *= 1 + PACKED_SPREAD * (1 - 1 / packed)
    if call.window is not None:
        seen = min(seen, float(call.window * (1 if call.causal else 2)))
    if call.causal or call.window is not None:
        seen += _TILE / 2  # Tiles on the mask's edge are computed whole.
    dims = operator.index(dim), operator.index(v_dim)  # A compiler may as well fix them.
    sizes = batch * packed, queries, keys, seen, heads, kv_heads, *dims, call.q.itemsize
    slots = None if call.depth_k is None else call.current_depth
    plain = call.softcap is None and call.dropout_p is None and call.block_table is None
    in_gluon = plain and suits_role_sizes(call.q.itemsize, dims) and _has_gluon(call.q.device)
    device = *_gpu(call.q.device), _has_flash_4(call.q.device), in_gluon
    times: Any = _times if torch.compiler.is_compiling() else _remembered_times
    return dict(times(tuple(backends), *device, call.cu_seqlens_q is not None, slots, *sizes))


def _times(
    backends: tuple[str, ...], capability: int, sms: int, bus: float, has_flash_4: bool,
    in_gluon: bool, is_packed: bool, slots: int | None, sequences: int, queries: float, keys: float,
    seen: float, heads: int, kv_heads: int, dim: int, v_dim: int, itemsize: int,
) -> dict[str, float]:  # fmt: skip
    size, rows = max(dim, v_dim, _NARROW), sequences * queries * heads
    pair = (max(dim, _NARROW) + max(v_dim, _NARROW)) * itemsize
    sequence_bytes = (rows + sequences * keys * kv_heads) * pair
    slot_bytes = 0 if slots is None else SLOT_PASSES * sequences * queries * kv_heads * slots * pair
    # A vendor gives each tile of one head's queries to one SM. We pack heads, and split the keys.
    vendor_rows = max(sequences * heads * max(queries, float(_TILE)), float(sms * _TILE))
    slowdown = SLOWDOWN.get(capability // 10, OTHERS_SLOWDOWN)
    fuses = capability == 90 and size <= FUSED_HEAD_SIZE
    fuses = fuses and FUSED_FORWARD.rows % operator.index(heads // kv_heads) == 0

    def time_of(name: str, kernels: str) -> Any:
        costs, ours = (HOPPER if capability == 90 else ELSEWHERE)[kernels], name == "triton"
        padded = width(size) if ours or name == "cudnn" else 32 * ceil_div(size, 32)
        rate = (costs.narrow if padded <= _NARROW else costs.wide) * 1e6
        rate /= 1 if itemsize == 2 else 6  # float32 takes three TF32 products, at half the rate.
        passes, host = costs.passes, costs.host * (HOST_WITHOUT_DEPTH if slots is None else 1)
        if kernels == "flash" and dim % 32:
            passes, host = passes + PADDING_PASSES, host + PADDING_HOST
        if is_packed:
            host += PACKED_HOST.get(name if ours else kernels, 0)
        moved = passes * sequence_bytes + slot_bytes
        if slots is not None and not (kernels == "triton" and fuses):
            moved += DEPTH_KERNEL_PASSES * rows * pair / 2
        flops = 2 * _PRODUCTS * padded * seen * (rows if ours else vendor_rows)
        if dim * itemsize % 16:
            flops, moved = flops * (UNALIGNED if ours else NARROWER)[0], moved * UNALIGNED[1]
        elif size != width(size):
            # Bulk copies fill a head up with zeros, at no cost.
            flops, moved = (
                flops * (1 if kernels == "one pass" else NARROWER[0]),
                moved * NARROWER[1],
            )
        device = slowdown * (flops / rate + moved / bus)
        # The longer of the two, and more where they are close, since the host's pace varies.
        return (device**4 + host**4) ** 0.25

    # flash-attn 2 is the kernels that are inside PyTorch too.
    times = {
        x: time_of(x, "torch_flash" if x == "flash" and not has_flash_4 else x) for x in backends
    }
    if "triton" in times and in_gluon and capability == 90:
        times["triton"] = min(times["triton"], time_of("triton", "one pass"))
    return times


_remembered_times = functools.lru_cache(maxsize=256)(_times)

"""What the depth part adds to one pass: after the sequence part, inside it, or beside it."""

import functools
import math
from typing import NamedTuple

from moda_backends.core.gpu import Gpu, describe
from moda_backends.moda import eight_bit
from moda_backends.moda.call import MoDACall, typical_keys
from moda_backends.moda.tiles import FUSED_FORWARD, fits_hopper_depth, hopper_heads

# What one SM does in a microsecond: bytes of slots read, bytes written, and an engine's arithmetic.
# These and the rest were timed on an H200.
READS, WRITES, FLOPS = 115e3, 70e3, 3.7e6
SET_UP = 12  # Starting and ending a job takes as long as reading its queries this many times.
BACKWARD_READS, PORTABLE = 1.3, 1.7  # times as long
MOST = 0.45  # of the SMs. More would only wait for the memory bus.
JOINING = 10  # microseconds
LEAST_SAVING = 40  # microseconds that are worth the host's time over an overlap's launches
ISSUING = 400  # microseconds that the host takes over an overlapped pass, at the least
FUSED_EXPOSED, RIDING_EXPOSED = 0.8, 0.3  # of the time that the slots take on the bus
FUSED_SLOWDOWN = 0.06  # of the sequence part, in the fused kernels' smaller tiles
FUSED_KEYS = 0.3  # of the arithmetic for their slots. The rest hides under the loads.


class Costs(NamedTuple):
    """Microseconds: the sequence part's, and what each way adds to them."""

    sequence: float
    in_turn: float
    fused: float  # in the portable kernels
    riding: float  # in the forward for Hopper
    overlapped: float
    sms: int  # with which an overlapped depth part ends when the sequence part does

    @property
    def overlaps(self) -> bool:
        saves = self.overlapped + LEAST_SAVING < self.in_turn
        return saves and self.sequence + self.in_turn > ISSUING

    @property
    def apart(self) -> float:
        return self.overlapped + LEAST_SAVING if self.overlaps else self.in_turn

    @property
    def rides(self) -> bool:
        return self.riding < self.apart

    @property
    def fuses(self) -> bool:
        return self.fused < self.apart


def costs(call: MoDACall, backward: bool = False, writes: bool = False) -> Costs:
    """`writes` says that the backward writes the slots' gradients."""
    seen = typical_keys(call) // (2 if call.causal or call.window is not None else 1)
    slots = call.current_depth, eight_bit.holds(call)
    sizes = call.q.shape, call.v.shape[2:], call.q.itemsize, seen
    return _costs(describe(call.q.device), *sizes, *slots, backward, writes)


@functools.lru_cache(maxsize=1024)
def _costs(
    gpu: Gpu, q_shape: tuple[int, ...], v_shape: tuple[int, ...], itemsize: int, seen: int,
    slots: int, in_eight_bits: bool, backward: bool, writes: bool,
) -> Costs:  # fmt: skip
    (batch, tokens, heads, dim), (kv_heads, v_dim) = q_shape, v_shape
    pair_bytes = batch * tokens * (dim + v_dim) * itemsize
    q_bytes, slot_bytes = pair_bytes * heads / 2, pair_bytes * kv_heads * slots
    # From here on, microseconds on one SM. 8-bit slots take it as long, since it decodes them.
    sequence = 2 * batch * tokens * heads * seen * (dim + v_dim) * (2.5 if backward else 1) / FLOPS
    depth = (slot_bytes + SET_UP * q_bytes) / READS * (BACKWARD_READS if backward else 1)
    depth += writes * slot_bytes / WRITES
    depth *= 1 if fits_hopper_depth(itemsize, heads // kv_heads, dim, v_dim) else PORTABLE
    sms = math.ceil(gpu.sms * min(MOST, depth / (depth + sequence)))

    sequence, depth = sequence / gpu.sms, depth / gpu.sms
    slot_pass = slot_bytes * (0.5 if in_eight_bits else 1 + writes) / gpu.bus
    q_pass = q_bytes / gpu.bus
    # Besides the slots: q and out, twice; or q, out, dout, dq twice, and the ledger's two copies.
    in_turn = slot_pass + q_pass * (7 if backward else 3)
    # To a fused kernel, a tile's slots are further keys: the fewer its heads, the more of them.
    as_keys = slots * FUSED_FORWARD.rows * kv_heads / heads / max(seen, 1)
    fused = FUSED_EXPOSED * slot_pass + (FUSED_SLOWDOWN + FUSED_KEYS * as_keys) * sequence
    # A step of 128 columns takes two slots for each head of a tile.
    steps = math.ceil(slots / 2 / hopper_heads(heads // kv_heads))
    riding = RIDING_EXPOSED * slot_pass + steps * 128 / max(seen, 1) * sequence
    overlapped = max(depth, in_turn - sequence) + 3 * q_pass + JOINING  # The two parts are merged.
    return Costs(sequence, in_turn, fused, riding, overlapped, sms)

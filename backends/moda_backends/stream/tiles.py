"""Sizes for the stream's ledger and kernels."""

import math

from moda_backends.triton_common.tiles import MIN_TILE, head_rows, width

SETTLE_HEADS, SETTLE_COLUMNS = 2, 64
# Up to here, a layer's passes over q, out and dq outweigh its slots' arithmetic. Without tensor
# cores, a slot counts once for each query head of a group.
FEW_SLOTS = 16


def slot_rows(head_size: int) -> tuple[int, int]:
    """Heads and warps for one program of a slot's backward."""
    return 16, width(head_size) // 32


def few_slots_rows(head_size: int) -> tuple[int, int, int]:
    """Heads, warps and stages for one program of the backward over a few slots."""
    return head_rows(head_size), 4, 3


def ledger_rows(group: int) -> int:
    """Query heads, over all entries, that one pass can settle."""
    return MIN_TILE if group <= 4 else 2 * MIN_TILE


def ledger_entries(slots: int, readers: int, group: int) -> int:
    """How many of the layers that read these slots should share a ledger, so that few bytes move.

    In units of a slot, an entry is `group` large. With m entries, a layer that writes reads m / 2
    of them to form its own slots' gradients. Every layer pays 1 / m of a pass that reads and writes
    all the others, and such a pass takes whole tiles of slots.
    """
    readers_to_a_writer = max(readers / slots, 1)
    best = math.sqrt(4 * max(slots, MIN_TILE) * readers_to_a_writer / group)
    # With one place to spare, the last ledger is never settled: its few writers read it instead.
    return max(1, min(round(best), ledger_rows(group) // group, readers + 1))

"""Orders the tiles of packed sequences so that the longest work starts first."""

import triton
import triton.language as tl

from moda_backends.triton.kernels.bounds import packed_rows

BLOCK = tl.constexpr(32)
# Sequences are sorted among this many neighbours, which bounds the comparisons.
NEIGHBOURS = tl.constexpr(2048)
_STEP = tl.constexpr(128)


@triton.jit
def _tiles_and_work(
    offsets: tl.tensor,
    work_offsets: tl.tensor,
    sequence: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence gets a tile or so too many, so that the host can count them without lengths.

    The rows after the last offset count as one more sequence.
    """
    known = tl.minimum(sequence, sequences)
    begin, end = packed_rows(offsets, known, sequences)
    tiles = tl.where(known == sequences, total, end) // TOKENS - begin // TOKENS + 1
    begin, end = packed_rows(work_offsets, known, sequences)
    return tl.where(sequence <= sequences, tiles, 0), end - begin


@triton.jit(do_not_specialize=["sequences", "total", "last_first"])
def longest_first(
    table: tl.tensor,
    offsets: tl.tensor,
    work_offsets: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    last_first: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    """Writes (sequence, tile) pairs. A sequence's tiles stay together, to share the L2 cache."""
    sequence = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tiles, work = _tiles_and_work(offsets, work_offsets, sequence, sequences, total, TOKENS)
    first = tl.program_id(0) * BLOCK // NEIGHBOURS * NEIGHBOURS
    place = tl.zeros_like(sequence) + tl.load(offsets + first) // TOKENS + first
    for start in range(first, tl.minimum(first + NEIGHBOURS, sequences + 1), _STEP):
        other = start + tl.arange(0, _STEP)[None, :]
        more, other_work = _tiles_and_work(offsets, work_offsets, other, sequences, total, TOKENS)
        tied = (other_work == work[:, None]) & (other < sequence[:, None])
        place += tl.sum(tl.where((other_work > work[:, None]) | tied, more, 0), 1)

    for start in range(0, tl.max(tiles), BLOCK):
        turn = start + tl.arange(0, BLOCK)[None, :]
        entry, exists = table + 2 * (place[:, None] + turn).to(tl.int64), turn < tiles[:, None]
        tl.store(entry, sequence[:, None], mask=exists)
        tl.store(entry + 1, tl.where(last_first != 0, tiles[:, None] - 1 - turn, turn), mask=exists)


@triton.jit
def look_up(table: tl.tensor, job: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    entry = table + 2 * tl.cast(job, tl.int64)
    return tl.load(entry), tl.load(entry + 1)

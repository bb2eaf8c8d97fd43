"""Where a program works: its sequence or chunk, and channels that are neighbours or are LISTED."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.triton_common.bounds import Limits, locate, packed_rows
from moda_backends.triton_common.support import triton_version
from moda_backends.triton_common.views import View, load_block, offset, row_pointers, store_block

SIZES = ["sequences", "tokens", "heads"]  # No kernel is compiled anew for these.


class Rows(NamedTuple):
    """Of one head. Only the `live` are read, and the `owned` written."""

    batch: Any
    index: Any
    head: Any
    live: Any
    owned: Any


class Job(NamedTuple):
    """A tile of one head's state, through one sequence."""

    sequence: Any
    exists: Any  # The rows after the last offset get zeros from a job of their own.
    batch: Any
    out_batch: Any
    head: Any
    first_key: Any
    first_value: Any
    begin: Any
    end: Any
    owned_end: Any
    first_chunk: Any


@triton.jit
def job_of(
    program: tl.tensor,
    offsets: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> Job:
    KEY_TILES: tl.constexpr = (DIM + KEYS - 1) // KEYS
    VALUE_TILES: tl.constexpr = (V_DIM + VALUES - 1) // VALUES
    key_tile, value_tile = program // VALUE_TILES % KEY_TILES, program % VALUE_TILES
    head = program // (VALUE_TILES * KEY_TILES) % heads
    sequence = program // (VALUE_TILES * KEY_TILES) // heads
    if offsets is None:
        batch, out_batch = sequence, key_tile * sequences + sequence
        begin, end = 0 * tokens, tokens
        first_chunk = sequence * tl.cdiv(tokens, CHUNK)
    else:
        batch, out_batch = 0 * sequence, key_tile
        begin, end = packed_rows(offsets, sequence, sequences)
        first_chunk = begin // CHUNK + sequence  # as `bounds.locate` counts them
    exists = sequence < sequences
    owned_end, first_key = tl.where(exists, end, tokens), key_tile * KEYS
    first_value = value_tile * VALUES
    return Job(
        sequence,
        exists,
        batch,
        out_batch,
        head,
        first_key,
        first_value,
        begin,
        end,
        owned_end,
        first_chunk,
    )


@triton.jit
def chunk_of_program(
    limits: Limits, sequences: tl.tensor, tokens: tl.tensor, heads: tl.tensor, CHUNK: tl.constexpr
) -> tuple[Rows, Rows, tl.tensor]:
    """Its tokens; its one row in a tensor that has one for each chunk; and whether it is empty."""
    number, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    span, first, own_end = locate(number, limits, sequences, tokens, tokens, 0, 0, CHUNK, False)
    token, only = first + tl.arange(0, CHUNK), tl.arange(0, 1)
    chunk = Rows(span.batch, token, head, token < span.q_end, token < own_end)
    return chunk, Rows(number, only, head, only == 0, only == 0), first >= own_end


@triton.jit
def shared_by(rows: Rows, GROUP: tl.constexpr) -> Rows:
    """The same tokens in q and k, which have one head for each GROUP of v's."""
    return Rows(rows.batch, rows.index, rows.head // GROUP, rows.live, rows.owned)


# Where Triton sees no order, 3.6 gives neighbouring threads the first axis, and later releases the
# last. That must be the channels', or each thread would read from a row of its own.
_ROW_AXIS = tl.constexpr(1 if triton_version() < (3, 7) else 0)


@triton.jit
def _turned(tile: tl.tensor) -> tl.tensor:
    return tl.trans(tile) if _ROW_AXIS else tile


@triton.jit
def _listed_cells(
    view: View, rows: Rows, used: tl.tensor, channels: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their pointers and their mask, `_turned`."""
    # This zero keeps the rows' pointers inside a loop over channels. Outside, they would spill.
    index = rows.index + (tl.min(channels) >> 30)
    starts = tl.expand_dims(row_pointers(view, rows.batch, index, rows.head), 1 - _ROW_AXIS)
    mask = tl.expand_dims(channels < DIM, _ROW_AXIS) & tl.expand_dims(used, 1 - _ROW_AXIS)
    return tl.expand_dims(offset(channels, view.dim), _ROW_AXIS) + starts, mask


@triton.jit
def load(
    view: View, rows: Rows, channels: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
    LISTED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """`channels` is the list, or else the first."""
    if LISTED:
        cells, mask = _listed_cells(view, rows, rows.live, channels, DIM)
        return _turned(tl.load(cells, mask, 0.0))
    else:
        starts = row_pointers(view, rows.batch, rows.index, rows.head)
        return load_block(view, starts, rows.live, channels, DIM, WIDTH)


@triton.jit
def store(
    view: View, rows: Rows, channels: tl.tensor, tile: tl.tensor, DIM: tl.constexpr,
    LISTED: tl.constexpr = False,
) -> None:  # fmt: skip
    if LISTED:
        cells, mask = _listed_cells(view, rows, rows.owned, channels, DIM)
        tl.store(cells, _turned(tile.to(view.base.dtype.element_ty)), mask)
    else:
        starts = row_pointers(view, rows.batch, rows.index, rows.head)
        store_block(view, starts, rows.owned, channels, tile, DIM)

"""Addressing: every tensor is read through its strides, with 64-bit offsets."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    """A [B, T, H, D] tensor and its strides.

    Triton notices only strides that are multiples of 16, and otherwise moves one element at a time.
    So for other head sizes, `aligned` is (1.0,) if rows are as well aligned as a dense tensor's.
    A tuple's length is the one constant that Triton 3.6 keeps at any depth of nesting. Its member
    is a float because that release tells tuples apart only by their members' types: with one more
    int, it would take a View for a SlotView and mix up their strides. A bool fails its interpreter.
    """

    base: Any
    batch: int
    token: int
    head: int
    dim: int
    aligned: tuple[float, ...] = ()


class SlotView(NamedTuple):
    """A [B, T, L, H, D] tensor and its strides."""

    base: Any
    batch: int
    token: int
    slot: int
    head: int
    dim: int
    aligned: tuple[float, ...] = ()


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64) * stride


@triton.jit
def row_pointers(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = view.base + offset(batch, view.batch)
    return start + (offset(token, view.token) + offset(head, view.head))


@triton.constexpr_function
def padded(dim: int) -> int:
    """The tile width for a head size: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar one, which Triton 3.9's interpreter makes an integer."""
    return (mask & condition) != 0


@triton.constexpr_function
def _dense_alignment(dim: int, dtype: tl.dtype) -> int:
    size = dim * dtype.primitive_bitwidth // 8
    return min(16, size & -size)


@triton.jit
def cells_of(view: View, rows: tl.tensor, columns: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    cells = rows[:, None] + offset(columns, view.dim)
    if len(view.aligned):
        cells = tl.multiple_of(cells, [1, _dense_alignment(DIM, view.base.dtype.element_ty)])
    return cells


@triton.jit
def _cells(
    view: View,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    columns = first + tl.arange(0, WIDTH)[None, :]
    mask = live[:, None]
    if DIM // WIDTH * WIDTH != DIM:
        mask = mask & (columns < DIM)
    return cells_of(view, rows, columns, DIM), mask


@triton.jit
def load_block(
    view: View,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads WIDTH columns of the rows at these pointers, from a multiple of WIDTH below DIM.

    Rows that are not live and columns past DIM are never read, and give zeros.
    """
    cells, mask = _cells(view, rows, live, first, DIM, WIDTH)
    return tl.load(cells, mask=mask, other=0.0)


@triton.jit
def store_block(
    view: View,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    cells, mask = _cells(view, rows, live, first, DIM, tile.shape[1])
    tl.store(cells, tile.to(view.base.dtype.element_ty), mask=mask)


@triton.jit
def load_tile(view: View, rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return load_block(view, rows, live, 0, DIM, padded(DIM))


@triton.jit
def store_tile(
    view: View, rows: tl.tensor, live: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    store_block(view, rows, live, 0, tile, DIM)


@triton.jit
def lse_index(
    batch: tl.tensor, token: tl.tensor, head: tl.tensor, tokens: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Indexes a contiguous [B, H, T] tensor.

    Its strides are not passed in, because Triton would compile anew as T changes their alignment.
    """
    return (offset(batch, heads) + head) * tokens + token

"""What the Gluon kernels share: Hopper's bulk copies (TMA), under names that every Triton has."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

Described: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)
FAR = gl.constexpr(2**30)  # rows in a descriptor: see `_ragged`
UNIT = gl.constexpr(8)  # elements in 16 bytes


class Rows(NamedTuple):
    """What `described` returns. A kernel takes them apart, as Triton nests no descriptors."""

    tiles: Described
    sample: gl.tensor  # the batch stride, in units


class Slots(NamedTuple):
    """`Rows` whose tiles hold several slots of one head."""

    tiles: Described
    sample: gl.tensor
    head: gl.tensor


@gluon.jit
def buffers(like: Described, COUNT: gl.constexpr) -> Shared:
    shape: gl.constexpr = [COUNT] + like.block_type.shape  # noqa: RUF005 (Gluon cannot unpack)
    return gl.allocate_shared_memory(like.dtype, shape, like.layout)


@gluon.jit
def flat(tile: Shared) -> Shared:
    """A tile of [1, 1, heads, rows, width] as [heads x rows, width]."""
    return tile.reshape([tile.shape[2] * tile.shape[3], tile.shape[4]])


@gluon.jit
def corner(
    rows: Rows, batch: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor,
    column: gl.tensor = 0,
) -> gl.tuple:  # fmt: skip
    """Of the tile from `token`. From `end` on, a copy reads zeros or writes nothing."""
    last = batch * rows.sample + end * (rows.tiles.strides[3].to(gl.uint64) // UNIT).to(gl.int32)
    return gl.to_tensor(FAR), last, head, FAR - end + gl.minimum(token, end), gl.to_tensor(column)


@gluon.jit
def slot_corner(
    slots: Slots, batch: gl.tensor, head: gl.tensor, slot: gl.tensor, token: gl.tensor,
    end: gl.tensor,
) -> gl.tuple:  # fmt: skip
    rows = Rows(slots.tiles, batch * slots.sample + head * slots.head)
    return corner(rows, 1, slot, token, end)


@builtin
def add_out(target: Described, corner: Any, source: Shared, _semantic: Any = None) -> None:
    """`tma.async_atomic_add`, which came only with Triton 3.8."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, target.handle, corner, source.handle)


def _ragged(
    tensor: Tensor, size: int, strides: list[int], block: tuple[int, ...]
) -> TensorDescriptor:
    """This is the trick of `triton.tools.ragged_tma`, with one more axis, of this `size`.

    A copy checks only each axis's fixed size. So a sequence's rows are put last on an axis of FAR
    rows. An axis before it moves on to the sequence's end, and another FAR rows back: strides
    cannot be negative, but addresses wrap around at 64 bits.
    """
    (token, across), far = strides, FAR.value
    shape = [far + 1, 2**31 - 1, size, far, tensor.shape[-1]]
    strides = [2**64 // far - token, UNIT.value, across, token, 1]
    return TensorDescriptor(tensor, shape, strides, [1, 1, *block], LAYOUT)


def described(tensor: Tensor, heads: int, tokens: int, width: int) -> Rows:
    """Tiles of a [B, T, H, D] or [T, H, D] tensor, which can stop at any sequence's end."""
    batch, *strides, _ = (0, *tensor.stride())[-4:]
    tiles = _ragged(tensor, tensor.shape[-2], strides, (heads, tokens, width))
    return Rows(tiles, batch // UNIT.value)


def described_slots(tensor: Tensor, live: int, slots: int, tokens: int, width: int) -> Slots:
    batch, *strides, head, _ = tensor.stride()
    tiles = _ragged(tensor, live, strides, (slots, tokens, width))
    return Slots(tiles, batch // UNIT.value, head // UNIT.value)


def unswizzled(tensor: Tensor, *block: int) -> TensorDescriptor:
    """Plain tiles of a float32 tensor."""
    layout = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=len(block))
    return TensorDescriptor(tensor, [*tensor.shape], [*tensor.stride()], [*block], layout)

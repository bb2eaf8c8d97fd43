"""What the Gluon kernels share: Hopper's bulk copies (TMA), under names that every Triton has."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

Described: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)


@gluon.jit
def buffers(like: Described, COUNT: gl.constexpr) -> Shared:
    shape: gl.constexpr = [COUNT] + like.block_type.shape  # noqa: RUF005 (Gluon cannot unpack)
    return gl.allocate_shared_memory(like.dtype, shape, like.layout)


@gluon.jit
def flat(tile: Shared) -> Shared:
    """A tile of [1, 1, heads, rows, width] as [heads x rows, width]."""
    return tile.reshape([tile.shape[2] * tile.shape[3], tile.shape[4]])

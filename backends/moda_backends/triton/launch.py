"""What every launcher shares: tensors as kernel arguments, and the launch itself."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.protocol import HSTUCall, MoDACall
from moda_backends.triton.kernels.memory import Rows, Slots
from moda_backends.triton.replay import start
from moda_backends.triton.tiles import Tiles

AnyCall = MoDACall | HSTUCall


def rows(tensor: Tensor) -> Rows:
    """[B, T, H, D], or [T, H, D] as a batch of one."""
    return Rows(tensor, *(0, *tensor.stride())[-4:])


def slots(tensor: Tensor | None) -> Slots | None:
    return None if tensor is None else Slots(tensor, *tensor.stride())


def dense(tensor: Tensor | None) -> Tensor | None:
    """For the small tensors that kernels index without strides."""
    return None if tensor is None else tensor.contiguous()


def partials(result: Tensor, parts: int) -> Tensor:
    """Where `parts` programs write their shares of a result."""
    if parts == 1:
        return result
    return result.new_empty((parts * result.shape[0], *result.shape[1:]), dtype=torch.float32)


def sequence_count(call: MoDACall) -> int:
    return 0 if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def typical_keys(call: MoDACall) -> int:
    """The length of a causal sequence whose queries have as much to do as this call's."""
    return min(call.k.shape[1] // max(sequence_count(call), 1), 2 * sum(call.reach))


def head_size(call: AnyCall) -> int:
    return max(call.q.shape[-1], call.v.shape[-1])


def precision(dtype: torch.dtype, head_size: int) -> str | None:
    """float32 products follow PyTorch's matmul setting; Triton alone would round to TF32."""
    if dtype != torch.float32:
        return None
    if torch.version.hip:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    # Three TF32 products give fp32's accuracy on the tensor cores, in twice the shared memory.
    return "tf32x3" if head_size <= 128 else "ieee"


def launch(
    kernel: Any, programs: int, tiles: Tiles, call: AnyCall, *args: Any, **constants: Any
) -> None:
    if tiles.registers:
        constants["maxnreg"] = tiles.registers
    start(
        kernel,
        programs,
        *args,
        scale=call.scale,
        DIM=call.q.shape[-1],
        V_DIM=call.v.shape[-1],
        PRECISION=precision(call.q.dtype, head_size(call)),
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **constants,
    )

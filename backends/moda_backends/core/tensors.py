"""Small helpers for tensors and their sizes."""

from typing import Any

import torch
from torch import Tensor

# Logits in a chunk of plain PyTorch: a CPU wants them in its cache, a GPU wants few launches.
CPU_LOGITS = 2**22
GPU_LOGITS = 2**26


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums of this dtype are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_capturing(x: Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph, so that nothing can wait for it."""
    if not x.is_cuda or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_current_stream_capturing()


def valid_offsets(offsets: Tensor, total: int) -> Tensor:
    """Forces offsets to start at 0, never fall and stay within `total`, without reading them."""
    return torch.nn.functional.pad(offsets[1:].clamp(0, total).cummax(0).values, (1, 0))


def hang(state: object, on: Tensor) -> Tensor:
    """Views and aliases of the tensor share the state; copies do not."""
    on.untyped_storage().moda_state = state  # type: ignore[attr-defined]
    return on


def hung_on(tensor: Tensor) -> Any:
    return getattr(tensor.untyped_storage(), "moda_state", None)

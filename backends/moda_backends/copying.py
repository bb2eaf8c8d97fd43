"""Copies rows between strided tensors at the speed of a dense copy."""

import math

import torch
from torch import Tensor

_WORD = torch.int64


def _in_whole_words(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    step = math.gcd(*outer, tensor.shape[-1], int(tensor.storage_offset()))
    return inner == 1 and (step * tensor.itemsize | tensor.data_ptr()) % _WORD.itemsize == 0


def copy_rows(target: Tensor, source: Tensor) -> None:
    """For tensors of one shape and dtype. PyTorch moves strided ones an element at a time."""
    if _in_whole_words(target) and _in_whole_words(source):
        target, source = target.view(_WORD), source.view(_WORD)
    target.copy_(source)

"""Lets a program write later slots of a depth buffer between a call's forward and its backward.

Autograd refuses any write to a saved tensor, though only the live slots matter. So a buffer with
spare slots is saved out of its sight, and if it was written to, the backward first checks that the
forward still gives the same bits. This is for eager mode only: elsewhere autograd's refusal stands.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.core.tensors import is_capturing
from moda_backends.core.wiring import Backprop
from moda_backends.moda.call import MoDACall

_CHANGED = (
    "moda_dispatch: the first current_depth slots of depth_k or depth_v were overwritten between "
    "the forward and the backward. Use a fresh depth buffer for each forward pass."
)
_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Versions = list[tuple[Tensor, int]]


def _watcher(tensor: Tensor) -> Tensor:
    """An empty tensor that shares this one's version counter, and so keeps no memory alive."""
    watcher = tensor.detach()
    watcher.data = tensor.new_empty(0)
    return watcher


def unwatch(call: MoDACall) -> tuple[MoDACall, Versions]:
    """Returns the call to save for the backward, and the versions that autograd will not check."""
    keys, values = call.depth_k, call.depth_v
    if keys is None or values is None:
        return call, []
    if call.current_depth == keys.shape[2] or keys.is_inference() or values.is_inference():
        return call, []
    versions = [(_watcher(x), private.version(x)) for x in (keys, values)]
    return call._replace(depth_k=keys.data, depth_v=values.data), versions


def verified(
    versions: Versions, call: MoDACall, backprop: Backprop, forward: Callable[..., Any]
) -> Backprop:
    """It waits for a GPU, since an assertion there would end the process's use of it."""
    if all(private.version(x) == version for x, version in versions) or not call.current_depth:
        return backprop
    results = *backprop.results[:2], *forward(call)[:2]
    bits = [x.view(_SAME_SIZE_INTEGER[x.itemsize]) for x in results]
    same = (bits[0] == bits[2]).all() & (bits[1] == bits[3]).all()
    if is_capturing(same):  # A replay cannot raise.
        dout, *rest = backprop.dresults
        return backprop._replace(dresults=(dout.where(same, math.nan), *rest))
    if not same.is_meta and not same:
        raise RuntimeError(_CHANGED)
    return backprop

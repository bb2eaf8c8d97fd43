"""Keeps handles away from saved-tensor hooks, such as those that offload activations.

A hook would copy a handle, and the copy would have no slots. Checkpoints and compiled graphs save
handles too, so it is not enough for our operators to hide theirs. Instead, whenever a handle is
made the hooks in force are wrapped, until the user's `with` block takes the wrappers off again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from moda_backends.core import private
from moda_backends.core.tensors import hung_on


class _Kept(NamedTuple):
    handle: Tensor


class _Hooks(NamedTuple):
    users_pack: Callable[[Tensor], Any]
    users_unpack: Callable[[Any], Tensor]

    def pack(self, x: Tensor) -> Any:
        is_handle = type(x) is Tensor and x.layout is torch.strided and hung_on(x) is not None
        return _Kept(x.detach()) if is_handle else self.users_pack(x)

    def unpack(self, saved: Any) -> Tensor:
        return saved.handle if isinstance(saved, _Kept) else self.users_unpack(saved)


def wrap_hooks() -> None:
    if (hooks := private.top_saved_tensor_hooks(True)) is None:
        return
    pack, unpack = hooks
    saved_tensors_hooks(pack, unpack).__exit__()
    wrap_hooks()  # those that were entered before them
    # A checkpoint copies nothing, and a compiler puts hooks that are graphs inside its own.
    is_harmless = getattr(pack, "__module__", None) in (__name__, "torch.utils.checkpoint")
    if not is_harmless and not isinstance(pack, torch.fx.GraphModule):
        pack, unpack = _Hooks(pack, unpack).pack, _Hooks(pack, unpack).unpack
    saved_tensors_hooks(pack, unpack).__enter__()

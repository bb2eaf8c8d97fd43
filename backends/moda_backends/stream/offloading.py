"""Keeps handles and tickets away from saved-tensor hooks, such as those that offload activations.

A hook would copy one, and the copy would not have what hangs on the original. Nor can we just save
them out of its sight, since checkpoints and compiled graphs save them too. So whenever one is made,
the hooks in force are wrapped, until the user's `with` block takes the wrappers off again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import private
from moda_backends.stream import store
from moda_backends.stream.attention import Reading, Visit


class _Kept(NamedTuple):
    tensor: Tensor


class _Ticket(NamedTuple):
    """A `Visit` whose activations have been through the user's hook. The slots stay."""

    blank: Tensor
    visit: Visit
    packed: dict[str, Any]


class _Hooks(NamedTuple):
    users_pack: Callable[[Tensor], Any]
    users_unpack: Callable[[Any], Tensor]

    def pack(self, tensor: Tensor) -> Any:
        is_candidate = type(tensor) is Tensor and tensor.layout is torch.strided
        state = store.hung_on(tensor) if is_candidate and tensor.ndim in (0, 6) else None
        if state is None:
            return self.users_pack(tensor)
        if not isinstance(state, Visit):
            return _Kept(tensor.detach())
        reading = state.reading
        held = {name: x for name in ("q", "own") if (x := getattr(reading, name)) is not None}
        packed = {name: self.users_pack(x) for name, x in held.items()}
        return _Ticket(tensor.new_empty(0), Visit(state.memory, Reading(reading.slots)), packed)

    def unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _Kept):
            return saved.tensor
        if not isinstance(saved, _Ticket):
            return self.users_unpack(saved)
        held: Any = {name: self.users_unpack(x) for name, x in saved.packed.items()}
        memory, reading = saved.visit
        return store.hang(Visit(memory, reading._replace(**held)), saved.blank.new_empty(()))


def _needs_wrapping(pack: Any) -> bool:
    """A checkpoint makes them again. A compiler puts hooks that are graphs inside its own."""
    if getattr(pack, "__module__", None) in (__name__, "torch.utils.checkpoint"):
        return False
    return not isinstance(pack, torch.fx.GraphModule)


def wrap_hooks() -> None:
    taken = []
    while (hooks := private.top_saved_tensor_hooks(True)) is not None:
        taken.append(hooks)
        private.pop_saved_tensor_hooks()
    for pack, unpack in reversed(taken):
        if _needs_wrapping(pack):
            wrapped = _Hooks(pack, unpack)
            pack, unpack = wrapped.pack, wrapped.unpack
        private.push_saved_tensor_hooks(pack, unpack)

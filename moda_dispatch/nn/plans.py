"""Validates a call, and chooses its backend, once for each stream.

The layers that share a stream mostly make the same call on other tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import autocast
from moda_backends.moda.call import MoDABackend, MoDACall
from moda_backends.stream import store

Checked = tuple[MoDACall, MoDABackend]


class _Plan(NamedTuple):
    facts: list[Any]  # all that validation and the backends' objections read
    call: MoDACall  # without its tensors
    backend: MoDABackend


def planned(
    check: Callable[..., Checked | None], stream: Any, q: Tensor, k: Tensor, v: Tensor,
    backend: str, options: dict[str, Any], *others: Tensor,
) -> Checked | None:  # fmt: skip
    """What `check` returns for the rest of these arguments."""
    is_real = not torch.compiler.is_compiling() and type(stream) is Tensor and stream.ndim == 6
    if not is_real or not isinstance(slots := store.hung_on(stream), store.Slots):
        return check(stream, q, k, v, backend, options, *others)
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v}
    facts: list[Any] = [check, backend, autocast.dtype(slots.buffer.device)]
    for name, value in options.items():
        if value is None:
            pass
        elif isinstance(value, Tensor):
            tensors[name] = value
        else:
            facts += name, type(value), value
    facts += torch.is_grad_enabled(), *tensors
    for x in (*tensors.values(), *others):
        facts += x.shape, x.dtype, x.device, x.layout, x.requires_grad
    for plan in slots.buffer.plans:
        if plan.facts == facts:
            return plan.call._replace(**tensors), plan.backend

    if (checked := check(stream, q, k, v, backend, options, *others)) is not None:
        call, chosen = checked
        # Validation also casts tensors and repairs offsets, which cannot be skipped.
        if all(getattr(call, name, None) is x for name, x in tensors.items()):
            blank: Any = dict.fromkeys(tensors)
            slots.buffer.plans.append(_Plan(facts, call._replace(**blank), chosen))
    return checked

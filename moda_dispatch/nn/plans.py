"""Validates a call, and chooses its backend, once for all of a stream's layers that repeat it.

Where the host is the limit, as in eager decoding, that spares a fifth of an attention's time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import autocast
from moda_backends.moda.call import MoDABackend, MoDACall
from moda_backends.stream import handles
from moda_dispatch import moda


class _Plan(NamedTuple):
    facts: list[Any]  # all that validation and our backends' objections read
    call: MoDACall | None  # without its tensors; None if validation casts or repairs any
    backend: MoDABackend


def planned(
    stream: Tensor, request: str, given: dict[str, Any], check: Callable[..., MoDACall],
    choose: Callable[[Tensor, MoDACall, str], MoDABackend],
) -> tuple[MoDACall, MoDABackend]:  # fmt: skip
    """Returns `check(**given)`, and its backend. The stream is a handle that has slots."""
    is_real = not torch.compiler.is_compiling() and type(stream) is Tensor and not stream.is_meta
    if not is_real or moda.REGISTRY.added:  # A user's backend may depend on anything.
        return (call := check(**given)), choose(stream, call, request)
    facts = [*map(type, given.values()), *moda.settings(request), autocast.dtype(stream.device)]
    facts += torch.is_grad_enabled(), given.get("cu_seqlens_k") is given.get("cu_seqlens_q")
    tensors = {}
    for name, x in given.items():
        if x is None:
            continue
        if isinstance(x, Tensor):
            tensors[name] = x
            x = x.shape, x.dtype, x.device, x.layout, x.requires_grad
        facts.append(x)
    plans = handles.slots_of(stream).buffer.plans
    for plan in plans:
        if plan.facts == facts:
            call = check(**given) if plan.call is None else plan.call._replace(**tensors)
            return call, plan.backend
    backend = choose(stream, call := check(**given), request)
    is_unchanged = all(getattr(call, name) is x for name, x in tensors.items())
    blank: Any = dict.fromkeys(tensors)
    plans.append(_Plan(facts, call._replace(**blank) if is_unchanged else None, backend))
    return call, backend

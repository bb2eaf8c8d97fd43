"""A layer's step of generation, which is bound by the host.

The layers of one step mostly make the same call on other tensors. So it is validated, and given a
backend, once for each stream.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import autocast
from moda_backends.moda.call import MoDACall, Passes
from moda_backends.stream import operators, store
from moda_backends.stream.call import UNCHANGED, Source
from moda_dispatch.nn.stream import DepthStream, checked_step


class _Plan(NamedTuple):
    facts: list[Any]  # all that validation and the backends' objections read
    call: MoDACall  # without its tensors
    passes: Passes


def attend_then_append(
    stream: Tensor, q: Tensor, k: Tensor, v: Tensor, slot: tuple[Tensor, Tensor], backend: str,
    **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`attend`, then `append` of another k and v, such as a cache's newest."""
    is_inference = not torch.compiler.is_compiling() and not torch.is_grad_enabled()
    if is_inference and (step := _planned(stream, q, k, v, slot, backend, options)):
        if result := operators.step(stream, *step):
            return result if options["cu_seqlens"] is None else (result[0].squeeze(0), result[1])
    out, stream = DepthStream.attend(stream, q, k, v, backend=backend, **options)
    return out, DepthStream.append(stream, *slot)


def _planned(
    stream: Any, q: Tensor, k: Tensor, v: Tensor, slot: tuple[Tensor, Tensor], backend: str,
    options: dict[str, Any],
) -> tuple[Passes, MoDACall, Source] | None:  # fmt: skip
    slots = store.hung_on(stream) if type(stream) is Tensor else None
    if not isinstance(slots, store.Slots):
        return checked_step(stream, q, k, v, slot, backend, options)
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v}
    facts: list[Any] = [backend, autocast.dtype(slots.buffer.device)]
    for name, value in options.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif value is not None:
            facts += name, type(value), value
    facts += tensors
    facts += [(x.shape, x.dtype, x.device, x.layout) for x in (*tensors.values(), *slot)]
    for plan in slots.buffer.plans:
        if plan.facts == facts:
            return plan.passes, plan.call._replace(**tensors), Source(*slot, UNCHANGED)

    if (step := checked_step(stream, q, k, v, slot, backend, options)) is not None:
        passes, call, source = step
        # Validation also casts tensors and repairs offsets, which cannot be skipped.
        is_as_given = all(getattr(call, name, None) is x for name, x in tensors.items())
        if is_as_given and source.k is slot[0] and source.v is slot[1]:
            blank: Any = dict.fromkeys(tensors)
            slots.buffer.plans.append(_Plan(facts, call._replace(**blank), passes))
    return step

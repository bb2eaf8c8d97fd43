"""Measures how much of a model's attention goes to depth."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moda_backends.core import private
from moda_backends.core.callers import first_arguments
from moda_backends.moda.call import MoDACall
from moda_dispatch import arguments, checks, moda


class _Recording(NamedTuple):
    thread: int
    modules: set[nn.Module]
    per_slot: bool
    shares: list[Tensor]


_OPEN: dict[object, _Recording] = {}  # Oldest first. Those of several threads end in any order.
_UNCOMPILED, _LOCK = contextlib.ExitStack(), threading.Lock()


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and bool(_OPEN) and not private.in_backward()


def _watching() -> _Recording | None:
    """The newest recording of a module that is running, among this thread's if it has any."""
    running = [x for x in first_arguments("forward", "self") if isinstance(x, nn.Module)]
    with _LOCK:
        found = [x for x in _OPEN.values() if not running or not x.modules.isdisjoint(running)]
    own = [each for each in found if each.thread == threading.get_ident()]
    return (own or found)[-1] if found else None


def _lse(call: MoDACall) -> Tensor:
    call = call._replace(return_lse=True, needs_grad=False, depth_gate=None, dropout_p=None)
    return moda.REGISTRY.select(call, "auto").run(call)[1]  # type: ignore[no-any-return]


def observe(call: MoDACall, is_packed: bool) -> None:
    if (recording := _watching()) is None:
        return
    shares = call.q.new_zeros((*call.q.shape[:3], 0), dtype=call.lse_dtype)
    if call.depth_k is not None and call.depth_v is not None:
        if call.partial_lse is None:
            lses = [_lse(call._replace(depth_k=None, depth_v=None, current_depth=0))]
        else:
            lses = [call.partial_lse.nan_to_num(posinf=-math.inf, neginf=-math.inf)]
        options = {name: getattr(call, name) for name in ("scale", "depth_bias", "softcap")}
        step = 1 if recording.per_slot else call.current_depth
        for slots in zip(call.depth_k.split(step, 2), call.depth_v.split(step, 2), strict=True):
            alone = checks.depth_call(call.q, *slots, **options)
            lses.append(_lse(alone._replace(depth_chunk=call.depth_chunk)))
        shares = torch.stack(lses, -1).transpose(1, 2).softmax(-1)[..., 1:]
        shares = shares if call.depth_gate is None else shares * call.depth_gate[:, None]
    shares = shares if recording.per_slot else shares.sum(-1)
    recording.shares.append(shares[0] if is_packed else shares)


_observe = observe  # Pickles that release 0.1.0 made during a recording need this name to load.


@contextlib.contextmanager
def record_depth_share(model: nn.Module, *, per_slot: bool = False) -> Iterator[list[Tensor]]:
    """Yields a list that gains a tensor each time that a layer of the model attends with a stream.

    Each is [B, T, Hq], or [total, Hq] if packed: the weight on all the slots, after any gate.
    A thread that opens its own recording keeps its calls out of the other threads' lists.
    Compiled code runs uncompiled meanwhile.

    Args:
        per_slot: adds a last axis, with the weight on each slot that the layer saw.
    """
    key, per_slot = object(), arguments.flag("per_slot", per_slot)
    recording = _Recording(threading.get_ident(), set(model.modules()), per_slot, [])
    with _LOCK:
        if not _OPEN and "torch._dynamo" in sys.modules:
            _UNCOMPILED.enter_context(torch.compiler.set_stance("force_eager"))
        _OPEN[key] = recording
    try:
        yield recording.shares
    finally:
        with _LOCK:
            del _OPEN[key]
            if not _OPEN:
                _UNCOMPILED.close()

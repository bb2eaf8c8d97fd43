"""The registry of backends, and the choice among them."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from moda_backends.core import private
from moda_backends.core.backend import Backend

ENVIRONMENT_VARIABLE = "MODA_BACKEND"
AUTO = "auto"
FALLBACK = "torch"
_KNOWN_NAMES: set[str] = set()  # of every operator's backends


class BackendUnavailable(RuntimeError):
    """The call is valid, but no backend that was asked for can run it."""


@dataclass(frozen=True)
class Explanation:
    """The backend that a call would use, None if it would raise, and each backend's objections.

    `estimates` has the microseconds by which `auto` compares those that can run it.
    """

    chosen: str | None
    objections: dict[str, list[str]]
    estimates: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        width = max(map(len, self.objections))
        lines = [f"chosen: {self.chosen or 'none of the requested backends can run this call'}"]
        for name, reasons in self.objections.items():
            time = (
                f", in about {self.estimates[name] / 1e3:.3g} ms" if name in self.estimates else ""
            )
            lines.append(f"  {name:<{width}}  {'; '.join(reasons) or 'can run'}{time}")
        return "\n".join(lines)


@dataclass
class Registry:
    """One operator's backends.

    `estimates(call)` has the built-in kernels that `auto` may take, with their times, or with inf
    if those are unknown. The first wins a tie.
    """

    backends: dict[str, Backend[Any, Any]]
    estimates: Callable[[Any], dict[str, float]]
    added: list[str] = field(default_factory=list)
    warned: bool = False

    def __post_init__(self) -> None:
        _KNOWN_NAMES.update(self.backends)

    def add(self, backend: Backend[Any, Any]) -> None:
        name = backend.name
        if not isinstance(name, str) or name == AUTO or _names(name) != [name]:
            raise ValueError(
                f"backend.name must be lower case, have no comma or space and not be {AUTO!r}, "
                f"got {name!r}"
            )
        if isinstance(backend.supports, str) or not isinstance(backend.supports, Collection):
            raise TypeError(f"backend.supports must be a tuple of names, got {backend.supports!r}")
        if backend.estimate is not None and not callable(backend.estimate):
            raise TypeError(f"backend.estimate must be a function, got {backend.estimate!r}")
        if name in self.backends:
            raise ValueError(f"a backend named {name!r} is already registered")
        self.backends[name] = backend
        self.added.append(name)
        _KNOWN_NAMES.add(name)

    def requested(self, request: str) -> list[str]:
        """The names that a `backend=` argument stands for, in order."""
        if not isinstance(request, str):
            raise TypeError(f"backend must be a str, got {type(request).__name__}")
        if request == AUTO and not os.environ.get(ENVIRONMENT_VARIABLE):
            return [AUTO]
        source, names = "backend", _names(request)
        if names == [AUTO]:
            request = os.environ.get(ENVIRONMENT_VARIABLE, "")
            source, names = ENVIRONMENT_VARIABLE, _names(request) or [AUTO]
            # One list serves every operator, and each takes the names that it has.
            names = [x for x in names if x in self.backends or x not in _KNOWN_NAMES] or names
        if not names or any(name != AUTO and name not in self.backends for name in names):
            valid = ", ".join([AUTO, *self.backends])
            raise ValueError(f"{source} must name one or more of {valid}; got {request!r}")
        return names

    def _candidates(self, call: Any) -> dict[str, float]:
        times = self.estimates(call)
        for name in self.added:
            times[name] = _own_estimate(self.backends[name], call)
        times[FALLBACK] = math.inf
        return times

    def _choose(
        self, call: Any, requested: list[str], timed: Any
    ) -> tuple[str | None, dict[str, list[str]]]:
        """Returns the first backend with no objection, and the objections of those before it."""
        passed_over: dict[str, list[str]] = {}
        for entry in requested:
            times = self._candidates(timed) if entry == AUTO else {entry: math.inf}
            while times:
                del times[name := _fastest(times)]
                reasons = _objections(self.backends[name], call)
                if not reasons:
                    return name, passed_over
                passed_over[name] = reasons
        return None, passed_over

    def select(self, call: Any, request: str, timed: Any = None) -> Backend[Any, Any]:
        """`timed` is a call whose estimates should rank the backends in place of this one's."""
        refuse_jit_trace()
        requested = self.requested(request)
        name, passed_over = self._choose(call, requested, call if timed is None else timed)
        if name is None:
            raise BackendUnavailable(f"no requested backend can run this call:{_list(passed_over)}")
        if name == FALLBACK and FALLBACK not in requested and not (call.q.is_cpu or call.q.is_meta):
            self._warn_of_fallback(passed_over or {"triton": ["needs an NVIDIA or AMD GPU"]})
        return self.backends[name]

    def _warn_of_fallback(self, passed_over: dict[str, list[str]]) -> None:
        # A warning would break the graph.
        if not torch.compiler.is_compiling() and not self.warned:
            self.warned = True
            message = f"using the slow {FALLBACK!r} backend on a GPU, because:{_list(passed_over)}"
            warnings.warn(f"moda_dispatch: {message}", RuntimeWarning, stacklevel=5)

    def explain(self, call: Any, request: str) -> Explanation:
        chosen, _ = self._choose(call, self.requested(request), call)
        objections = {name: _objections(each, call) for name, each in self.backends.items()}
        times = self._candidates(call).items()
        estimates = {name: x for name, x in times if x < math.inf and not objections[name]}
        return Explanation(chosen, objections, estimates)


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise NotImplementedError("torch.jit.trace cannot record our attention: use torch.export")


def triton_on_a_gpu(call: Any) -> dict[str, float]:
    """For an operator whose only kernels are ours."""
    return {"triton": math.inf} if call.q.is_cuda else {}


def _fastest(times: dict[str, float]) -> str:
    """The compiler cannot trace `min` with a key over sizes that vary."""
    best, *others = times
    holds: Any = bool
    if torch.compiler.is_compiling():  # where a time may depend on a tensor's values
        from torch.fx.experimental.symbolic_shapes import guard_or_false as holds
    for name in others:
        if holds(times[name] < times[best]):
            best = name
    return best


def _own_estimate(backend: Backend[Any, Any], call: Any) -> float:
    if backend.estimate is None or _objections(backend, call):
        return math.inf
    time = backend.estimate(call)
    if (
        not isinstance(time, (float, int, numbers.Real, torch.SymFloat, torch.SymInt))
        or not time >= 0
    ):
        raise ValueError(f"the estimate of {backend.name!r} must be 0 µs or more, got {time!r}")
    return time


@private.constant
def _options(call_type: Any) -> tuple[str, ...]:
    return tuple(getattr(call_type, "newer_options", lambda: call_type._field_defaults)())


def _objections(backend: Backend[Any, Any], call: Any) -> list[str]:
    """A backend cannot object to an option that was added after it was written, so we do."""
    reasons = list(backend.objections(call))
    for option in _options(type(call)):
        if getattr(call, option) is not None and option not in backend.supports:
            reasons.append(f"does not support {option}")
    return reasons


def _names(request: str) -> list[str]:
    return [name for name in "".join(request.lower().split()).split(",") if name]


def _list(objections: dict[str, list[str]]) -> str:
    return "".join(f"\n  {name}: {'; '.join(reasons)}" for name, reasons in objections.items())

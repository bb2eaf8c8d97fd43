"""Repeats a launcher's allocations and launches, without the Python that worked them out.

Choosing tiles, describing tensors and finding the compiled kernel cost the host several times as
much as the launch itself, and depend only on the options and the tensors' metadata.
"""

import contextvars
import functools
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moda_backends.core import private

Function = TypeVar("Function", bound=Callable[..., Any])

CACHED_DEVICES = () if os.environ.get("MODA_LAUNCH_CACHE") == "0" else ("cuda",)
_MOST_KEYS = 1024
_ALIGNMENT = 16  # what Triton compiles anew for
_HIP_RANGE = 2**31 - 1  # On AMD it also does for memory of more bytes than this.
_METADATA = ("__get__", "stride", "numel", "data_ptr", "__len__", "untyped_storage")
_ALLOCATORS = (Tensor.new_empty, torch.empty_like)
_SEEN_ONCE, _UNREPEATABLE = object(), object()
_caches: list[dict[Any, Any]] = []
# From a recording's tensors, or their addresses, makes a value that has them in their places.
_Template = Callable[[list[Any]], Any]


@functools.lru_cache(_MOST_KEYS)
def _filler(expression: str) -> Callable[[list[Any], list[Any]], Any]:
    """Compiled, since walking the nested arguments at each repeat would outlast the launch."""
    filler: Callable[[list[Any], list[Any]], Any] = eval(f"lambda fixed, tensors: {expression}")
    return filler


@functools.cache
def _reader(kinds: tuple[type, ...]) -> Callable[[list[Any]], Any]:
    """From values of these types, their tensors and the facts that a launch depends on."""
    tensors, facts = "", ""
    for place, kind in enumerate(kinds):
        if issubclass(kind, Tensor):
            tensors += f"x[{place}], "
            facts += f"x[{place}].shape, x[{place}].stride(), x[{place}].dtype, "
        elif kind is not type(None):
            facts += f"x[{place}], "
    reader: Callable[[list[Any]], Any] = eval(f"lambda x: ([{tensors}], ({facts}))")
    return reader


class _Address(int):
    data_ptr = int.__int__  # all that a launch asks of a descriptor's tensor


def _moved(kind: type, fields: dict[str, Any], address: int) -> Any:
    """A descriptor for bulk copies, without its constructor's checks, which the key repeats."""
    descriptor: Any = object.__new__(kind)
    descriptor.__dict__ = {**fields, "base": _Address(address)}
    return descriptor


class _Recording(TorchFunctionMode):
    """Tensors are known by their number: first the inputs, then the allocations."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.tensors, self.complete = inputs, True  # While they live, their ids are their own.
        self.numbers = {id(x): number for number, x in enumerate(inputs)}
        self.allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self.launches: list[tuple[Callable[..., None], _Template]] = []
        # Triton 3.8 unloads a kernel that nobody holds, as when two threads both compile it.
        self.kernels: list[Any] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS:
            self.numbers[id(result)] = len(self.tensors)
            self.tensors.append(result)
            self.allocations.append((tuple(result.shape), result.stride(), result.dtype))
        elif func is not Tensor.contiguous or result is not args[0]:
            # Anything but a question about metadata is work that a repeat would leave out.
            self.complete &= func.__name__ in _METADATA and not isinstance(result, Tensor)
        return result

    def template(self, whole: Any) -> _Template:
        fixed: list[Any] = []

        def expression(value: Any) -> str:
            if isinstance(value, Tensor):
                self.complete &= id(value) in self.numbers
                return f"tensors[{self.numbers.get(id(value))}]"
            if type(value).__name__ == "TensorDescriptor":  # Importing it would import Triton.
                fixed.append(functools.partial(_moved, type(value), vars(value) | {"base": None}))
                return f"fixed[{len(fixed) - 1}]({expression(value.base)})"
            if isinstance(value, tuple):
                start, parts = len(fixed), ",".join(map(expression, value))
                if "tensors" in parts:
                    return f"({parts},)"
                del fixed[start:]
            fixed.append(value)
            return f"fixed[{len(fixed) - 1}]"

        return functools.partial(_filler(expression(whole)), fixed)

    def finish(self, results: Any) -> None:
        self.names = tuple(results) if isinstance(results, dict) else None
        self.results = self.template(results if self.names is None else tuple(results.values()))
        del self.tensors, self.numbers

    def repeat(self, tensors: list[Tensor], pointers: list[int], device: torch.device) -> Any:
        for allocation in self.allocations:
            tensors.append(fresh := private.empty_on_gpu(*allocation))
            pointers.append(fresh.data_ptr())
        stream = private.current_cuda_stream(device.index)
        for run, args in self.launches:
            run(stream, *args(pointers))
        results = self.results(tensors)
        return results if self.names is None else dict(zip(self.names, results, strict=True))


_recording = contextvars.ContextVar[_Recording | None]("recording", default=None)
held_back = contextvars.ContextVar[list[Any] | None]("held_back", default=None)  # see `compiling`


def start(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Every launch goes through here, so that a recording misses none.

    Grids are one-dimensional, since CUDA limits the other two axes to 65,535.
    """
    if not programs:
        return
    constants["enable_fp_fusion"] = True  # Triton 3.10 turns it off by default.
    if (waiting := held_back.get()) is not None:
        waiting.append((kernel, programs, args, constants))
        return
    compiled = kernel[(programs,)](*args, **constants)
    if (recording := _recording.get()) is None:
        return
    if compiled is None:  # interpreted
        recording.complete = False
    else:
        named = (constants[name] for name in kernel.arg_names[len(args) :])
        # As PyTorch's compiler calls it, with None for what only Triton's launch hooks need.
        fixed = (compiled.function, compiled.packed_metadata, None, None, None)
        run = functools.partial(compiled.run, programs, 1, 1)
        recording.kernels.append(compiled)
        recording.launches.append((run, recording.template((*fixed, *args, *named))))


def _record(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Any]:
    """Each argument gets a tensor object of its own, in case two are the same only this time."""
    inputs: list[Tensor] = []

    def distinct(value: Any) -> Any:
        if isinstance(value, Tensor):
            inputs.append(value := value.detach())
        return value

    copies = [x._make(map(distinct, x)) if hasattr(x, "_make") else distinct(x) for x in args]
    recording = _Recording(inputs)
    token = _recording.set(recording)
    try:
        with recording:
            results = function(*copies)
    finally:
        _recording.reset(token)
    recording.finish(results)
    return results, recording if recording.complete else _UNREPEATABLE


def cached(function: Function) -> Function:
    """For a launcher with no effect but its kernels'. One that calls PyTorch for more than
    `_ALLOCATORS` runs in full each time; a test checks that no usual call does.

    Its arguments are positional: tensors on one device, hashable values, or NamedTuples of those.
    It returns None, a tensor, or a tuple or dict of them.
    """
    cache: dict[Any, Any] = {}
    _caches.append(cache)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        values: list[Any] = []
        for arg in args:
            values += arg if isinstance(arg, tuple) else (arg,)
        reader = _reader(tuple(map(type, values)))
        tensors, facts = reader(values)
        device = tensors[0].device
        is_nested = _recording.get() is not None or held_back.get() is not None
        if device.type not in CACHED_DEVICES or is_nested:
            return function(*args)
        pointers = [*map(Tensor.data_ptr, tensors)]
        if math.gcd(*pointers) % _ALIGNMENT:
            facts += tuple(pointer % _ALIGNMENT for pointer in pointers)
        if tensors[0].dtype is torch.float32:
            facts += (torch.backends.cuda.matmul.fp32_precision,)
        if torch.version.hip:
            facts += tuple(x.untyped_storage().size() <= _HIP_RANGE for x in tensors)
        key = (device, reader, facts, torch.are_deterministic_algorithms_enabled())
        known = cache.get(key)
        if isinstance(known, _Recording):
            return known.repeat(tensors, pointers, device)
        if known is _SEEN_ONCE:  # Shapes that never return, as in decoding, are not recorded.
            results, cache[key] = _record(function, args)
            return results
        if len(cache) >= _MOST_KEYS:
            cache.clear()
        cache.setdefault(key, _SEEN_ONCE)
        return function(*args)

    return run  # type: ignore[return-value]


def forget() -> None:
    """For tests and benchmarks that change how tiles are chosen."""
    for cache in _caches:
        cache.clear()
    _filler.cache_clear()

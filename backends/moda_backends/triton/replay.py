"""Repeats a launcher's allocations and launches, without the Python that worked them out.

Choosing tiles, describing tensors and finding the compiled kernel cost the host several times as
much as the launch itself, and depend only on the options and the tensors' metadata.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_KEYS = 1024
_ALIGNMENT = 16  # what Triton compiles anew for
_ALLOCATORS = (Tensor.new_empty, torch.empty_like)
_SEEN_ONCE, _UNREPEATABLE = object(), object()
_SCALARS = frozenset({type(None), bool, int, float})  # quicker to tell than a tensor
_caches: list[dict[Any, Any]] = []


class _Launch(NamedTuple):
    run: Callable[..., None]
    args: list[Any]  # with None for each tensor
    pointers: list[tuple[int, int]]  # (argument, tensor)
    in_tuples: list[tuple[int, int, int]]  # (argument, place within it, tensor)


class _Recording(TorchFunctionMode):
    """Tensors are known by their number: first the inputs, then the allocations."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.tensors, self.complete = inputs, True
        self.allocations: list[tuple[torch.Size, tuple[int, ...], torch.dtype]] = []
        self.launches: list[_Launch] = []
        self.results: int | list[int | None] | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS:
            self.tensors.append(result)
            self.allocations.append((result.shape, result.stride(), result.dtype))
        elif func is not Tensor.contiguous or result is not args[0]:
            # Anything but a question about metadata is work that a replay would leave out.
            is_metadata = func.__name__ in ("__get__", "stride", "numel", "data_ptr", "__len__")
            self.complete &= is_metadata and not isinstance(result, Tensor)
        return result

    def number(self, tensor: Tensor) -> int:
        numbers = [index for index, known in enumerate(self.tensors) if known is tensor]
        self.complete &= bool(numbers)
        return numbers[0] if numbers else 0

    def add(self, run: Callable[..., None], args: tuple[Any, ...]) -> None:
        launch = _Launch(run, list(args), [], [])
        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                launch.args[index] = None
                launch.pointers.append((index, self.number(arg)))
            elif isinstance(arg, tuple):
                launch.args[index] = tuple(None if isinstance(x, Tensor) else x for x in arg)
                places = (place for place, x in enumerate(arg) if isinstance(x, Tensor))
                launch.in_tuples.extend((index, place, self.number(arg[place])) for place in places)
        self.launches.append(launch)

    def finish(self, results: Any) -> None:
        if isinstance(results, Tensor):
            self.results = self.number(results)
        elif results is not None:
            self.results = [None if x is None else self.number(x) for x in results]
        self.tensors = []

    def replay(self, tensors: list[Tensor], pointers: list[int], device: torch.device) -> Any:
        for shape, strides, dtype in self.allocations:
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            pointers.append(tensors[-1].data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        for run, template, whole, in_tuples in self.launches:
            args = template.copy()
            for index, number in whole:
                args[index] = pointers[number]
            for index, place, number in in_tuples:
                fields = [*args[index]]
                fields[place] = pointers[number]
                args[index] = tuple(fields)
            run(*args, stream=stream)
        if isinstance(self.results, list):
            return tuple([None if number is None else tensors[number] for number in self.results])
        return None if self.results is None else tensors[self.results]


_recording = contextvars.ContextVar[_Recording | None]("recording", default=None)


def start(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Every launch goes through here, so that a recording misses none.

    Grids are one-dimensional, since CUDA limits the other two axes to 65,535.
    """
    if not programs:
        return
    # Triton 3.10 turns fusion off by default.
    compiled = kernel[(programs,)](*args, enable_fp_fusion=True, **constants)
    if (recording := _recording.get()) is None:
        return
    if compiled is None:  # interpreted
        recording.complete = False
    else:
        named = (constants[name] for name in kernel.arg_names[len(args) :])
        recording.add(compiled[(programs, 1, 1)], (*args, *named))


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


def replayed(function: Function) -> Function:
    """For a launcher with no effect but its kernels'. One that calls PyTorch for more than
    `new_empty` and `empty_like` simply runs each time.

    Its arguments are positional: tensors on one device, hashable values, or NamedTuples of those.
    It returns None, a tensor or a tuple of them.
    """
    cache: dict[Any, Any] = {}
    _caches.append(cache)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        facts: list[Any] = []
        tensors, pointers = [], []
        for arg in args:
            for x in arg if isinstance(arg, tuple) else (arg,):
                if type(x) in _SCALARS or not isinstance(x, Tensor):
                    facts.append(x)
                else:
                    tensors.append(x)
                    pointers.append(pointer := x.data_ptr())
                    facts += (x.shape, x.stride(), x.dtype, x.device, pointer % _ALIGNMENT)
        device = tensors[0].device
        if not is_replayable(device) or _recording.get() is not None:
            return function(*args)
        if tensors[0].dtype is torch.float32:
            facts.append(torch.backends.cuda.matmul.fp32_precision)
        key = tuple(facts)
        known = cache.get(key)
        if isinstance(known, _Recording):
            return known.replay(tensors, pointers, device)
        if known is _SEEN_ONCE:  # Shapes that never return, as in decoding, are not recorded.
            results, cache[key] = _record(function, args)
            return results
        if len(cache) >= _MOST_KEYS:
            cache.clear()
        cache.setdefault(key, _SEEN_ONCE)
        return function(*args)

    return run  # type: ignore[return-value]


def is_replayable(device: torch.device) -> bool:
    return device.type == "cuda"


def forget() -> None:
    """For tests and benchmarks that change how tiles are chosen."""
    for cache in _caches:
        cache.clear()

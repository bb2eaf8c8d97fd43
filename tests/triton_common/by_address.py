"""Lets the launch cache repeat interpreted kernels, from bare addresses as it does on a GPU."""

import ctypes
import functools
from types import SimpleNamespace

import torch
from triton.runtime.interpreter import InterpretedFunction

from moda_backends.core import private
from moda_backends.triton_common import launch_cache


def _kept(value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_kept, value))
    return _Pointer(value.dtype) if torch.is_tensor(value) else value


class _Pointer:
    def __init__(self, dtype):
        self.dtype = dtype

    def at(self, address):
        memory = (ctypes.c_char * self.dtype.itemsize).from_address(address)
        return torch.frombuffer(memory, dtype=self.dtype)


def _restored(kept, value):
    if isinstance(kept, tuple):
        return getattr(kept, "_make", tuple)(map(_restored, kept, value))
    if isinstance(kept, _Pointer):
        return kept.at(value) if value else torch.empty(0, dtype=kept.dtype)
    return value


def empty_on_cpu(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


def enable(monkeypatch):
    interpret = InterpretedFunction.run

    def repeat(kernel, kept, programs, *args):
        given = args[8:]  # after the grid's other axes, the stream and five more for the driver
        given = (*_restored(kept, given[: len(kept)]), *given[len(kept) :])
        interpret(kernel, *given, grid=(programs,), warmup=False)

    def run(kernel, *args, **options):
        with torch._C.DisableTorchFunction():  # A recording must not see the interpreter at work.
            interpret(kernel, *args, **options)
            again = functools.partial(repeat, kernel, _kept(args))
        return SimpleNamespace(function=None, packed_metadata=None, run=again)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(launch_cache, "CACHED_DEVICES", ("cpu",))
    monkeypatch.setattr(private, "empty_on_gpu", empty_on_cpu)
    monkeypatch.setattr(private, "current_cuda_stream", lambda device: 0)

"""Shortens a first call, by compiling a launcher's kernels side by side."""

import contextvars
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from moda_backends.triton_common.launch_cache import Function, held_back, start


def _compile(launches: list[Any]) -> None:
    # An error comes again at the launch.
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for kernel, programs, args, constants in launches:
            kernel.run(*args, grid=(programs,), warmup=True, **constants)


def compiled_together(launcher: Function) -> Function:
    """Holds a launcher's kernels back until it returns, so that new ones compile in parallel.

    Nothing else in it may read or write their results.
    """

    @functools.wraps(launcher)
    def run(*args: Any) -> Any:
        launches: list[Any] = []
        token = held_back.set(launches)
        try:
            results = launcher(*args)
        finally:
            held_back.reset(token)
        # In a copy, since Triton 3.6 leaves the mode on if it is interrupted.
        contextvars.copy_context().run(_compile, launches)
        for kernel, programs, given, constants in launches:
            start(kernel, programs, *given, **constants)
        return results

    return run  # type: ignore[return-value]

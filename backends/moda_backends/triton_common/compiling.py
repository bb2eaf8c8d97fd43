"""Shortens a first call, by compiling a launcher's kernels side by side."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from moda_backends.triton_common.launch_cache import Function, held_back, start


class _Pool(ThreadPoolExecutor):
    """Before Triton 3.9, a kernel also needs C of its own, which its first launch would build."""

    def submit(self, compile_kernel: Any, /) -> Any:  # type: ignore[override]
        def with_launcher() -> Any:
            kernel = compile_kernel()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(with_launcher)


def _compile(launches: list[Any]) -> None:
    # An error comes again at the launch.
    with _Pool() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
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


def compile_too(launcher: Callable[..., Any], *args: Any) -> None:
    """Inside `compiled_together`, compiles another launcher's kernels too, and runs none."""
    waiting = held_back.get()
    assert waiting is not None
    count = len(waiting)
    launcher(*args)
    waiting[count:] = [(kernel, 0, *rest) for kernel, _, *rest in waiting[count:]]

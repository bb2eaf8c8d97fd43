"""Finds out what is running, where PyTorch keeps no record of it."""

import inspect
from collections.abc import Iterator
from typing import Any


def first_arguments(function: str, argument: str) -> Iterator[Any]:
    """Of this thread's running functions of that name, whose first argument has that name."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_code.co_varnames[:1] == (argument,):
            yield frame.f_locals.get(argument)
        frame = frame.f_back

"""Runs Triton kernels on the CPU, without the interpreter's repeated set-up."""

import dataclasses
import importlib.util
import os


def enable():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    # It patches the whole language again on every call of a helper: most of a test's time.
    first_call, called = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return first_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    # Outside debug mode its overflow checks are computed and then ignored.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

"""Runs Triton kernels on the CPU, without the interpreter's repeated set-up."""

import dataclasses
import importlib.util
import os


def _remember_types(core, interpreter):
    """Each operation builds its result's type and shape from nothing: over half of the rest."""
    build_block, build_tensor, built = core.block_type.__init__, core.tensor.__init__, {}

    def block(self, element_ty, shape):
        key = (core.block_type, element_ty.name, *map(int, shape))
        if key not in built:
            build_block(self, element_ty, shape)
            built[key] = dict(vars(self))
        vars(self).update(built[key])

    def tensor(self, handle, type):
        if type.name not in built:
            build_tensor(self, None, type)
            built[type.name] = dict(vars(self))
        vars(self).update(built[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block, tensor
    by_name, numpy_dtype = {}, interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda dtype: (
        by_name[dtype.name]
        if dtype.name in by_name
        else by_name.setdefault(dtype.name, numpy_dtype(dtype))
    )


def enable():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        return
    from triton.language import core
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
    _remember_types(core, interpreter)

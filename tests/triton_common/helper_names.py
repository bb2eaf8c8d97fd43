"""Finds a miscompile in Triton's front end: two calls of a helper that wrongly share one build.

Triton builds a `jit` helper once for each name that it derives from the arguments. 3.6 flattens
tuples for that, and no release looks at a NamedTuple's fields. If two calls get one name, the
second reads its fields from the first one's places, with no error.
"""

import contextlib
from unittest import mock

import triton.language as tl
from triton.compiler import code_generator


def _structure(value):
    if not isinstance(value, tl.tuple):
        return None
    return [x for x in value.type.fields or () if x], [*map(_structure, value.values)]


@contextlib.contextmanager
def refusing_clashes():
    generator = code_generator.CodeGenerator
    call, mangle, latest, built = generator.call_JitFunction, code_generator.mangle_fn, [], {}

    def noting_arguments(self, helper, args, kwargs, *rest, **options):
        args = list(args)  # A role's come as an iterator.
        given = helper.signature.bind(*args, **kwargs).arguments
        tuples = {name: _structure(x) for name, x in given.items() if isinstance(x, tl.tuple)}
        latest[:] = built.setdefault(self.module, {}), tuples
        return call(self, helper, args, kwargs, *rest, **options)

    def checking_name(*args):
        name, (known, tuples) = mangle(*args), latest
        if known.setdefault(name, tuples) != tuples:  # Triton would bury an ordinary exception.
            raise SystemExit(f"{name} is built for {known[name]}, and called with {tuples}")
        return name

    with (
        mock.patch.object(generator, "call_JitFunction", noting_arguments),
        mock.patch.object(code_generator, "mangle_fn", checking_name),
    ):
        yield

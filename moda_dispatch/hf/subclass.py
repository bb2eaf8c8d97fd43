"""Extends any of transformers' classes at run time."""

import functools
from typing import Any, ClassVar

_MADE: set[type] = set()


class Added:
    """The base of a mixin for `subclass`. Its instances can be pickled."""

    _mixins: ClassVar[tuple[type, ...]]  # innermost first
    _stock: ClassVar[Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (kind := type(self)) not in _MADE:  # a user's subclass of one
            return _blank, (kind,), super().__reduce_ex__(2)[2]
        return _blank, (self._stock, *self._mixins), super().__reduce_ex__(2)[2]

    @staticmethod
    def _members(base: Any) -> dict[str, Any]:
        """Those of the subclass that depend on what it extends."""
        return {}


@functools.cache
def subclass(mixin: Any, base: Any) -> Any:
    """It keeps the stock name and module, by which transformers, PEFT and FSDP look a class up."""
    members = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members["_stock"] = base._stock if base in _MADE else base
    members["_mixins"] = (*(base._mixins if base in _MADE else ()), mixin)
    _MADE.add(kind := type(base.__name__, (mixin, base), members | mixin._members(base)))
    return kind


def _blank(kind: Any, *mixins: Any) -> Any:
    for mixin in mixins:
        kind = subclass(mixin, kind)
    return object.__new__(kind)

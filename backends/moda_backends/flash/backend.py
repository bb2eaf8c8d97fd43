"""Sends each call to the flash-attn version that serves its device."""

from collections.abc import Iterator

import torch

from moda_backends import compiling, split, vendor
from moda_backends.flash import v2, v4, versions
from moda_backends.protocol import MoDACall


@compiling.constant
def version(device: torch.device) -> int | str:
    return versions.find(device)


def _engine(call: MoDACall) -> split.Engine:
    return v4.ENGINE if version(call.q.device) == 4 else v2.ENGINE


def _objections(call: MoDACall) -> Iterator[str]:
    found = version(call.q.device)
    if isinstance(found, str):
        yield found
    else:
        yield from _engine(call).objections(call)
    yield from vendor.objections(call)


ENGINE = split.Engine(
    lambda call: _engine(call).forward(call),
    lambda call, upstream: _engine(call).backward(call, upstream),
    _objections,
)
BACKEND = split.backend("flash", ENGINE)

"""The `flash` backend: whichever of flash-attn 4 and 2 serves the call's device."""

from collections.abc import Iterator

import torch

from moda_backends.core import private
from moda_backends.moda import split
from moda_backends.moda.call import MoDACall
from moda_backends.moda.engines import flash2, flash4, flash_versions, vendor


@private.constant
def version(device: torch.device) -> int | str:
    return flash_versions.find(device)


def _engine(call: MoDACall) -> split.Engine:
    return flash4.ENGINE if version(call.q.device) == 4 else flash2.ENGINE


def _objections(call: MoDACall) -> Iterator[str]:
    found = version(call.q.device)
    if isinstance(found, str):
        yield found
    else:
        yield from (flash4 if found == 4 else flash2).ENGINE.objections(call)
    yield from vendor.objections(call)


ENGINE = split.Engine(
    lambda call: _engine(call).forward(call),
    lambda call, upstream: _engine(call).backward(call, upstream),
    _objections,
    supports=("softcap",),
)
BACKEND = split.backend("flash", ENGINE)

"""Finds keys through a block table, whatever its entries hold."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moda_backends.triton_common.views import View, offset

_AT_ONCE = tl.constexpr(512)  # entries


class Table(NamedTuple):
    """One sequence's row of a block table."""

    entries: Any
    k_end: Any
    all_pages: Any


@triton.jit
def look_up(table: Table, key: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Each key's page. Entries past the sequence's end are not read."""
    entry = key.to(tl.uint32) // PAGE  # Unsigned, a power of two is one shift.
    return tl.load(table.entries + entry, mask=key < table.k_end, other=0)


@triton.jit
def exists(table: Table, page: tl.tensor) -> tl.tensor:
    return (page >= 0) & (page < table.all_pages)


@triton.jit
def all_exist(table: Table, start: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """From key `start` on. It also caches the entries, which the keys' loads would wait for."""
    missing = tl.zeros([_AT_ONCE], tl.int1)
    end = tl.where(start < table.k_end, tl.cdiv(table.k_end, PAGE), 0)
    for first in range(start // PAGE, end, _AT_ONCE):
        entry = first + tl.arange(0, _AT_ONCE)
        missing |= (entry < end) & ~exists(table, tl.load(table.entries + entry, mask=entry < end))
    return tl.max(missing.to(tl.int32)) == 0


@triton.jit
def rows(
    view: View, page: tl.tensor, key: tl.tensor, head: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    within = offset(key.to(tl.uint32) % PAGE, view.token)
    return view.base + offset(head, view.head) + (offset(page, view.batch) + within)

"""Validates a block table."""

from typing import Any

import torch
from torch import Tensor

from moda_backends.moda.call import MoDACall, refuse_backward
from moda_backends.moda.pytorch.pages import key_ranges
from moda_dispatch import arguments


def with_table(
    call: MoDACall, table: Any, kv_end: Any, axis: str, rows: int, longest: int | None = None
) -> MoDACall:
    """Values on the CPU are checked. Reading any others would wait for their device."""
    if kv_end is None:
        raise ValueError("block_table needs kv_end, the number of keys in each of its rows")
    for name, x, layout in (("block_table", table, (axis, "pages")), ("kv_end", kv_end, (axis,))):
        arguments.indices(name, x, *layout)
        arguments.shape(name, x, layout, (rows, *x.shape[1:]))
        arguments.same_device(name, x, call.q.device)
    if call.k.shape[1] == 0:
        raise ValueError("with a block_table, k's page_size must be at least 1, got 0")
    longest = None if longest is None else arguments.integer("max_seqlen_k", longest, 0)
    call = call._replace(block_table=table, kv_end=kv_end)
    if call.needs_grad:
        refuse_backward(call)
    if not table.is_cpu:
        return call
    pages, size, _, _ = call.k.shape
    return call._replace(kv_end=_checked(kv_end, table, key_ranges(call)[0], pages, size, longest))


def _check(
    kv_end: Tensor, table: Tensor, first: Tensor, all_pages: int, size: int, longest: int | None
) -> None:
    room = table.shape[1] * size
    for row, length in enumerate(kv_end.tolist()):
        if not 0 <= length <= room:
            raise ValueError(
                f"kv_end[{row}] must be from 0 to {room}, which block_table's {table.shape[1]} "
                f"pages of {size} hold; got {length}"
            )
        if longest is not None and length > longest:
            raise ValueError(
                f"max_seqlen_k must cover every sequence, got {longest} "
                f"but kv_end[{row}] is {length}"
            )
    start = torch.arange(table.shape[1], device=table.device) * size
    used = start.maximum(first[:, None]) < (start + size).minimum(kv_end[:, None])
    for row, entry in (used & ((table < 0) | (table >= all_pages))).nonzero()[:1].tolist():
        raise ValueError(
            f"block_table[{row}, {entry}] must be one of k's {all_pages} pages, "
            f"got {int(table[row, entry])}"
        )


_checked = arguments.reading_values(
    "table", "Tensor table, Tensor first, SymInt all_pages, SymInt size, SymInt? longest", _check
)

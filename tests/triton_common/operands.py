"""Finds a miscompile in Hopper machine code: a wgmma whose register operand is overwritten.

ptxas 12.8 to 13.0 can give an operand that a loop only reads the same registers as another
product's, which the loop computes. The first step is then right, and all the others are wrong.
"""

import collections
import re

from tests.triton_common.descriptors import instructions, successors

_WIDTHS = {".128": 4, ".64": 2, "WIDE": 2, "CS2R": 2, "88.4": 4, "88.2": 2}


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)", operand)
    return range(int(first[1]), int(first[1]) + count) if first else ()


def _written(name, operands):
    count = next((count for part, count in _WIDTHS.items() if part in name), 1)
    if name.startswith("HGMMA"):
        count = int(name.split("x")[1]) // 2
    return _registers(operands[bool(re.fullmatch(r"P\w", operands[0]))], count)


def _writers(code, before, address, register):
    """The instructions whose result the register may hold on arriving at this address."""
    found, seen, pending = set(), set(), list(before[address])
    while pending:
        if (earlier := pending.pop()) not in seen:
            seen.add(earlier)
            guard, name, operands = code[earlier]
            writes = register in _written(name, operands)
            found |= {earlier} if writes else set()
            pending += before[earlier] if guard or not writes else ()
    return frozenset(found)


def overwritten_operands(sass):
    """The addresses of products that on some path read another's operand for their own."""
    code, before = instructions(sass), collections.defaultdict(list)
    for address in code:
        for following in successors(code, address):
            before[following].append(address)
    writers = {
        (address, register): _writers(code, before, address, register)
        for address, (_, name, operands) in code.items()
        if name.startswith("HGMMA")
        for register in _registers(operands[1], 4)
    }
    return sorted(
        {
            address
            for (address, register), own in writers.items()
            if any(other < own for (_, same), other in writers.items() if same == register)
        }
    )

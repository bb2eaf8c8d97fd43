"""Finds a miscompile in Hopper machine code: a wgmma whose matrix descriptor was never set.

ptxas 12.8, which Triton 3.6 ships, does this to some kernels. They then give wrong results or
read outside shared memory. This follows the uniform registers' values along every path.
"""

import re

UNSET, UNKNOWN = "unset", "unknown"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w )?\s*([\w.]+)([^;]*);")
_ONLY_READ = ("BRA", "UTMA", "UBLK", "SYNCS", "WARPSYNC")


def _value(registers, operand):
    """None for an operand that is no number and no uniform register."""
    if operand == "URZ" or re.fullmatch(r"-?0x[0-9a-f]+", operand):
        return 0 if operand == "URZ" else int(operand, 16) % 2**32
    if match := re.fullmatch(r"([-~]?)UR(\d+)", operand):
        value = registers.get(int(match[2]), UNSET)
        return UNKNOWN if match[1] and value != UNSET else value
    return None


def _after(registers, guard, name, operands):
    position = int(len(operands) > 1 and bool(re.fullmatch(r"U?P\w", operands[0])))
    target = re.fullmatch(r"UR(\d+)", operands[position])
    if not target or name.startswith(_ONLY_READ):
        return registers
    number = int(target[1])
    sources = [_value(registers, x) for x in operands[position + 1 :]]
    sources, value = [x for x in sources if x is not None], UNKNOWN
    if UNSET in sources:
        value = UNSET
    elif name.startswith(("UMOV", "UIADD3")) and UNKNOWN not in sources:
        value = sum(sources) % 2**32
    if guard and registers.get(number, UNSET) != value:
        value = UNKNOWN
    pair = {number + 1: UNSET if value == UNSET else UNKNOWN}
    return registers | {number: value} | (pair if ".64" in name or "WIDE" in name else {})


def _merged(first, second):
    def merge(values):
        return values.pop() if len(values) == 1 else UNSET if UNSET in values else UNKNOWN

    return {x: merge({first.get(x, UNSET), second.get(x, UNSET)}) for x in first | second}


def _is_bad(registers, operands):
    """Four registers hold the two operands' descriptors. A high word has a swizzle and a stride."""
    first = int(re.search(r"gdesc\[UR(\d+)", ",".join(operands))[1])
    for low in (first, first + 2) if operands[1].startswith("gdesc") else (first + 2,):
        address, high = registers.get(low, UNSET), registers.get(low + 1, UNSET)
        if UNSET in (address, high) or (high != UNKNOWN and not (high >> 30 and high & 0x3FFF)):
            return True
    return False


def instructions(sass):
    """From the output of `cuobjdump -sass`: each address's guard, name and operands."""
    return {
        int(address, 16): (guard, name, [x.strip() for x in rest.replace(".reuse", "").split(",")])
        for address, guard, name, rest in _INSTRUCTION.findall(sass)
    }


def successors(code, address):
    guard, name, operands = code[address]
    following = [int(operands[-1].split()[-1], 16)] if name.startswith("BRA") else []
    if name not in ("BRA", "EXIT") or guard or len(operands) > 1:
        following.append(address + 16)
    return filter(code.__contains__, following)


def bad_descriptors(sass):
    """The addresses of such instructions."""
    if "HGMMA" not in sass:
        return []
    code = instructions(sass)
    before, pending = {0: {}}, [0]
    while pending:
        address = pending.pop()
        registers = _after(before[address], *code[address])
        for each in successors(code, address):
            merged = _merged(before.get(each, registers), registers)
            if merged != before.get(each):
                before[each] = merged
                pending.append(each)
    return [x for x in before if code[x][1].startswith("HGMMA") and _is_bad(before[x], code[x][2])]

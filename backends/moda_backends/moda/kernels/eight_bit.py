"""Reads and writes the format that `moda.eight_bit` describes."""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(127)


@triton.constexpr_function
def gain(dtype: tl.dtype, in_eight_bits: bool = True) -> float:
    """Multiplies the other operand of `integers`, to keep their products in float32's range."""
    return 2.0**80 if in_eight_bits and dtype == tl.bfloat16 else 1.0


@triton.constexpr_function
def unit(dtype: tl.dtype, in_eight_bits: bool) -> float:
    """Turns such a product, times the slot's scale, into the true one."""
    if not in_eight_bits:
        return 1.0
    return (2.0**53 if dtype == tl.bfloat16 else 2.0**24 if dtype == tl.float16 else 1.0) / 127


@triton.jit
def _as_float(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:
        size = (bits & 0x7F).to(tl.float32)
        return tl.where(bits < 0, -size, size)
    else:
        return (bits & -0x7F81).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def integers(
    words: tl.tensor, dtype: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys and values before scaling: in 16 bits, as multiples of the least subnormal."""
    if PTX and dtype != tl.float32:  # two words an instruction
        mask: tl.constexpr = "and.b32 $0, $1, 0x807f807f;"
        swap: tl.constexpr = "prmt.b32 $0, $1, 0, 0x2301; and.b32 $0, $0, 0x807f807f;"
        keys = tl.inline_asm_elementwise(mask, "=r,r", [words], dtype.value, True, 2)
        return keys, tl.inline_asm_elementwise(swap, "=r,r", [words], dtype.value, True, 2)
    else:
        return _as_float(words, dtype), _as_float(words << 8 | words >> 8 & 0xFF, dtype)


@triton.jit
def scales(pair: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (pair << 16).to(tl.float32, bitcast=True), (pair & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _largest(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As a bfloat16's bits. Floats' bits order as their sizes do, with NaN above all."""
    low, high = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
    bits = tl.minimum(tl.max(tl.maximum(low & 0x7FFFFFFF, high & 0x7FFFFFFF), 1), 0x7FC00000)
    limit: tl.constexpr = 0x477F0000 if dtype == tl.float16 else 0x7F7F0000  # as in `encode`
    bits = tl.where(bits < 0x7F800000, tl.minimum(bits, limit), bits)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@triton.jit
def scale_pair(
    k_low: tl.tensor, k_high: tl.tensor, v_low: tl.tensor, v_high: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """For rows of this dtype that come as two float32 halves."""
    return _largest(k_low, k_high, dtype) | _largest(v_low, v_high, dtype) << 16


@triton.jit
def _magnitude(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    steps = tl.abs(x) / tl.where(scale > 0, scale, 1.0)[:, None] * _LARGEST + 0.5
    return tl.where(steps < _LARGEST, steps, _LARGEST).to(tl.int32)


@triton.jit
def words(k: tl.tensor, v: tl.tensor, pair: tl.tensor) -> tl.tensor:
    k_scale, v_scale = scales(pair)
    signs = tl.where(k < 0, 0x8000, 0) | tl.where(v < 0, 0x80, 0)
    return signs | _magnitude(k, k_scale) | _magnitude(v, v_scale) << 8

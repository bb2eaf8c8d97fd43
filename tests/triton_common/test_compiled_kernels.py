"""The kernels compile, and fit, on GPUs that are not here."""

import collections
import json
import os
import subprocess
import sys

import pytest

from tests.triton_common.descriptors import bad_descriptors
from tests.triton_common.operands import overwritten_operands

pytestmark = pytest.mark.kernels
SHARED_MEMORY = {"sm80": 166_912, "sm86": 101_376, "sm90": 232_448, "sm100": 232_448}
KERNELS = {
    "moda.sequence.forward",
    "moda.sequence.backward_queries",
    "moda.sequence.backward_keys",
    "moda.depth.forward",
    "moda.depth.backward",
    "stream.decoding.attend",
    "stream.ledger.settle",
    "stream.slots.write",
    "stream.slots.backward",
    "norm_rope.forward",
    "norm_rope.backward",
    "norm_rope.sum_parts",
    "gla.chunks.prepare",
    "gla.chunks.backward",
    "gla.scan.scan",
    "hstu.attention.by_queries",
    "hstu.attention.by_keys",
    "hstu.schedule.longest_first",
}


def compile_for(target, extent, *jobs):
    """In a process of its own, since one process cannot both interpret and compile."""
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_common.offline", target, extent, *jobs]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert KERNELS <= {kernel["name"] for kernel in kernels}
    assert [x for x in kernels if x["miscompiled"]] == []
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_tile_fits_in_shared_memory(target):
    kernels = compile_for(target, "layout", "half_tiles", "float32_tiles", "masked_tiles")
    assert max(x["shared"] for x in kernels) > 32_768
    assert [x for x in kernels if x["shared"] > SHARED_MEMORY[target]] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100"])
def test_every_option_compiles(target):
    more = ["usual_sizes", "held_in_registers", "on_hopper"] if target == "sm90" else []
    kernels = compile_for(target, "binary", "every_option", *more)
    assert max(x["shared"] for x in kernels) <= SHARED_MEMORY[target]
    for_hopper = {"moda.hopper_depth.forward", "moda.hopper_depth.backward", "hstu.hopper.attend"}
    for_hopper |= {"moda.hopper_forward.forward", "triton_common.one_pass.backward"}
    for_hopper.add("gla.hopper.scan")
    assert (for_hopper <= {x["name"] for x in kernels}) == (target == "sm90")


@pytest.mark.slow
def test_no_helper_is_shared_by_views_of_two_kinds():
    compile_for("sm90", "source", "mixed_alignment")  # It raises as `helper_names.py` describes.


@pytest.mark.parametrize(
    ("high_word", "bad"),
    [
        ("UMOV UR7, 0x40000040", []),
        ("UIADD3.X UR7, UR9, URZ, URZ, UP0, !UPT", [0x40]),
        ("UMOV UR7, URZ", [0x40]),
        ("@P0 BRA 0x40", [0x40]),
    ],
)
def test_a_descriptor_that_was_never_set_is_found(high_word, bad):
    product = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24"
    code = ["UMOV UR6, 0x400", high_word, "@P1 EXIT", "NOP", product, "EXIT"]
    assert bad_descriptors("".join(f"/*{16 * i:04x}*/ {x} ;" for i, x in enumerate(code))) == bad


@pytest.mark.parametrize(("weights", "bad"), [("R8", []), ("R4", [0x10])])
def test_an_operand_that_a_loop_overwrites_is_found(weights, bad):
    product = "HGMMA.64x64x16.F32.BF16 {}, {}, gdesc[UR4], RZ"
    code = ["LDSM.16.M88.4 R4, [R0]", product.format("R24", "R4"), f"F2FP {weights}, R24, R25"]
    code += [product.format("R56", weights), "@P0 BRA 0x10", "EXIT"]
    sass = "".join(f"/*{16 * i:04x}*/ {x} ;" for i, x in enumerate(code))
    assert overwritten_operands(sass) == bad


def test_changing_sizes_compile_a_bounded_number_of_kernels():
    kernels = compile_for("sm90", "key", "changing_sizes")
    counts = collections.Counter(x["name"] for x in kernels)
    # At any size, GLA has a build for each of its three kinds of channel.
    assert [counts.pop(f"gla.chunks.{name}") for name in ("prepare", "backward")] == [3, 3]
    # The second is for a result that is split into parts, or a gradient that waits in a ledger.
    assert max(counts.values()) <= 2

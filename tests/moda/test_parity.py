"""Every backend against the float64 reference, for out, lse and all gradients."""

import itertools
import math

import pytest
import torch

from tests.harness import (
    BACKENDS,
    COMPLETE,
    ON_GPU,
    OWN_BACKENDS,
    VENDORS,
    Case,
    Expected,
    check,
    needs_gpu,
    objections,
    run,
)

LAYOUTS = ("outer", "reversed", "sliced", "misaligned")
CASES = {
    "default": Case(tq=33),
    "float16": Case(dtype=torch.float16),
    "float32": Case(dtype=torch.float32, lse=True),
    "lse": Case(lse=True),
    "non-causal": Case(causal=False),
    "no depth": Case(slots=None),
    "no depth, non-causal": Case(slots=None, causal=False, tk=50),
    "no depth, lse": Case(slots=None, lse=True),
    "several tiles": Case(1, 150, heads=2, kv_heads=1, slots=20),
    "several tiles, non-causal": Case(1, 150, 290, causal=False, slots=None),
    "fewer queries than keys": Case(1, 70, 200, heads=2, kv_heads=1),
    "one token": Case(tq=1),
    "scale": Case(scale=0.3),
    "negative scale": Case(scale=-0.2),
    "zero scale": Case(scale=0.0),
    "scale below float32's range": Case(scale=1e-50),
    "live slots": Case(slots=8, current_depth=3),
    "few key tiles for many heads": Case(batch=1, tq=140, heads=16, kv_heads=1, slots=None),
    **{f"{layout} layout": Case(layout=layout) for layout in LAYOUTS},
    **{
        f"heads {heads}/{kv_heads}, Tq {tq}": Case(1, tq, 33, heads, kv_heads)
        for heads, kv_heads in ((2, 2), (6, 2), (7, 1), (64, 1))
        for tq in (1, 33)
    },
    "group beyond one tile": Case(batch=1, tq=3, heads=160, kv_heads=1, slots=35),
    **{f"D {dim}": Case(batch=1, dim=dim) for dim in (1, 8, 20, 72, 96, 128, 192, 256)},
    **{
        f"D {dim}, Dv {v_dim}": Case(batch=1, dim=dim, v_dim=v_dim)
        for dim, v_dim in ((64, 128), (192, 128), (32, 8))
    },
    "float32, D 256": Case(batch=1, dim=256, dtype=torch.float32),
    "window": Case(batch=1, tq=300, window=70, slots=None),
    "window, non-causal": Case(1, 150, 290, window=20, causal=False, slots=None),
    "window of one": Case(window=1),
    "window wider than all": Case(window=2**40),
    "depth bias": Case(bias=True),
    "depth bias without depth": Case(bias=True, slots=None),
    "depth chunk": Case(tq=19, depth_chunk=8, slots=5, current_depth=4, bias=True, lse=True),
    "depth chunk beyond one tile": Case(batch=1, tq=70, heads=6, depth_chunk=32),
    "depth chunk beyond the sequence": Case(tq=9, depth_chunk=1000),
    "key ranges": Case(tq=4, tk=128, kv_start=(2, 0), kv_end=(5, 70), lse=True),
    "left padding": Case(tq=70, heads=2, kv_heads=1, kv_start=(0, 66)),
    "chunked prefill": Case(tq=40, tk=300, kv_heads=1, kv_end=(40, 260), window=100),
    "split decode": Case(tq=1, tk=1100, kv_start=(0, 700), kv_end=(3, 1050), lse=True),
    "packed": Case(tq=160, kv_heads=1, cu_q=(0, 1, 70, 140, 160), bias=True),
    "packed, non-causal window": Case(tq=90, kv_heads=1, cu_q=(0, 20, 90), causal=False, window=9),
    "packed, empty segments": Case(tq=9, tk=20, cu_q=(0, 0, 5, 9, 9), cu_k=(0, 4, 9, 13, 20)),
    "packed, no keys for some": Case(tq=9, tk=4, cu_q=(0, 5, 9), cu_k=(0, 0, 4), lse=True),
    "packed, unused rows": Case(tq=40, cu_q=(0, 13, 37), lse=True),
    "packed, no sequences": Case(tq=5, cu_q=(0,)),
    "softcap": Case(softcap=1.5, bias=True, lse=True),
    "softcap, no depth": Case(1, 150, slots=None, softcap=2.0, window=70),
    "softcap, float32": Case(dtype=torch.float32, softcap=3.0, scale=0.3),
    "softcap far above the logits": Case(dtype=torch.float32, softcap=1e4),
    "softcap that changes nothing": Case(dtype=torch.float32, softcap=1e30, scale=1e-20),
    "softcap, depth chunk": Case(1, 40, heads=6, depth_chunk=32, softcap=1.0, bias=True),
    "sinks": Case(sinks=True, bias=True, lse=True),
    "sinks, no depth": Case(sinks=True, slots=None),
    "sinks, queries that see nothing": Case(tq=9, tk=4, slots=None, sinks=True, lse=True),
    "sinks, no keys": Case(tk=0, slots=None, sinks=True, lse=True),
    "packed, softcap, sinks": Case(tq=20, cu_q=(0, 6, 17), softcap=2.0, sinks=True, lse=True),
    "key mask": Case(shown=0.6, lse=True),
    "key mask, several tiles": Case(2, 150, 290, slots=None, shown=0.5, kv_start=(0, 170)),
    "key mask, non-causal window": Case(1, 150, slots=None, shown=0.1, causal=False, window=9),
    "key mask, split decode": Case(tq=1, tk=1100, shown=0.3, kv_end=(3, 1050), sinks=True),
    "key mask that hides all": Case(shown=0.0, slots=None, lse=True),
    "first keys": Case(1, 150, heads=2, kv_heads=1, first_key=(0, 1, 70, 140)),
    "first keys, long": Case(1, 1200, heads=1, kv_heads=1, slots=None, first_key=(0, 30, 1150)),
    "first keys in any order": Case(2, 140, 200, slots=None, first_key=(), lse=True),
    "first keys, key mask, softcap": Case(first_key=(0, 3), shown=0.7, softcap=2.0, window=5),
    "gate": Case(gate=True, bias=True),
    "gate, float32": Case(gate=True, dtype=torch.float32, heads=6, v_dim=24, layout="sliced"),
    "gate, no depth": Case(gate=True, slots=None),
    "gate, no keys": Case(gate=True, tk=0),
    "gate, no keys but sinks": Case(gate=True, tk=0, sinks=True),
    "gate, queries that see no key": Case(gate=True, tq=9, tk=4),
    "gate, sinks, softcap": Case(gate=True, sinks=True, softcap=2.0, window=3),
    "gate, depth chunk": Case(gate=True, tq=19, depth_chunk=8, slots=5, current_depth=4),
    "gate, packed, unused rows": Case(gate=True, tq=12, cu_q=(0, 3, 9), sinks=True),
    "gate, decoding": Case(gate=True, tq=1, tk=1100, shown=0.3, kv_end=(3, 1050)),
}
ON_LOGITS = [name for name in CASES if name.startswith(("softcap,", "sinks", "key mask", "first"))]
ON_LOGITS += [name for name in CASES if name.startswith("gate")]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference(backend, case):
    check(backend, case)


@needs_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dim", [64, 128])
def test_matches_reference_at_training_size(backend, causal, dim):
    check(backend, Case(tq=1500, heads=8, dim=dim, slots=40, causal=causal))


@needs_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dim", "v_dim", "slots_layout"),
    [(64, 24, "contiguous"), (72, 64, "contiguous"), (24, 24, "misaligned"), (72, 72, "reversed")],
)
def test_tensors_that_differ_in_alignment(backend, dim, v_dim, slots_layout):
    args = Case(dim=dim, v_dim=v_dim).arguments()
    other = Case(dim=dim, v_dim=v_dim, layout=slots_layout).arguments()
    check(backend, args | {name: other[name] for name in ("depth_k", "depth_v")})


@pytest.mark.kernels
def test_backends_agree_with_each_other():
    args = Case(batch=1, tq=40, slots=20).arguments()
    names = [*COMPLETE, *(x for x in VENDORS if ON_GPU and not objections(x, args))]
    expected = Expected(args)
    for first, second in itertools.combinations([run(name, args) for name in names], 2):
        expected.check_agreement(first, second)


@pytest.mark.parametrize("name", ["lse", "depth chunk", "key ranges", "packed, unused rows"])
def test_torch_backend_in_float64(name):
    case = Case(**(vars(CASES[name]) | {"dtype": torch.float64}))
    assert check("torch", case)["lse"].dtype == torch.float64


@pytest.mark.parametrize("name", ["window", "depth chunk", "chunked prefill", "packed", *ON_LOGITS])
def test_torch_backend_in_many_chunks(name, monkeypatch):
    for setting, value in (("CPU_LOGITS", 1), ("GPU_LOGITS", 1), ("MIN_ROWS", 14)):
        monkeypatch.setattr(f"moda_backends.moda.pytorch.chunked.{setting}", value)
    check("torch", Case(**(vars(CASES[name]) | {"dtype": torch.float64})))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_lse_is_float32(backend):
    assert run(backend, Case(tq=3, lse=True).arguments())["lse"].dtype == torch.float32


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv", "ddepth_k", "ddepth_v"])
@pytest.mark.parametrize("fault", [0.25, math.nan])
def test_the_comparison_catches_one_wrong_element(name, fault):
    args = Case(lse=True).arguments()
    results = run("torch", args)
    results[name].view(-1)[5] += fault
    with pytest.raises(AssertionError, match=name):
        Expected(args).check(results)

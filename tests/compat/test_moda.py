"""The legacy entry points, and the faults of the original that they must not have."""

import inspect
import math
from dataclasses import replace

import pytest
import torch

from moda_dispatch import compat
from tests.harness import HALF, INPUTS, OWN_BACKENDS, Case, Expected, differentiate, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore:head_first=True")


def through(function, args, head_first=False, **options):
    """Runs a legacy function on our layouts, with the index rules spelt out."""
    q, kv_heads = args["q"], args["k"].shape[2]
    group = q.shape[2] // kv_heads
    tensors = {"q": torch.stack([q[:, :, r::group] for r in range(group)], 2).flatten(1, 2)}
    if function is not compat.parallel_fda:
        tensors |= {"k": args["k"], "v": args["v"]}
    if "depth_k" in args:
        tensors |= {f"cached_{x}": args[f"depth_{x}"].flatten(1, 2) for x in "kv"}
    if head_first:
        tensors = {name: x.transpose(1, 2) for name, x in tensors.items()}
    options |= {"moda_group_num": group, "head_first": head_first, "scale": args["scale"]}
    result = function(**tensors, need_lse=args["return_lse"], **options)

    def unfold(x):
        assert x.is_contiguous()
        x = x.transpose(1, 2) if head_first else x
        return torch.stack([x[:, r::group] for r in range(group)], 3).flatten(2, 3)

    if not args["return_lse"]:
        return differentiate(unfold(result), args, HALF)
    return differentiate((unfold(result[0]), unfold(result[1]).mT * math.log(2)), args, HALF)


SMALL = Case(batch=1, tq=9)
FAULTS = {
    "M1 wide keys": replace(SMALL, dim=256, v_dim=64),
    "M2 wide values": replace(SMALL, v_dim=128),
    "M2 wide values, no depth": replace(SMALL, v_dim=128, slots=None),
    "M3 group of 3": replace(SMALL, heads=6),
    "M4 group of 64": replace(SMALL, heads=64, kv_heads=1),
    "M5 gradient of lse": replace(SMALL, lse=True),
    "M6 NaN in unused slots": replace(SMALL, slots=8, current_depth=3),
    "M9 fewer queries than keys": replace(SMALL, tk=20),
    "M10 no slots": replace(SMALL, slots=0),
    "M11 NaN after k": replace(SMALL, dim=48, layout="sliced"),
    "not causal": replace(SMALL, causal=False, scale=0.2),
}
# M7 is in test_machinery.py, M13 in test_edge_cases.py and M14 in test_kernel_work.py.


@pytest.fixture(params=OWN_BACKENDS)
def each_backend(request, monkeypatch):
    monkeypatch.setenv("MODA_BACKEND", request.param)


@pytest.mark.parametrize("case", FAULTS.values(), ids=FAULTS)
def test_parallel_moda(each_backend, case, capsys):
    args = case.arguments()
    options = {"is_causal": case.causal, "current_depth": case.current_depth, "depth_bs": 7}
    Expected(args).check(through(compat.parallel_moda, args, **options))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("group", [1, 3, 8, 128])
def test_chunk_visible_keeps_the_original_chunk(each_backend, group):
    chunk = {1: 64, 3: 21, 8: 8, 128: 1}[group]
    args = Case(1, chunk + 3, heads=group, kv_heads=1, depth_chunk=chunk, lse=True).arguments()
    Expected(args).check(through(compat.parallel_moda_chunk_visible, args, customized_BT=16))


@pytest.mark.parametrize("heads", [2, 6, 128])
def test_parallel_fda(each_backend, heads):
    args = replace(SMALL, tk=0, heads=heads, dim=128, lse=True).arguments()
    Expected(args).check(through(compat.parallel_fda, args))


def test_head_first_results_are_head_first():
    args = replace(SMALL, lse=True).arguments()
    with pytest.warns(UserWarning, match="the original returned them time-first"):
        Expected(args).check(through(compat.parallel_moda, args, head_first=True))


def test_natural_groups():
    args = SMALL.arguments()
    q, k, v, depth_k, depth_v = (args[name] for name in INPUTS[:5])
    out = compat.parallel_moda(q, k, v, None, depth_k.flatten(1, 2), depth_v.flatten(1, 2))
    Expected(args).check(differentiate(out, args, HALF))


X = torch.zeros(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cached_k": X}, TypeError, "cached_v must be a tensor, got NoneType"),  # M10
        ({"cu_seqlens": X}, ValueError, "cu_seqlens must be None.*moda_attention_varlen"),  # M9
        ({"g": X}, ValueError, "g must be None"),
        ({"moda_group_num": 3}, ValueError, "got 4 for a group of 3"),
        ({"k": X[:, :2], "v": X[:, :2]}, ValueError, "got 4 for T = 2 keys and moda_group_num=1"),
        ({"moda_group_num": 0}, ValueError, "moda_group_num must be at least 1"),
        ({"cached_k": X[:, :3], "cached_v": X}, ValueError, r"cached_k must have T \* L rows"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        compat.parallel_moda(**{"q": X, "k": X, "v": X} | change)


def test_warnings():
    with pytest.warns(UserWarning, match="is it head-first"):
        compat.parallel_moda(*[X.transpose(1, 2)] * 3)
    with pytest.warns(UserWarning, match="current_depth has no effect"):
        compat.parallel_moda(X, X, X, current_depth=2)


def test_positional_order():
    def names(function):
        return " ".join(list(inspect.signature(function).parameters)[:15])

    shared = "q k v g cached_k cached_v scale cu_seqlens moda_group_num"
    flags = "head_first need_lse return_depth_grads warn_shape"
    assert names(compat.parallel_moda) == f"{shared} is_causal {flags} current_depth"
    for function in (compat.parallel_moda_chunk_visible, compat.parallel_fda):
        assert names(function) == f"{shared} {flags} customized_BT customized_BS"


def test_a_tile_size_cannot_pass_for_current_depth():
    flags = (1, True, False, False, True, False)
    with pytest.raises(TypeError, match="tile arguments of parallel_moda by keyword"):
        compat.parallel_moda(X, X, X, None, X, X, None, None, *flags, 1)


def test_v17_as_the_original_s_deit_calls_it():
    args = replace(SMALL, causal=False, slots=8, current_depth=3).arguments()
    Expected(args).check(through(compat.parallel_moda_v17, args, is_causal=False, current_depth=3))


def test_fda_s_group_is_also_named_dsa_group_num():
    q, cached = (torch.randn(1, rows, 2, 16) for rows in (6, 12))
    outs = [
        compat.parallel_fda(q, cached_k=cached, cached_v=cached, **{name: 2})
        for name in ("moda_group_num", "dsa_group_num")
    ]
    assert torch.equal(*outs)


def test_compiles():
    torch.compiler.reset()
    args = replace(SMALL, lse=True).arguments()
    compiled = torch.compile(compat.parallel_moda, fullgraph=True, backend="aot_eager")
    Expected(args).check(through(compiled, args))


@needs_gpu
@pytest.mark.parametrize("causal", [True, False])
def test_agrees_with_the_original(causal):
    original = pytest.importorskip("legacy_moda").parallel_moda
    parameters = [inspect.signature(f).parameters for f in (original, compat.parallel_moda)]
    assert len({tuple((x.name, x.default) for x in each.values()) for each in parameters}) == 1
    args = Case(tq=256, heads=8, slots=16, causal=causal).arguments()
    results = [through(f, args, is_causal=causal) for f in (original, compat.parallel_moda)]
    Expected(args).check_agreement(*results)
    args["return_lse"] = True
    lses = [through(f, args, is_causal=causal)["lse"] for f in (original, compat.parallel_moda)]
    torch.testing.assert_close(*lses, atol=1e-3, rtol=0)

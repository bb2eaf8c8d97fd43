"""depth_attention, merge_attention and moda_weights."""

import math

import pytest
import torch

from moda_dispatch import depth_attention, merge_attention, moda_attention, moda_weights
from tests.harness import (
    DEVICE,
    HALF,
    INPUTS,
    OWN_BACKENDS,
    Case,
    Expected,
    differentiate,
    run_reference,
)

own_backends = pytest.mark.parametrize("backend", OWN_BACKENDS)


@own_backends
@pytest.mark.parametrize("live", [0, 3, 20])
def test_depth_attention(backend, live):
    args = Case(tq=9, tk=0, v_dim=32, slots=20, current_depth=live, lse=True).arguments()
    tensors = (args[name] for name in ("q", "depth_k", "depth_v"))
    result = depth_attention(*tensors, current_depth=live, return_lse=True, backend=backend)
    Expected(args).check(differentiate(result, args, HALF))


@own_backends
@pytest.mark.parametrize(("tk", "live"), [(5, 3), (2, 3), (5, 0), (2, 0)])
@pytest.mark.parametrize("packed", [False, True])
def test_merging_the_two_parts_is_moda(backend, tk, live, packed):
    args = Case(1, 5, tk, current_depth=live, dtype=torch.float32, lse=True).arguments()
    q, k, v, depth_k, depth_v = (args[name] for name in INPUTS[:5])
    options = {"return_lse": True, "backend": backend}
    parts = moda_attention(q, k, v, **options)
    parts += depth_attention(q, depth_k, depth_v, current_depth=live, **options)
    merged = merge_attention(*(x[0] if packed else x for x in parts))
    merged = tuple(x[None] if packed else x for x in merged)
    Expected(args).check(differentiate(merged, args, torch.float32))


@pytest.mark.parametrize("nothing", [-math.inf, math.inf])
def test_merge_ignores_what_an_empty_side_holds(nothing):
    out, lse = torch.randn(1, 3, 2, 4).half(), torch.randn(1, 2, 3, requires_grad=True)
    empty = torch.full_like(out, math.nan), torch.full_like(lse, nothing)
    merged = merge_attention(*empty, out, lse)
    assert torch.equal(merged[0], out) and torch.equal(merged[1], lse)
    assert torch.autograd.grad(merged[0].sum() + merged[1].sum(), lse)[0].isfinite().all()


def test_merge_refuses_mismatches():
    out, lse = torch.zeros(1, 3, 2, 4), torch.zeros(1, 2, 3)
    with pytest.raises(ValueError, match=r"lse_b must be \[B, Hq, Tq\] = \[1, 2, 3\]"):
        merge_attention(out, lse, out, lse.mT)
    with pytest.raises(ValueError, match="out_b must be"):
        merge_attention(out, lse, out[..., :1], lse)
    with pytest.raises(TypeError, match="out_b must have out_a's dtype"):
        merge_attention(out, lse, out.half(), lse)


@pytest.mark.parametrize(
    "change",
    [{}, {"causal": False, "scale": -0.3}, {"tk": 2, "current_depth": 0}, {"slots": None}],
    ids=str,
)
def test_weights_reproduce_the_output(change):
    case = {"tq": 5, "tk": 7, "kv_heads": 1, "slots": 4, "bias": True, "dtype": torch.float64}
    args = Case(**case | change).arguments()
    options = {name: args[name] for name in ("causal", "scale", "current_depth", "depth_bias")}
    weights, depth_weights = moda_weights(args["q"], args["k"], args.get("depth_k"), **options)
    out = torch.einsum("bhij,bjd->bihd", weights, args["v"][:, :, 0])
    assert depth_weights.shape == (2, 4, 5, 4 if "depth_k" in args else 0)
    if "depth_v" in args:
        depth_v = args["depth_v"][:, :, :, 0].nan_to_num()
        out += torch.einsum("bhil,bild->bihd", depth_weights, depth_v)
    torch.testing.assert_close(out, run_reference(args, torch.float64)["out"])


def test_weights_stay_float32_under_autocast():
    args = Case(tq=5).arguments()
    inputs = [args[name] for name in ("q", "k", "depth_k")]
    with torch.autocast(DEVICE, HALF):
        weights = moda_weights(*inputs)
    assert weights[0].dtype == torch.float32
    torch.testing.assert_close(weights, moda_weights(*inputs))


@own_backends
def test_depth_attention_with_a_bias_and_a_softcap(backend):
    args = Case(tq=3, tk=0, bias=True, softcap=1.0, lse=True).arguments()
    given = {name: args[name] for name in ("q", "depth_k", "depth_v", "depth_bias", "softcap")}
    result = depth_attention(**given, return_lse=True, backend=backend)
    Expected(args).check(differentiate(result, args, HALF))


@own_backends
def test_a_sink_of_minus_infinity_is_none(backend):
    args = Case(tq=5, tk=3, slots=None, sinks=True, lse=True).arguments()
    args["sinks"].detach()[:2] = -math.inf
    Expected(args).check(differentiate(moda_attention(**args, backend=backend), args, HALF))


def test_weights_with_a_softcap_and_sinks():
    args = Case(kv_heads=4, dtype=torch.float64, bias=True, softcap=1.0, sinks=True).arguments()
    names = ("q", "k", "depth_k", "depth_bias", "softcap", "sinks")
    on_keys, on_slots = moda_weights(**{name: args[name] for name in names})
    out = torch.einsum("bhij,bjhd->bihd", on_keys, args["v"])
    out += torch.einsum("bhil,bilhd->bihd", on_slots, args["depth_v"])
    torch.testing.assert_close(out, run_reference(args, torch.float64)["out"])

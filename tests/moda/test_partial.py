"""`depth_attention(partial=...)` goes on from another kernel's attention."""

import math
from unittest import mock

import pytest
import torch

from moda_backends.moda import depth
from moda_dispatch import (
    Backend,
    depth_attention,
    explain,
    merge_attention,
    moda_attention,
    moda_attention_varlen,
)
from moda_dispatch.moda import REGISTRY
from moda_dispatch.nn import DepthStream
from tests.harness import DEVICE, OWN_BACKENDS, Case, Expected, differentiate

OF_DEPTH = ("depth_k", "depth_v", "depth_bias", "depth_gate", "current_depth")


def in_two_steps(args, backend, change=lambda out, lse: (out, lse), add=depth_attention):
    attend = moda_attention_varlen if "cu_seqlens_q" in args else moda_attention
    first = {name: x for name, x in args.items() if name not in OF_DEPTH}
    partial = change(*attend(**first | {"return_lse": True}, backend="torch"))
    second = {x: args[x] for x in ("q", *OF_DEPTH, "softcap", "return_lse") if x in args}
    before = [x.detach().clone() for x in partial]
    result = add(**second, partial=partial, backend=backend)
    torch.testing.assert_close(list(partial), before, rtol=0, atol=0, equal_nan=True)
    return differentiate(result, args, args["q"].dtype)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(dtype=torch.float32, bias=True, lse=True, softcap=2.0, v_dim=24, heads=6),
        Case(dtype=torch.float32, tq=9, cu_q=(0, 2, 9), bias=True, lse=True),
        Case(dtype=torch.float32, current_depth=0, lse=True),
        Case(dtype=torch.float32, slots=0),
        Case(gate=True, bias=True),
        Case(dtype=torch.float32, gate=True, tk=4),
        Case(dtype=torch.float32, gate=True, current_depth=0),
    ],
)
def test_two_steps_equal_one(case, backend):
    args = case.arguments()
    Expected(args).check(in_two_steps(args, backend))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("nothing", [math.inf, -math.inf])  # flash-attn 2 gives the first
@pytest.mark.parametrize("slots", [0, 3])
def test_a_row_that_saw_no_key_is_ignored(slots, nothing, backend):
    def as_another_kernel(out, lse):
        empty = lse.isinf()
        assert empty.any()
        out = out.masked_fill(empty.mT[..., None], math.nan).double()
        return out, lse.masked_fill(empty, nothing).mT.contiguous().mT

    args = Case(tk=4, dtype=torch.float32, lse=True, current_depth=slots).arguments()
    Expected(args).check(in_two_steps(args, backend, as_another_kernel))


def test_compiled():
    args = Case(dtype=torch.float32, tq=9, cu_q=(0, 2, 9), bias=True, lse=True).arguments()
    add = torch.compile(depth_attention, fullgraph=True, backend="aot_eager")
    Expected(args).check(in_two_steps(args, "torch", add=add))


def inputs():
    q, slots = torch.ones(5, 4, 16, device=DEVICE), torch.ones(5, 3, 2, 16, device=DEVICE)
    return (q, slots, slots), (q, q.new_zeros(4, 5))


@pytest.mark.kernels
def test_it_is_one_launch():
    args, partial = inputs()
    with (
        mock.patch.object(depth, "start", wraps=depth.start) as start,
        torch.profiler.profile() as p,
    ):
        start.side_effect = lambda *args, **kwargs: None
        depth_attention(
            *args, partial=partial, depth_bias=partial[1][:, 1].clone(), backend="triton"
        )
    assert start.call_count == 1
    assert [x.name for x in p.events() if x.name.endswith("_")] == ["aten::copy_"]  # the clone


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out, lse: out, TypeError, r"partial must be a pair \(out, lse\)"),
        (lambda out, lse: (out, None), TypeError, "partial's lse must be a tensor"),
        (lambda out, lse: (out, lse.T), ValueError, r"lse must be \[Hq, total_q\] = \[4, 5\]"),
        (lambda out, lse: (out[None], lse), ValueError, r"out must be \[total_q, Hq, Dv\]"),
        (lambda out, lse: (out.int(), lse), TypeError, "out must have a floating-point"),
        (lambda out, lse: (out, lse.to("meta")), ValueError, "lse must be on"),
    ],
)
def test_bad_input(change, error, message):
    args, partial = inputs()
    with pytest.raises(error, match=message):
        depth_attention(*args, partial=change(*partial))


class LikeFlashAttn2(torch.autograd.Function):
    __module__ = "flash_attn.flash_attn_interface"

    @staticmethod
    def forward(ctx, out, lse):
        return out.clone(), lse.clone()

    @staticmethod
    def backward(ctx, dout, *_):
        return dout, None


def by_stream(q, slots, partial):
    stream = DepthStream.from_slots(slots, slots, 3)
    return DepthStream.attend_depth(stream, q, partial=partial)[0]


JOINS = {
    "partial": lambda q, slots, partial: depth_attention(q, slots, slots, partial=partial),
    "stream": by_stream,
    "merge": lambda q, slots, partial: merge_attention(
        *depth_attention(q, slots, slots, return_lse=True), *partial
    )[0],
}
DROPS = {
    "detached": lambda out, lse: (out, lse.detach()),
    "flash-attn 2": LikeFlashAttn2.apply,
    "flash-attn 2, cast": lambda *both: [x.double().float() for x in LikeFlashAttn2.apply(*both)],
}


def sequence_and_slots(trained):
    torch.manual_seed(0)
    given = {x: torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=x in trained) for x in "qkv"}
    return *given.values(), torch.randn(1, 5, 3, 2, 16, device=DEVICE)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("trained", ["q", "k"])
def test_an_lse_that_drops_its_gradient_serves_only_for_inference(trained, drop, join):
    q, k, v, slots = sequence_and_slots(trained)
    partial = DROPS[drop](*moda_attention(q, k, v, return_lse=True))
    with pytest.raises(ValueError, match="passes no gradient back"):
        JOINS[join](q, slots, partial)
    with torch.no_grad():
        expected = moda_attention(q, k, v, slots, slots)
        torch.testing.assert_close(JOINS[join](q, slots, partial), expected)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("ours", [True, False])
def test_v_alone_trains_with_any_lse(ours, join):
    q, k, v, slots = sequence_and_slots("v")
    out, lse = moda_attention(q, k, v, return_lse=True)
    out = JOINS[join](q, slots, (out, lse if ours else lse.detach().requires_grad_()))
    grads = [
        torch.autograd.grad(x.sin().sum(), v) for x in (out, moda_attention(q, k, v, slots, slots))
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("supports", [(), ("partial",)])
def test_a_backend_names_it_as_the_caller_does(supports):
    args, partial = inputs()
    with mock.patch.dict(REGISTRY.backends, mine=Backend("mine", print, lambda _: (), supports)):
        reasons = explain(depth_attention, *args, partial=partial).objections["mine"]
    assert reasons == ([] if supports else ["does not support partial"])

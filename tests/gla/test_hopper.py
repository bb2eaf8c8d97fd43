"""The scan for Hopper. Gluon has no interpreter, so these need that GPU."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moda_backends.gla import hopper, launchers
from moda_dispatch import gla_attention
from tests.gla.harness import Case, check, run
from tests.gla.test_gla import CASES, GATES
from tests.harness import cast, needs_hopper

pytestmark = [pytest.mark.kernels, needs_hopper]
WIDE = Case("head", tq=450, dim=128, v_dim=72)  # Its chunks go round every ring of buffers.
EDGES = ["default", "no states", "one step", "packed steps", "grouped heads", "no sequences"]
EDGES += ["one head of q and k, packed", "S4 empty sequences", "G3 unused rows"]


@pytest.fixture
def only_on_hopper(at_any_length):
    with mock.patch.object(launchers, "_scan", side_effect=AssertionError("not in Gluon")):
        yield


@pytest.mark.parametrize("gate", ["head", None])
@pytest.mark.parametrize("name", EDGES)
def test_matches_the_recurrence(gate, name, deterministic, only_on_hopper):
    check("triton", replace(CASES[name], gate=gate, dim=128, v_dim=72, layout="contiguous"))


@pytest.mark.parametrize("name", GATES)
def test_extreme_gates(name, only_on_hopper):
    args = replace(WIDE, **GATES[name]).arguments()
    assert (check("triton", args)["dg"][args["g"] == -math.inf] == 0).all()


@pytest.mark.parametrize(
    ("gate", "dim", "v_dim"),
    [("head", 8, 40), ("head", 64, 64), ("head", 256, 128), (None, 200, 256)],
)
def test_head_sizes(gate, dim, v_dim, deterministic, only_on_hopper):
    case = replace(WIDE, gate=gate, dim=dim, v_dim=v_dim, heads=4, group=2)
    check("triton", replace(case, tq=700, cu=(0, 1, 65, 65, 129, 640)))


def test_values_too_wide_for_its_backward(at_any_length):
    with mock.patch.object(hopper, "forward", wraps=hopper.forward) as forward:
        check("triton", replace(WIDE, v_dim=320))
    assert forward.called


def test_a_nan_stays_in_its_sequence(only_on_hopper):
    args = replace(WIDE, cu=(0, 100, 200, 450)).arguments()
    clean = gla_attention(**args)
    for name in "qkvg":
        args[name].detach()[:, 100:200] = math.nan
    out, state = gla_attention(**args)
    assert out[:, 100:200].isnan().all()
    out[:, 100:200], state[1] = clean[0][:, 100:200], clean[1][1]
    assert torch.equal(out, clean[0]) and torch.equal(state, clean[1])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_long_call_takes_it_unasked(compiled):
    args = replace(WIDE, batch=2, tq=2100, heads=4, group=4).arguments()
    exact = run("torch", cast(args, torch.float64))
    operator = torch.compile(gla_attention, fullgraph=True) if compiled else gla_attention
    with mock.patch.object(launchers, "_scan", side_effect=AssertionError("not in Gluon")):
        results = run("auto", args, operator)
    for name, value in exact.items():
        assert (results[name] - value).norm() < torch.finfo(torch.bfloat16).eps * value.norm()


def test_the_gradient_of_a_sum(only_on_hopper):
    args = replace(WIDE, final=False).arguments()
    out, inputs = gla_attention(**args), [args[name] for name in "qkvg"]
    expected = torch.autograd.grad(out, inputs, torch.ones_like(out), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(out.sum(), inputs), expected))

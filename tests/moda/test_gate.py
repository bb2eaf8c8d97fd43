"""`depth_gate`, beyond the cases of test_parity.py."""

import functools

import pytest
import torch

from moda_dispatch import moda_attention
from moda_dispatch.nn import DepthStream, record_depth_share
from tests import models
from tests.harness import BACKENDS, DEVICE, OWN_BACKENDS, Case, check, needs_gpu, run
from tests.models import assert_same, concatenated, gradients, loss_of, streamed
from tests.stream.test_ledger import MODES


def gated(case, gate, bias):
    args = case.arguments()
    args["depth_gate"].detach().copy_(torch.tensor(gate))
    # With all on depth the bias's gradient cancels to 0, which no flash backward's does exactly.
    args["depth_bias"].detach().fill_(bias)
    args["depth_bias"].requires_grad_(bias < 100)
    return args


biases = pytest.mark.parametrize("bias", [0.0, 100.0, -100.0], ids=["even", "all depth", "none"])


@biases
@pytest.mark.parametrize("backend", BACKENDS)
def test_gates_of_nothing_and_everything(backend, bias):
    check(backend, gated(Case(gate=True, bias=True), [0.0, 1.0, 1e-3, -1e-3], bias))


@biases
@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_gates_beyond_those(backend, bias):
    case = Case(gate=True, bias=True, dtype=torch.float32)
    check(backend, gated(case, [2.0, -1.0, 1.5, 3.0], bias))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_where_the_keys_weights_cancel(backend):
    """With a gate of 2 and half the attention on depth, the sequence has no weight left."""
    args = gated(Case(tq=1, slots=1, gate=True, bias=True, dtype=torch.float32), 2.0, 0.0)
    args["depth_k"].detach()[:, :, 0] = args["k"].detach()
    check(backend, args)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_a_gate_that_16_bits_round_away_still_learns(backend):
    args = gated(Case(gate=True, bias=True), 1e-5, 0.0)
    got = check(backend, args)
    alone = moda_attention(args["q"], args["k"], args["v"], backend=backend)
    assert (got["out"] - alone).abs().max() < 1e-2 < got["ddepth_gate"].abs().min()


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_overlapped(backend, overlapping):
    check(backend, Case(gate=True, bias=True, sinks=True))
    assert overlapping.call_count >= 2


@needs_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dim", [64, 128])
def test_at_training_size(backend, dim):
    check(backend, Case(tq=1500, heads=8, dim=dim, slots=40, gate=True, bias=True))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_with_no_gradient(backend):
    args = Case(gate=True).arguments()
    with torch.no_grad():
        out = moda_attention(**args, backend=backend)
    assert torch.equal(out, run(backend, args)["out"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"return_lse": True}, "there is no lse to return"),
        ({"depth_gate": torch.zeros(3, device=DEVICE)}, r"depth_gate must be \[Hq\] = \[4\]"),
        ({"depth_gate": 0.5}, "depth_gate must be a tensor"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moda_attention(**Case(gate=True).arguments() | change)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        *(("torch", mode) for mode in ("eager", "compiled")),
        *(pytest.param("triton", x, marks=pytest.mark.kernels) for x in MODES if "dyn" not in x),
    ],
)
def test_in_blocks(backend, mode):
    options = {"depth_gate": 0.3, "depth_bias": 0.0, "qk_norm": True, "backend": backend}
    stack = models.blocks(3, torch.float32, DEVICE, slot_layers=(0, 2), **options)
    x, each = models.tokens(1, 3, like=stack), functools.partial(streamed, call=MODES[mode]())
    got = gradients(stack, x, lambda: loss_of(each(stack, x)))
    assert_same(got, gradients(stack, x, lambda: loss_of(concatenated(stack, x))), 1e-4)
    assert got["1.attention.depth_gate"].all()


def test_the_recorded_share_is_at_most_the_gate():
    q, gate = torch.randn(1, 3, 2, 16), torch.tensor([0.25, 0.5])
    with record_depth_share(torch.nn.Identity()) as shares:
        stream = DepthStream.append(DepthStream.empty(1), q, q)
        DepthStream.attend(stream, q, q, q, depth_gate=gate, depth_bias=torch.full((2,), 50.0))
    torch.testing.assert_close(shares[0], gate.expand(1, 3, 2))

"""The one launch that follows a serving engine's own attention kernel."""

import math

import pytest
import torch

from moda_backends.core.gpu import describe
from moda_backends.moda import serving
from tests import reference
from tests.harness import DEVICE, Case, Expected, cast

pytestmark = pytest.mark.kernels
CASES = {
    "plain": {},
    "no slots yet": {"slots": 0, "sinks": True},
    "every option": {"bias": True, "gate": True, "sinks": True, "softcap": 2.0, "scale": 0.4},
    "several tiles of slots": {"slots": 70, "dim": 128, "gate": True, "tq": 2},
    "odd sizes": {"heads": 18, "kv_heads": 6, "dim": 24, "layout": "sliced", "bias": True},
    "a group taller than a tile": {"heads": 40, "dim": 256, "tq": 2},
}


@pytest.fixture(autouse=True, params=[10**6, 1, 0.01], ids=["short", "longer", "long"])
def step(request, monkeypatch):
    gpu = describe(torch.device(DEVICE))._replace(sms=request.param)
    monkeypatch.setattr(serving, "describe", lambda _: gpu)


def served(args, writes=True, spoil=lambda lse: None):
    """Returns out, and the slots with a spare token and two spare places."""
    sequence = cast(args, torch.float64) | {"depth_k": None, "sinks": None, "depth_gate": None}
    del sequence["return_lse"]
    out, lse = reference.moda(**sequence)
    q, k, v, *held = (args[x][0] for x in ("q", "k", "v", "depth_k", "depth_v"))
    out, lse, readable = out[0].to(q.dtype), lse[0].float(), held[0].shape[1]
    slots = q.new_full((len(q) + 1, readable + 2, 2, *k.shape[1:]), math.nan)
    slots[:-1, :readable] = torch.stack(held, 2)
    options = map(args.get, ("softcap", "sinks", "depth_bias", "depth_gate"))
    logits = serving.Logits(args["scale"] or q.shape[2] ** -0.5, *options)
    spoil(lse)
    serving.step(out, lse, q, (k, v), slots, readable, writes, logits)
    return out, slots


def inputs(**sizes):
    args = Case(batch=1, **sizes).arguments()
    return {name: x.detach() if torch.is_tensor(x) else x for name, x in args.items()}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_reference_and_writes_one_slot(name):
    args = inputs(**CASES[name])
    out, slots = served(args)
    Expected(args).check({"out": out[None]})
    assert torch.equal(slots[:-1, -2], torch.stack([args["k"][0], args["v"][0]], 1))
    assert slots[-1].isnan().all() and slots[:, -1].isnan().all()


def test_a_layer_that_only_reads_writes_nothing():
    assert served(inputs(), writes=False)[1][:, -2:].isnan().all()


def test_each_token_may_have_its_own_bias_and_gate():
    args = inputs(tq=2, bias=True, gate=True)
    other = args | {x: args[x].flip(0) for x in ("depth_bias", "depth_gate")}
    mixed = {x: torch.stack([args[x], other[x]]) for x in ("depth_bias", "depth_gate")}
    expected = torch.stack([served(args)[0][0], served(other)[0][1]])
    assert torch.equal(served(args | mixed)[0], expected)


def test_rows_that_pad_a_graph_gain_no_nan():
    junk = torch.tensor([math.nan, math.inf, -math.inf], device=DEVICE)
    out, _ = served(inputs(sinks=True), spoil=lambda lse: lse[:, -3:].copy_(junk))
    assert out.isfinite().all()


def test_the_cache_gets_each_token_that_has_a_place():
    k, v = (inputs(tq=5, heads=3, kv_heads=3, dim=24, layout="sliced")[x][0] for x in "kv")
    cache = k.new_zeros(3, 3, 6, 48)
    expected, places = cache.clone(), torch.tensor([13, -1, 0, 11], device=DEVICE)
    expected[[2, 0, 1], :, [1, 0, 5]] = torch.cat([k, v], -1)[[0, 2, 3]]
    serving.write_cache(*cache.transpose(1, 2).chunk(2, -1), k, v, places)
    assert torch.equal(cache, expected)

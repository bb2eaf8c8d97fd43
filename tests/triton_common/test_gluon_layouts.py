"""Each Gluon kernel, with each tensor in a layout of its own, at every head size that it takes.

Triton compiles anew for what it knows of strides and addresses, and only a GPU runs the result.
"""

import math
import random
from unittest import mock

import pytest
import torch

from moda_backends.gla import launchers as gla_launchers
from moda_backends.hstu import launchers
from moda_backends.moda import depth, eight_bit, hopper, overlap
from moda_backends.moda.call import DepthGrads, Entry, Upstream
from moda_dispatch import depth_attention, gla_attention, hstu_attention
from tests.gla import harness as gla
from tests.harness import Case, Expected, needs_hopper, upstream_gradients, validated
from tests.hstu import harness as hstu

pytestmark = [pytest.mark.kernels, needs_hopper]
HALVES = (torch.bfloat16, torch.float16)


def laid_out(values, draw, in_bulk=False):
    """A copy with drawn strides and address, among NaN. Bulk copies need 16-byte alignment."""
    unit, order = 8 if in_bulk else draw.choice((1, 2, 4, 8, 8, 16)), list(range(values.ndim))
    shuffled = values.ndim - (in_bulk or draw.random() < 0.9)
    order[:shuffled] = draw.sample(order[:shuffled], shuffled)
    strides, size = [0] * values.ndim, 1
    for axis in reversed(order):
        strides[axis] = size
        size = (math.ceil(size * values.shape[axis] / unit) + draw.choice((0, 1, 1, 2))) * unit
    start = unit * draw.choice((0, 0, 1, 3))
    spare = math.nan if values.is_floating_point() else -1
    memory = values.new_full((start + size,), spare)
    return memory.as_strided(values.shape, strides, start).copy_(values.detach())


def check_some(expected, results):
    expected.check(expected.exact | results)


@pytest.mark.parametrize("dim", range(33, 129))
def test_hstu(dim):
    draw = random.Random(dim)
    v_dim = draw.choice((dim, dim, 64, draw.randint(33, 128)))
    options = {"targets": (9, 0, 30), "window": draw.choice((0, 150)), "causal": dim % 5 > 0}
    case = hstu.Case((300, 41, 459), dim=dim, v_dim=v_dim, dtype=draw.choice(HALVES), **options)
    args = case.arguments()
    call, expected = validated(args, hstu_attention), hstu.expected(args)
    (dout,) = upstream_gradients([expected.exact["out"].to(case.dtype)], case.dtype)

    def drawn(*walked):
        tensors = {"q": call.q, "k": call.k, "v": call.v, "dout": dout}
        tensors = {name: laid_out(x, draw, name in walked) for name, x in tensors.items()}
        return tensors.pop("dout"), call._replace(**tensors)

    with mock.patch.object(launchers, "launch", side_effect=AssertionError("not in Gluon")):
        gradient, each = drawn("k", "v")
        results = {"out": launchers.forward(each)[0]}
        results["dq"] = launchers.backward_queries(each, {}, gradient)
        if max(dim, v_dim) > 64:
            gradient, each = drawn("q", "dout")
            results["dk"], results["dv"] = launchers.backward_keys(each, {}, gradient)
    check_some(expected, results)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (48, 48), (128, 64)])
def test_hstu_on_a_slice_of_a_wider_projection(dim, v_dim, dtype):
    args = hstu.Case((300, 41, 459), dim=dim, v_dim=v_dim, dtype=dtype).arguments()
    wider = torch.nn.functional.pad(args["q"].detach(), (0, 8), value=math.nan)
    hstu.check("triton", args | {"q": wider[..., :dim].requires_grad_()})


@pytest.mark.parametrize("dim", range(40, 129, 8))
def test_hstu_in_one_pass(dim):
    draw = random.Random(dim)
    options = {"window": draw.choice((0, 70)), "context": draw.choice((0, 3, 140))}
    options |= {"targets": (9, 0, 0, 230), "causal": dim % 3 > 0, "spare_rows": 150}
    options |= {"full": options["window"] and draw.choice((0, 40)), "dtype": draw.choice(HALVES)}
    case = hstu.Case((300, 41, 0, 959), dim=dim, v_dim=draw.choice((dim, 64, 8)), **options)
    args = case.arguments()
    call, expected = validated(args, hstu_attention), hstu.expected(args)
    (dout,) = upstream_gradients([expected.exact["out"].to(case.dtype)], case.dtype)
    q, k, v, dout = (laid_out(x, draw, in_bulk=True) for x in (*call[:3], dout))
    grads = launchers.backward_in_one_pass(call._replace(q=q, k=k, v=v), dout)
    check_some(expected, dict(zip(("dq", "dk", "dv"), grads, strict=True)))


@pytest.mark.parametrize("dim", [*range(40, 129, 8), 136, 192, 248])
def test_gla(dim, at_any_length):
    draw = random.Random(dim)
    sizes = {"dim": dim, "v_dim": draw.randrange(8, 129, 8), "group": draw.choice((1, 2, 3, 6))}
    sizes |= draw.choice(({"batch": 2}, {"cu": (0, 70, 70, 400)}))
    args = gla.Case("head", tq=420, heads=6, **sizes).arguments()
    call, expected = validated(args, gla_attention), gla.expected(args)
    call = call._replace(**{x: laid_out(getattr(call, x), draw, in_bulk=True) for x in "qkv"})
    call = call._replace(g=laid_out(call.g, draw), initial_state=laid_out(call.initial_state, draw))
    with mock.patch.object(gla_launchers, "_scan", side_effect=AssertionError("not in Gluon")):
        out, state = gla_launchers.forward(call)
        dout, dstate = upstream_gradients([out, state], out.dtype)
        grads = gla_launchers.backward(call, laid_out(dout, draw, True), laid_out(dstate, draw))
    expected.check({"out": out, "state": state} | {f"d{name}": x for name, x in grads.items()})


SEQUENCES = {
    "dense": {},
    "key ranges": {"tk": 900, "kv_start": (37, 260), "kv_end": (890, 265)},
    "packed": {"cu_q": (0, 130, 130, 135, 600), "cu_k": (0, 200, 290, 290, 580)},
    "masks": {"shown": 0.7, "first_key": (0, 100, 390)},
}


@pytest.mark.parametrize("kind", SEQUENCES)
@pytest.mark.parametrize("dim", range(40, 129, 8))
def test_sequence(dim, kind):
    draw = random.Random(f"{dim} {kind}")
    kv_heads, dtype = draw.randint(1, 3), draw.choice(HALVES)
    sizes = {"heads": kv_heads * draw.choice((1, 1, 2, 3, 4, 8, 16)), "kv_heads": kv_heads}
    sizes |= {"dim": dim, "v_dim": draw.choice((dim, dim, 64, 8)), "tq": draw.randint(600, 800)}
    sizes["slots"] = (
        draw.choice((None, draw.randint(1, 40))) if kind in ("dense", "packed") else None
    )
    rule = {"causal": draw.random() < 0.7, "window": draw.choice((None, None, 1, 150))}
    args = Case(dtype=dtype, lse=True, **sizes, **rule, **SEQUENCES[kind]).arguments()
    call, expected = validated(args), Expected(args)
    given = [name for name in ("q", "k", "v", "depth_k", "depth_v") if name in args]
    call = call._replace(**{x: laid_out(getattr(call, x), draw, in_bulk=True) for x in given})
    out, lse = hopper.forward(call)
    dout, dlse = upstream_gradients([out, lse], dtype)
    upstream = Upstream(laid_out(out, draw), lse, laid_out(dout, draw, in_bulk=True), dlse)
    results = dict(zip(("dq", "dk", "dv"), hopper.backward(call, upstream), strict=True))
    if call.current_depth:
        depth.backward(call, upstream, DepthGrads(None, None, None), results["dq"])
    results |= {"out": out, "lse": lse}
    check_some(expected, {x: y.view(expected.exact[x].shape) for x, y in results.items()})


def from_the_ledger(entry, call):
    """The slots' gradients that an entry stands for."""
    q, dout = entry.vectors.double().unbind(2)
    dlogits, weights = entry.coefficients[:, :, : call.current_depth].double().unbind(-1)
    products = (dlogits * call.scale, q), (weights, dout)
    return [
        (a[..., None] * b[:, :, None]).unflatten(3, (-1, call.group)).sum(4) for a, b in products
    ]


@pytest.mark.parametrize("kind", ["dense gradient", "ledger", "8 bits"])
@pytest.mark.parametrize("dim", range(8, 129, 8))
def test_depth(dim, kind):
    draw = random.Random(f"{dim} {kind}")
    kv_heads, dtype = draw.randint(1, 4), draw.choice(HALVES)
    sizes = {"heads": kv_heads * draw.randint(1, 8), "kv_heads": kv_heads, "dim": dim}
    args = Case(tq=50, tk=0, slots=draw.randint(1, 40), dtype=dtype, lse=True, **sizes).arguments()
    if kind == "8 bits":  # Steps that the dtype holds exactly, so that no rounding is in the way.
        for name in ("depth_k", "depth_v"):
            args[name].detach().mul_(32).round_().clamp_(-127, 127).div_(32)[..., 0] = 127 / 32
    expected = Expected(args)
    call = validated({name: args[name] for name in ("q", "depth_k", "depth_v")}, depth_attention)
    slots = (call.depth_k, call.depth_v)
    slots = eight_bit.encode(*slots) if kind == "8 bits" else slots
    keys, values = (laid_out(x, draw, in_bulk=True) for x in slots)
    given = depth.DepthCall.of(
        call._replace(q=laid_out(call.q, draw), depth_k=keys, depth_v=values)
    )

    def blank(like, in_bulk=False):
        return laid_out(torch.full_like(like, math.nan), draw, in_bulk)

    def queue():
        return depth.Queue(call.q.new_zeros(overlap.kernels.QUEUE_SIZE, dtype=torch.int32), 0)

    out, lse = blank(call.q), torch.full(call.lse_shape, math.nan, device=call.q.device)
    dout, dlse = upstream_gradients([out, lse], dtype)
    upstream = Upstream(out, lse, laid_out(dout, draw), dlse)
    if kind == "dense gradient":
        grads = DepthGrads(blank(call.depth_k, True), blank(call.depth_v, True), None)
    else:
        coefficients = out.new_empty(*out.shape[:2], 40, out.shape[2], 2)
        entry = Entry(blank(torch.stack([out, out], 2)), coefficients, 0, 40)
        grads = DepthGrads(None, None, None, entry)
    targets = depth.targets_for(call, upstream, grads, None)._replace(dq=blank(call.q))
    with mock.patch.object(depth, "_launch", side_effect=AssertionError("not in Gluon")):
        overlap._depth_forward(given, out, lse, queue())
        overlap._depth_backward(given, upstream, targets, queue())
    dkeys, dvalues = grads[:2] if grads.entry is None else from_the_ledger(grads.entry, call)
    results = {"out": out, "lse": lse, "dq": targets.dq, "ddepth_k": dkeys, "ddepth_v": dvalues}
    check_some(expected, results)

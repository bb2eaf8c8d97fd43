"""The sequence kernels for Hopper. Their plans run anywhere, and the rest only on that GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from moda_backends.hstu import launchers as hstu_launchers
from moda_backends.moda import hopper, sequence
from moda_backends.moda.call import Upstream, empty_results
from moda_backends.moda.kernels import plan
from moda_backends.triton_common import launch, launch_cache, one_pass_launch, sums
from moda_dispatch import hstu_attention
from tests import reference
from tests.harness import DEVICE, Case, check, needs_hopper, run, validated
from tests.hstu import harness as hstu

pytestmark = pytest.mark.kernels
LONG = Case(tq=450, heads=2, kv_heads=1, slots=None)
MASKS = {
    "causal": LONG,
    "both ways": replace(LONG, causal=False, tk=300, dim=128),
    "a window": replace(LONG, window=200, tk=700, dim=128),
    "more queries": replace(LONG, tk=130),
    "key ranges": replace(LONG, tk=600, kv_start=(37, 260), kv_end=(590, 265)),
    "documents": replace(LONG, first_key=(0, 20, 330), dim=128),
    "any first keys": replace(LONG, first_key=()),
    "holes": replace(LONG, shown=0.99),
    "nearly all hidden": replace(LONG, shown=0.01),
    "packed": replace(LONG, cu_q=(0, 300, 300, 305, 440), cu_k=(0, 280, 290, 290, 430)),
}


def visible(call):
    """[B, Tq, Tk], from the reference's weights."""
    q, k = (torch.zeros(*x.shape[:2], 1, 1, device=DEVICE) for x in call[:2])
    v = torch.eye(k.shape[1], device=DEVICE)[None, :, None].expand(len(k), -1, -1, -1)
    options = {"causal": call.causal, "window": call.window}
    if call.cu_seqlens_q is not None:
        options |= {"cu_seqlens_q": call.cu_seqlens_q, "cu_seqlens_k": call.cu_seqlens_k}
        return reference.moda_packed(q[0], k[0], v[0], **options)[0][None, :, 0] > 0
    options |= {x: getattr(call, x) for x in ("kv_start", "kv_end", "key_mask", "first_key")}
    return reference.moda(q, k, v, **options)[0][:, :, 0] > 0


def records_from(module, launcher, kernel, which=0):
    """Runs only the portable kernels of a launcher, and returns the records that one writes."""
    plans = []

    def start(launched, programs, *args, **options):
        plans.extend([args[which]] if launched is kernel else ())
        if "maxnreg" not in options:
            launch_cache.start(launched, programs, *args, **options)

    with mock.patch.object(module, "start", start), torch.no_grad():
        with mock.patch.object(one_pass_launch.Backward, "run"):
            with mock.patch("moda_backends.triton_common.compiling._compile"):
                launcher()
    return [(sums.Place(*x[:4]), x[4:]) for x in plans[0].view(-1, 32)[1:].tolist()]


def check_steps(seen, held, starts, step, stop, clear):
    """For the rows of `seen` that a tile holds. Steps are needed at both ends, and no others."""
    rest = seen[held].clone()
    for start in starts:
        if clear[0] <= start and start + step <= clear[1]:
            assert rest[:, start : min(start + step, stop)].all()
        assert start not in (starts[0], starts[-1]) or rest[:, start : start + step].any()
        rest[:, start : min(start + step, stop)] = False
    assert not rest.any()


@pytest.mark.parametrize("name", MASKS)
def test_the_forward_plan(name):
    call = validated(MASKS[name].arguments())
    seen, owners = visible(call), torch.zeros(call.q.shape[:2])
    tokens = 96 if call.q.shape[3] == 64 else 64
    for place, fields in records_from(hopper, lambda: hopper.forward(call), plan.of_queries):
        meets = plan.Meets(*fields[:10])
        owned = slice(place.first, min(place.first + tokens, place.own_end))
        owners[place.batch, owned] += 1
        steps = range(meets.start, meets.stop, 128)
        if name in ("causal", "both ways", "a window", "more queries", "documents", "packed"):
            check_steps(seen[place.batch], owned, steps, 128, meets.stop, fields[3:5])
        else:  # With masks, a step may hold only keys that the band hides.
            inside = seen[place.batch, owned, meets.start : meets.stop]
            assert inside.sum() == seen[place.batch, owned].sum()
            assert seen[
                place.batch, owned, max(meets.start, meets.clear_start) : max(meets.clear_stop, 0)
            ].all()
    assert (owners == 1).all()


@pytest.mark.parametrize("name", MASKS)
def test_the_backward_plan(name):
    call = validated(MASKS[name].arguments())
    seen, owners, step = visible(call).mT, torch.zeros(call.k.shape[:2]), 8192 // call.q.shape[3]
    out, lse = (x.zero_() for x in empty_results(call))
    launcher = lambda: hopper.backward(call, Upstream(out, lse, out, None))  # noqa: E731
    queries = records_from(hopper, launcher, plan.for_backward)
    for place, fields in records_from(hopper, launcher, plan.for_backward, 1):
        meets, owned = (
            plan.Meets(*fields[:10]),
            slice(place.first, min(place.first + 128, place.own_end)),
        )
        owners[place.batch, owned] += 1
        held, steps = (
            slice(place.first + place.shift, meets.end),
            range(meets.start, meets.stop, step),
        )
        assert seen[place.batch, held].sum() == seen[place.batch, owned].sum()
        assert (
            seen[place.batch, held, meets.start : meets.stop].sum() == seen[place.batch, held].sum()
        )
        clear = seen[
            place.batch,
            held,
            max(meets.start, meets.clear_start) : max(min(meets.stop, meets.clear_stop), 0),
        ]
        assert clear.all() and (len(clear) == 128 or not clear.numel())
        for number, token in enumerate(steps, meets.block):
            assert queries[number][0][:2] == (place.batch, token)
    assert (owners == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False},
        {"context": 3, "targets": (200, 0, 0)},
        {"window": 70, "context": 3, "full": 9},
    ],
    ids=str,
)
def test_hstus_backward_plan(options):
    from moda_backends.hstu.kernels.one_pass import of_keys

    case = hstu.Case((700, 0, 141), dim=128, heads=1, spare_rows=5, **options)
    call = validated(case.arguments(), hstu_attention)
    rules = zip(case.lengths, case.targets or (0, 0, 0), strict=True)
    blocks = [hstu.mask(*x, case.context, case.window, case.full, case.causal) for x in rules]
    seen, owners = torch.block_diag(*blocks, torch.zeros(5, 5, dtype=bool)).T, torch.zeros(846)
    launcher = lambda: hstu_launchers.backward_in_one_pass(call, call.q)  # noqa: E731
    for place, (end, token, stop, *rest) in records_from(hstu_launchers, launcher, of_keys):
        owners[place.first : min(place.first + 128, place.own_end)] += 1
        starts = []
        while token < stop:
            starts.append(token)
            token += 64
            for start, after in (rest[3:5], rest[5:7]):
                token = after if token == start else token
        check_steps(seen, slice(place.first, end), starts, 64, stop, rest[:2])
        assert all(seen[place.first : end, x : x + 64].any() for x in starts)
    assert (owners == 1).all()


@triton.jit
def _hold(source, target):
    cells = tl.arange(0, 4096)
    block = sums.as_held(tl.load(source + cells).reshape([64, 64]))
    tl.store(target + cells, block.reshape([4096]))


def test_each_block_of_the_sums_returns_to_its_tokens():
    """Two heads of one tile of 64 x 128 queries, then dk and dv of 128 x 128."""
    blocks, total = torch.randn(2, 12, 64, 64, device=DEVICE)
    for block, held in zip(blocks, total, strict=True):
        _hold[(1,)](block, held)
    records = torch.zeros(2, 64, dtype=torch.int32, device=DEVICE)
    records[:, 32:36] = torch.tensor([[0, 0, 60, 0], [0, 2, 120, 5]])
    dq, dk, dv = (torch.zeros(1, 130, *x, device=DEVICE) for x in ((2, 72), (1, 72), (1, 40)))
    sizes = 2.0, 4.0, 1, 1, 2, 1, 64, 128, 128, 72, 40
    sums.finish[(12,)](*map(launch.view, (dq, dk, dv)), total, *records, *sizes)
    wide = torch.cat([blocks[::2], blocks[1::2]], 2)
    keys, values = wide[2:].view(2, 128, 128).roll(5, 1)[:, :118]
    assert torch.equal(dq[0, :60], 2 * wide[:2, :60, :72].transpose(0, 1))
    assert torch.equal(dk[0, 2:120, 0], 2 * keys[:, :72])
    assert torch.equal(dv[0, 2:120, 0], 4 * values[:, :40])
    assert not any(x.any() for x in (dq[0, 60:], dk[0, :2], dk[0, 120:], dv[0, 120:]))


@pytest.mark.parametrize(
    ("change", "forward", "backward"),
    [
        ({}, True, True),
        ({"tq": 1024}, True, False),
        ({"tq": 1024, "dim": 72}, True, True),
        ({"window": 100}, False, False),
        ({"tq": 1, "tk": 4096, "dim": 128}, False, False),
        ({"dim": 32}, False, False),
        ({"dim": 76}, False, False),
        ({"layout": "misaligned"}, False, False),
        ({"softcap": 9.0}, False, False),
        ({"dtype": torch.float32}, False, False),
    ],
    ids=str,
)
def test_which_calls_take_them(change, forward, backward, monkeypatch):
    monkeypatch.setattr(launch, "has_known_gluon", lambda: True)
    monkeypatch.setattr(launch, "describe", lambda _: mock.Mock(capability=90))
    call = validated(replace(LONG, **{"batch": 1, "tq": 4096} | change).arguments())
    assert (sequence.suits_hopper(call), sequence.suits_one_pass(call)) == (forward, backward)


def test_narrow_values_take_one_pass_too(monkeypatch):
    monkeypatch.setattr(launch, "has_known_gluon", lambda: True)
    monkeypatch.setattr(launch, "describe", lambda _: mock.Mock(capability=90))
    call = validated(replace(LONG, batch=1, tq=1024, dim=128, v_dim=32).arguments())
    out, lse = empty_results(call)
    with mock.patch.object(hopper, "backward") as spy:
        assert sequence.backward(call, Upstream(out, lse, out, None)) is spy.return_value


ON_THE_GPU = MASKS | {
    "slots": replace(LONG, slots=9, current_depth=7, heads=8, lse=True),
    "packed slots": replace(MASKS["packed"], slots=3, dim=128),
    "gate and sinks": replace(LONG, slots=3, gate=True, sinks=True, bias=True),
    "more jobs than SMs": replace(LONG, tq=1500, heads=24, kv_heads=8, slots=2),
}


@needs_hopper
@pytest.mark.parametrize("name", ON_THE_GPU)
def test_for_hopper(name, at_any_length):
    with mock.patch.object(sequence, "launch", side_effect=AssertionError("not in Gluon")):
        check("triton", ON_THE_GPU[name])


@needs_hopper
def test_deterministic_mode_keeps_two_passes_even_after_one_was_cached(at_any_length, request):
    args = ON_THE_GPU["more jobs than SMs"].arguments()
    others = hstu.Case((1500, 900), dim=64, heads=8).arguments()

    def gradients():
        return [*run("triton", args).values(), *run("triton", others, hstu_attention).values()]

    for _ in range(5):
        gradients()
    request.getfixturevalue("deterministic")
    first = gradients()
    for _ in range(9):
        assert all(map(torch.equal, gradients(), first))

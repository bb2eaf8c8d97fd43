"""HSTU attention against float64, and the faults of the original that it must not have."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from moda_backends.hstu import pytorch as in_pytorch
from moda_backends.triton_common.tiles import Tiles
from moda_dispatch import BackendUnavailable, compat, explain, hstu_attention
from tests.harness import (
    DEVICE,
    HALF,
    ON_GPU,
    OWN_BACKENDS,
    needs_gpu,
    needs_hopper,
    upstream_gradients,
    validated,
)
from tests.hstu import harness as hstu
from tests.hstu.harness import Case, check, expected, results_of, run
from tests.models import assert_same

every_backend = pytest.mark.parametrize("backend", OWN_BACKENDS)
ALL_OPTIONS = Case((150, 0, 40), (20, 0, 3), context=5, window=30, full=9, scaling_seq_len=7)
CASES = {
    "default": Case(),
    "every option": ALL_OPTIONS,
    "every option, not causal": replace(ALL_OPTIONS, causal=False),
    "every option, float32": replace(ALL_OPTIONS, dtype=torch.float32, heads=1),
    "H1 not causal": Case((120, 37, 5, 64), (20, 3, 1, 7), causal=False),
    "H3 a short max_seq_len": Case((150, 9), max_seq_len=8),
    "H4 strided channels": Case(layout="reversed"),
    "H5 odd head sizes": Case(dim=72, v_dim=24),
    "H5 gradients in cached mode": Case((37, 5, 18), (3, 0, 9), window=4, delta=5),
    "delta over several tiles": Case((150, 140), (9, 0), context=20, delta=135, heads=1),
    "delta of a middle size": Case((70, 40), delta=33),
    "delta of one": Case(delta=1, spare_rows=3),
    "delta of none": Case(delta=0),
    "wide heads": Case((70, 3), dim=256, v_dim=128, heads=1),
    "wide values": Case((70, 3), dim=8, v_dim=256, heads=1),
    "heads outermost": Case(layout="outer"),
    "sliced": Case(layout="sliced"),
    "misaligned": Case(layout="misaligned"),
    "empty sequences": Case((0, 0, 9, 0, 20, 0), (0, 0, 9, 0, 1, 0)),
    "unused rows": Case(spare_rows=140),
    "no tokens": Case((0, 0)),
    "no sequences": Case((), (), spare_rows=3),
    "context into the targets": Case((9, 12), (5, 5), context=7),
    "huge lengths": Case(context=0, window=10**30, full=2**40),
    "negative alpha": Case(alpha=-0.4),
    "huge logits, float32": Case(alpha=900.0, dtype=torch.float32),
    "large logits": Case(alpha=40.0),
}


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(backend, name, deterministic):
    args = CASES[name].arguments()
    results = run(backend, args)
    expected(args | {x: min(args[x], 999) for x in hstu.LENGTHS}).check(results)


@every_backend
@pytest.mark.parametrize("logit", [-4, -8, -12])
def test_small_weights_keep_their_relative_accuracy(backend, logit):
    args = Case((100,), alpha=logit / 16).arguments()
    for name in "qk":
        args[name].detach().mul_(0.05).add_(1)
    check(backend, args | {"scaling_seq_len": 1})


@every_backend
def test_float16_has_room_for_a_scaled_loss(backend):
    args = Case((40,), dim=64, dtype=torch.float16, max_seq_len=1024).arguments()
    out = hstu_attention(**args, backend=backend)
    (dout,), inputs = upstream_gradients([out], torch.float16), [args[name] for name in "qkv"]
    scaled = torch.autograd.grad(out, inputs, 2048 * dout)
    for got, name in zip(scaled, ("dq", "dk", "dv"), strict=True):
        assert_same(got, 2048 * expected(args).exact[name], torch.finfo(torch.float16).eps)


@every_backend
def test_the_output_can_be_changed_in_place(backend):
    args = Case((9,), heads=1, dtype=torch.float32).arguments()
    expected(args).check(results_of(hstu_attention(**args, backend=backend).add_(0), args))


@st.composite
def cases(draw, dtypes, longest, shapes=True):
    lengths = draw(st.lists(st.integers(0, longest), min_size=1, max_size=3))
    sizes = st.integers(0, 5) | st.integers(0, longest)
    targets = draw(st.none() | st.tuples(*(st.integers(0, n) for n in lengths)))
    delta = draw(st.none() | st.integers(0, min(lengths)))
    fields = {name: draw(sizes) for name in ("context", "window", "full", "spare_rows")}
    fields["causal"] = delta is not None or draw(st.booleans())
    fields["scaling_seq_len"] = draw(st.none() | st.integers(1, 9))
    if shapes:
        fields |= {name: draw(st.sampled_from([8, 16, 24])) for name in ("dim", "v_dim")}
        fields["layout"] = draw(st.sampled_from(["contiguous", "reversed", "misaligned"]))
    return Case(tuple(lengths), targets, delta=delta, dtype=draw(st.sampled_from(dtypes)), **fields)


@settings(max_examples=200)
@given(cases([torch.float64, torch.float32, HALF], longest=150))
def test_torch_over_the_mask_options(case):
    check("torch", case)


def with_tiles(rows, keys):
    return mock.patch("moda_backends.hstu.launchers.hstu_tiles", lambda *_: Tiles(rows, keys, 4, 2))


@pytest.mark.kernels
@pytest.mark.parametrize("tiles", [(16, 32), (32, 16), *[None] * ON_GPU], ids=str)
def test_triton_over_the_mask_options(tiles):
    @settings(max_examples=60 if ON_GPU else 10, phases=[Phase.generate])
    @given(cases([HALF], longest=500 if ON_GPU else 60, shapes=False))
    def matches(case):
        check("triton", replace(case, heads=2 if ON_GPU else 1))

    if tiles is None:
        return matches()
    with with_tiles(*tiles):
        matches()


@contextlib.contextmanager
def in_gluon():
    from moda_backends.hstu import hopper

    with mock.patch.object(hopper, "launch", wraps=hopper.launch) as spy:
        yield
    assert spy.called


@needs_hopper
@pytest.mark.kernels
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (40, 104)])
def test_the_kernel_for_hopper_over_the_mask_options(dim, v_dim, deterministic):
    @settings(max_examples=40, phases=[Phase.generate])
    @given(cases([HALF], longest=500, shapes=False), st.sampled_from(["outer", "contiguous"]))
    def matches(case, layout):
        check("triton", replace(case, dim=dim, v_dim=v_dim, layout=layout))

    with in_gluon():
        matches()


@pytest.mark.kernels
@pytest.mark.parametrize("delta", [None, 20])
def test_a_sequence_of_nan_leaves_its_neighbours_alone(delta):
    args = Case((70, 30, 50), causal=delta is not None, delta=delta, dim=64).arguments()
    clean, spoilt = run("triton", args), slice(70, 100)
    queries = spoilt if delta is None else slice(delta, 2 * delta)
    for name, rows in (("q", queries), ("k", spoilt), ("v", spoilt)):
        args[name].detach()[rows] = torch.nan
    for name, result in run("triton", args).items():
        rows = queries if name in ("out", "dq") else spoilt
        assert result[rows].isnan().all()
        assert torch.equal(result[: rows.start], clean[name][: rows.start])
        assert torch.equal(result[rows.stop :], clean[name][rows.stop :])


@pytest.mark.kernels
@pytest.mark.parametrize("tiles", [(16, 16), (16, 32), (32, 16), (64, 128), (128, 32)], ids=str)
@pytest.mark.parametrize("delta", [None, 25])
def test_targets_with_a_window_under_every_tile(tiles, delta):
    with with_tiles(*tiles):
        check("triton", Case((70,), (40,), window=5, delta=delta, heads=1))


@every_backend
def test_gradients_are_ordinary_tensors(backend):
    assert not any(x.is_inference() for x in run(backend, Case().arguments()).values())


@pytest.mark.kernels
def test_dq_is_summed_in_float32():
    """With q = 0 every slope is 1/2. After the first key, each tile adds too little for 16 bits."""
    args = Case((129,), heads=1, delta=1, alpha=2.0, max_seq_len=1).arguments()
    q, k, v = (args[name].detach() for name in "qkv")
    q.zero_(), v.fill_(1 / 16), k.fill_(torch.finfo(HALF).eps / 64)
    k[0] = 1
    with with_tiles(16, 16):
        (dq,) = torch.autograd.grad(hstu_attention(**args, backend="triton").sum(), args["q"])
    assert (dq == 1 + 2 * torch.finfo(HALF).eps).all()


@needs_gpu
@every_backend
def test_beyond_cuda_grid_limits(backend):
    few = Case((2, 3, 0, 1), (1, 0, 0, 1), heads=4).arguments()
    copies, alone = 17_500, check(backend, few)
    args = few | {x: few[x].detach().repeat(copies, 1, 1).requires_grad_() for x in "qkv"}
    lengths = few["seq_offsets"].diff().repeat(copies)
    args["seq_offsets"] = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    args["num_targets"] = few["num_targets"].repeat(copies)
    out = hstu_attention(**args, backend=backend)
    (dout,) = upstream_gradients([alone["out"]], HALF)
    grads = torch.autograd.grad(out, [args[x] for x in "qkv"], dout.repeat(copies, 1, 1))
    for got, exact in zip((out, *grads), alone.values(), strict=True):
        torch.testing.assert_close(got, exact.repeat(copies, 1, 1))


@needs_gpu
def test_offsets_beyond_32_bits():
    args = Case((3, 2)).arguments()
    memory = torch.empty(2**32 + 96, dtype=HALF, device=DEVICE)
    for index, name in enumerate("qkv"):
        view = memory.as_strided((5, 2, 16), (2**30, 16, 1), 32 * index)
        args[name] = view.copy_(args[name].detach()).detach().requires_grad_()
    check("triton", args)


@needs_gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_long_sequences(dim, dtype):
    case = Case((1500, 1, 700), (200, 1, 0), context=70, dim=dim, dtype=dtype)
    for change in ({}, {"window": 300, "full": 100}, {"window": 300, "causal": False}):
        check("triton", replace(case, **change))


@every_backend
@pytest.mark.parametrize("dim", [16, *[64] * ON_GPU])
def test_malformed_bounds_on_the_gpu_are_forced_into_shape(backend, dim, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr("moda_dispatch.arguments.unread_offsets", lambda name, x, *_: x)
        monkeypatch.setattr("moda_dispatch.hstu._fitting", lambda x, *_: x)
    args = Case((30, 0, 10), (0, 0, 10), dim=dim).arguments()
    bad = {"seq_offsets": (7, 30, -5, 2**40), "num_targets": (-3, 2, 2**35)}
    bad = {name: torch.tensor(x, device=DEVICE) for name, x in bad.items()}
    expected(args).check(run(backend, args | bad))
    check(backend, Case((30, 2, 0), (4, 1, 0), delta=5, dim=dim))  # Rows with no token get zeros.
    args = Case((30, 10, 0), delta=5, dim=dim).arguments()
    expected(args).check(run(backend, args | {"seq_offsets": bad["seq_offsets"][[0, 1, 3, 2]]}))


@pytest.mark.kernels
def test_the_longest_sequences_are_scheduled_first():
    from moda_backends.hstu.launchers import _plan

    lengths = (5, 40, 0, 70, 40, *[3] * 300, 33)
    plan = _plan(call_for(Case(lengths, spare_rows=20)), None, 16)
    table = plan[len(lengths) + 1 :].view(-1, 2).tolist()
    runs = [(z, [tile for _, tile in run]) for z, run in itertools.groupby(table, lambda x: x[0])]
    sizes = [*lengths, 0]
    assert [z for z, _ in runs] == sorted(range(len(sizes)), key=lambda z: (z // 256, -sizes[z]))
    for z, tiles in runs:
        assert tiles == list(range(len(tiles)))
        assert 16 * len(tiles) >= (*lengths, 20)[z]


def call_for(case):
    return validated(case.arguments(), hstu_attention)


def test_the_torch_backend_does_not_pad():
    lengths = (2000, *[10] * 200)
    call = call_for(Case(lengths, heads=1, dim=8))
    work = [logits.numel() for _, _, logits, _ in in_pytorch._Problem(call).tiles()]
    assert sum(work) < 2 * sum(n * n for n in lengths) < len(lengths) * max(lengths) ** 2 / 50


def test_the_torch_backend_keeps_its_chunks_small(monkeypatch):
    monkeypatch.setattr(in_pytorch, "GPU_LOGITS" if ON_GPU else "CPU_LOGITS", 1000)
    check("torch", ALL_OPTIONS)
    tiles = in_pytorch._Problem(call_for(ALL_OPTIONS)).tiles()
    assert max(logits.numel() for _, _, logits, _ in tiles) <= 1000


def cpu(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 60, 2, 16)}, ValueError, r"q must be \[total, H, D\]"),
        ({"k": torch.zeros(60, 1, 16)}, ValueError, r"k must be .* = \[60, 2, 16\]"),
        ({"v": torch.zeros(59, 2, 16)}, ValueError, r"v must be .* = \[60, 2, 16\]"),
        ({"v": torch.zeros(60, 2, 0)}, ValueError, "Dv must be at least 1"),
        ({"v": torch.zeros(60, 2, 16, device=DEVICE)}, TypeError, "v must have q's dtype"),
        ({"seq_offsets": [0, 60]}, TypeError, "seq_offsets must be a tensor"),
        ({"seq_offsets": cpu(0.0, 60.0)}, TypeError, "seq_offsets must be int32 or int64"),
        ({"seq_offsets": cpu(0, 9, 5)}, ValueError, "seq_offsets must never fall"),
        ({"seq_offsets": cpu(0, 61)}, ValueError, "seq_offsets must end within the 60"),
        ({"num_targets": cpu(1, 1)}, ValueError, r"num_targets must be \[Z\] = \[3\]"),
        ({"num_targets": cpu(1, 6, 1)}, ValueError, "got 6 for the 5 tokens of sequence 1"),
        ({"num_targets": cpu(1, 1, -1)}, ValueError, "num_targets must be from 0"),
        ({"max_seq_len": 0}, ValueError, "max_seq_len must be at least 1"),
        ({"max_seq_len": cpu(37)[0]}, TypeError, "max_seq_len must be an int"),
        ({"scaling_seq_len": -1}, ValueError, "scaling_seq_len must be at least 1"),
        ({"alpha": float("nan")}, ValueError, "alpha must be finite"),
        ({"max_attn_len": -1}, ValueError, "max_attn_len must be at least 0"),
        ({"contextual_seq_len": 1.0}, TypeError, "contextual_seq_len must be an int"),
        ({"min_full_attn_seq_len": -2}, ValueError, "min_full_attn_seq_len must be at least 0"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"delta_q": True, "causal": False}, ValueError, "delta_q needs causal=True"),
        ({"delta_q": True}, ValueError, "its 20 new tokens, but sequence 1 has 5"),
        ({"delta_q": True, "seq_offsets": cpu(*range(8))}, ValueError, "each of the 7 sequences"),
        ({"backend": "flash"}, ValueError, "auto, triton, torch; got 'flash'"),
    ],
)
def test_bad_input(change, error, message):
    args = Case().arguments()
    with pytest.raises(error, match=message):
        hstu_attention(**args | {"seq_offsets": args["seq_offsets"].cpu()} | change)


def test_triton_objects_to_wide_heads():
    args = Case(dim=264).arguments()
    assert explain(hstu_attention, **args).chosen == "torch"
    with pytest.raises(BackendUnavailable, match="head sizes up to 256, got 264"):
        hstu_attention(**args, backend="triton")


def through(module, args):
    names = ("max_seq_len", "alpha", "q", "k", "v", "seq_offsets", "causal", "num_targets")
    names += ("max_attn_len", "contextual_seq_len")
    if args["delta_q"]:
        return module.triton_cached_hstu_mha(*(args[x] for x in names if x != "causal"))
    return module.triton_hstu_mha(*(args[x] for x in names), True)


@pytest.mark.parametrize("change", [{}, {"causal": False}, {"delta": 4}], ids=str)
def test_the_legacy_entry_points(change):
    args = Case(targets=(3, 1, 2), context=2, window=6, **change).arguments()
    expected(args).check(results_of(through(compat, args), args))


@needs_gpu
@pytest.mark.parametrize("delta", [None, 16])
def test_agrees_with_the_original(delta):
    original = pytest.importorskip("legacy_hstu")
    args = Case((300, 37, 128), (20, 3, 1), context=4, dim=128, delta=delta).arguments()
    if delta:  # The original's cached mode has no backward.
        args |= {name: args[name].detach() for name in "qkv"}
    results = [results_of(through(module, args), args) for module in (original, compat)]
    expected(args).check_agreement(*results)

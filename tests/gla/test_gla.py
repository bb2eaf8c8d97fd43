"""Gated linear attention against its recurrence, and the faults that it must not have."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from moda_dispatch import Backend, BackendUnavailable, explain, gla, gla_attention, register_backend
from tests.gla.harness import Case, check, expected, results_of, run
from tests.harness import DEVICE, HALF, ON_GPU, OWN_BACKENDS, needs_gpu

every_backend = pytest.mark.parametrize("backend", OWN_BACKENDS)
every_gate = pytest.mark.parametrize("gate", ["channel", "head"])
CASES = {
    "default": Case(batch=2, heads=2),
    "no states": Case(initial=False, final=False, scale=-0.3),
    "float32": Case(dtype=torch.float32),
    "gates in 16 bits": Case(gate_dtype=HALF),
    "odd sizes": Case(tq=40, dim=136 if ON_GPU else 72, v_dim=72 if ON_GPU else 40),
    "strided channels": Case(tq=40, heads=2, layout="reversed"),
    "misaligned": Case(tq=40, heads=2, dim=8, layout="misaligned"),
    "one step": Case(batch=2, heads=2, tq=1, dim=72, v_dim=40, layout="sliced"),
    "one step, no states": Case(tq=1, initial=False, final=False),
    "packed steps": Case(heads=2, tq=3, dim=72, v_dim=40, cu=(0, 1, 2, 3), layout="sliced"),
    "uneven packed steps and unused rows": Case(tq=6, cu=(0, 0, 3, 3, 4, 4, 4)),
    "grouped heads": Case(tq=40, heads=4, group=2, layout="outer", strong=(3,)),
    "one head of q and k, packed": Case(tq=45, heads=3, group=3, cu=(0, 5, 40), strength=10),
    "grouped steps": Case(batch=2, heads=6, group=3, tq=1),
    "no tokens": Case(tq=0),
    "no samples": Case(batch=0),
    "S4 empty sequences": Case(cu=(0, 0, 5, 5, 70, 70)),
    "G3 unused rows": Case(tq=90, cu=(0, 13, 20)),
    "no sequences": Case(tq=3, cu=(0,)),
}


@every_backend
@every_gate
@pytest.mark.parametrize("name", CASES)
def test_matches_the_recurrence(backend, gate, name, deterministic):
    check(backend, replace(CASES[name], gate=gate))


GATES = {
    "zero": {"strength": 0},
    "S1 slightly positive": {"strength": 0, "constant": 1e-3},
    "positive": {"constant": 0.1},
    "unscaled": {"strength": 1},
    "strong": {"strength": 10},
    "-28": {"strength": 0, "constant": -28},
    "-1e4": {"strength": 0, "constant": -1e4},
    "G1 S2 resets": {
        "spikes": ((0, -28), (9, -1e4), (64, -math.inf), (77, -1e9), (129, -math.inf))
    },
    "many resets": {"spikes": tuple((token, -math.inf) for token in range(3, 60, 2))},
    "a rise after a reset": {"spikes": ((3, -math.inf), (5, 4), (6, -4))},
}


@every_backend
@every_gate
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("name", GATES)
def test_extreme_gates(backend, gate, dtype, name):
    args = Case(
        gate, tq=130 if ON_GPU or "G1" in name else 40, dtype=dtype, **GATES[name]
    ).arguments()
    results = check(backend, args)
    assert (results["dg"][args["g"] == -math.inf] == 0).all()


STRONG_CHANNELS = {
    "the last": (87,),
    "two lists": tuple(range(1, 88, 4)),
    "a tile among mild ones": tuple(range(33, 64)),
    "the ragged tile, and a few": (0, 31, 32, *range(66, 88)),
}


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [HALF, *[torch.float32] * ON_GPU], ids=str)
@pytest.mark.parametrize("name", STRONG_CHANNELS)
def test_strong_channels_among_mild_ones(name, dtype, deterministic):
    case = Case(dim=88, v_dim=16, dtype=dtype, strong=STRONG_CHANNELS[name])
    check("triton", replace(case, tq=150, cu=(0, 70, 140)) if ON_GPU else replace(case, tq=40))


@every_backend
@every_gate
def test_a_nan_gate_is_not_taken_for_a_reset(backend, gate):
    results = run(backend, Case(gate, tq=9, spikes=((4, math.nan),)).arguments())
    assert results["out"][:, 4:].isnan().all()


@every_backend
def test_no_gate_equals_gates_of_zero(backend):
    args = Case("head", tq=130, strength=0).arguments()
    gated = run(backend, args)
    del args["g"]
    for name, result in check(backend, args).items():
        torch.testing.assert_close(result, gated[name])


@every_backend
@every_gate
def test_a_state_beyond_float16s_range(backend, gate):
    args = Case(gate, tq=40, dtype=torch.float16, scale=1e-5, final=False).arguments()
    args["initial_state"].detach().mul_(1e6)
    exact = gla_attention(**args | {x: args[x].double() for x in "qkv"}, backend="torch")
    assert (gla_attention(**args, backend=backend) - exact).norm() < 1e-3 * exact.norm()


@every_backend
@pytest.mark.parametrize("gate", ["channel", "head", None])
def test_prefill_then_decode_equals_one_call(backend, gate):
    def in_pieces(initial_state, scale, return_state, backend, **tensors):
        outs, state = [], initial_state
        for span in (slice(37), slice(37, 38), slice(38, 39), slice(39, None)):
            piece = {name: x[:, span] for name, x in tensors.items()}
            out, state = gla_attention(
                **piece, initial_state=state, return_state=True, backend=backend
            )
            outs.append(out)
        return torch.cat(outs, 1), state

    args = Case(gate, tq=43, dtype=torch.float32, spikes=((38, -math.inf),)).arguments()
    expected(args).check(run(backend, args, in_pieces))


@every_backend
def test_a_gradient_through_the_final_state_alone(backend):
    args = Case(tq=9, dtype=torch.float32).arguments()
    exact = {name: x.double() if torch.is_tensor(x) else x for name, x in args.items()}
    got = results_of(gla_attention(**args, backend=backend)[1], args)
    wanted = results_of(gla_attention(**exact, backend="torch")[1].float(), args)
    torch.testing.assert_close(got, wanted)


@every_backend
def test_states_and_gates_keep_their_own_dtypes(backend):
    args = Case("head", tq=9).arguments()
    args["initial_state"] = args["initial_state"].detach().to(HALF).requires_grad_()
    results = check(backend, args)
    dtypes = [results[name].dtype for name in ("state", "dg", "dinitial_state")]
    assert dtypes == [torch.float32, torch.float32, HALF]


@st.composite
def cases(draw, dtypes, longest, shapes):
    tokens = draw(st.integers(0, longest))
    spike = st.tuples(st.integers(0, tokens), st.sampled_from([-math.inf, -1e4, -28, 0.5]))
    cuts = draw(st.none() | st.lists(st.integers(0, tokens), max_size=4))
    fields = {
        "gate": draw(st.sampled_from(["channel", "head", None])),
        "dtype": draw(st.sampled_from(dtypes)),
        "strength": draw(st.sampled_from([1 / 16, 0, 1, 5])),
        "spikes": tuple(draw(st.lists(spike, max_size=3))),
        "scale": draw(st.sampled_from([None, 0.3, -1.0])),
        "batch": draw(st.integers(1, 2)) if cuts is None else 1,
        "cu": None if cuts is None else (0, *sorted(cuts)),
    }
    if shapes:
        fields |= {name: draw(st.sampled_from([8, 16, 24])) for name in ("dim", "v_dim")}
        fields |= {name: draw(st.booleans()) for name in ("initial", "final")}
        fields["layout"] = draw(st.sampled_from(["contiguous", "outer", "reversed"]))
    return Case(tq=tokens, **fields)


@settings(max_examples=100)
@given(cases([torch.float64, torch.float32, HALF], longest=140, shapes=True))
def test_torch_over_random_cases(case):
    check("torch", case)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_triton_over_random_cases(dtype):
    # On a GPU, each new shape compiles four kernels. Shrinking would take minutes.
    @settings(max_examples=30 if ON_GPU else 10, phases=[Phase.generate])
    @given(cases([dtype], longest=200 if ON_GPU else 70, shapes=not ON_GPU))
    def matches(case):
        check("triton", case)

    matches()


@needs_gpu
@every_gate
@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"),
    [(128, 128, HALF), (64, 64, HALF), (512, 320, HALF), (128, 64, torch.float16)],
    ids=str,
)
def test_full_size_heads(gate, dim, v_dim, dtype):
    case = Case(gate, tq=330, dim=dim, v_dim=v_dim, dtype=dtype, gate_dtype=dtype)
    steps = {"tq": 3, "cu": (0, 1, 2, 3)}
    for change in ({}, {"strength": 1, "spikes": ((100, -math.inf),)}, steps):
        check("triton", replace(case, **change))


@needs_gpu
@every_gate
def test_beyond_32_bits_and_cuda_grid_limits(gate):
    args = Case(gate, batch=3, tq=5).arguments()
    memory = torch.empty(2**31 + 3 * 160, dtype=HALF, device=DEVICE)
    for index, name in enumerate("qkv"):
        view = memory.as_strided((3, 5, 2, 16), (2**30, 32, 16, 1), 160 * index)
        args[name] = view.copy_(args[name].detach()).detach().requires_grad_()
    check("triton", args)
    check("triton", Case(gate, batch=35_000, tq=2))


@pytest.mark.kernels
@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_mild_gates_and_single_steps_take_their_short_cuts():
    from triton.runtime.interpreter import interpreter_builder as builder

    def products(**change):
        with mock.patch.object(builder, "create_dot", wraps=builder.create_dot) as spy:
            gla_attention(**Case(**{"tq": 32} | change).arguments(), backend="triton")
        return spy.call_count

    assert products(tq=3, cu=(0, 1, 2, 3)) == 0
    assert 0 == products(tq=1) < products(gate="head") < products() < products(strength=50)


@pytest.mark.kernels
@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize(
    ("strong", "widths"),
    [((), []), ((5,), [16]), (range(5, 128, 10), [16]), ((0, *range(40, 96)), [32, 32, 16])],
    ids=["none", "one", "a tenth", "two tiles and one"],
)
def test_only_strong_channels_take_the_tree(name, strong, widths):
    from moda_backends.gla.kernels import tree

    with mock.patch.object(tree, name, wraps=getattr(tree, name)) as spy:
        run("triton", Case(tq=32, dim=128, v_dim=16, strong=tuple(strong)).arguments())
    assert [int(call.args[1].shape[1]) for call in spy.call_args_list] == widths


@pytest.mark.kernels
def test_the_backward_does_not_apply_the_gates_again():
    from moda_backends.gla import launchers

    args = Case().arguments()
    result = gla_attention(**args, backend="triton")
    with mock.patch.object(launchers, "_gated", side_effect=AssertionError):
        expected(args).check(results_of(result, args))


def zeros(*shape, **options):
    return torch.zeros(shape, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(9, 2, 16)}, ValueError, r"q must be \[B, T, Hk, K\]"),
        ({"k": zeros(2, 9, 1, 16)}, ValueError, r"k must be .* = \[2, 9, 2, 16\]"),  # S5
        ({"v": zeros(2, 8, 2, 8)}, ValueError, r"v must be .* = \[2, 9, 2, 8\]"),
        ({"v": zeros(2, 9, 2, 8)}, TypeError, "v must have q's dtype"),
        ({"v": zeros(2, 9, 2, 0)}, ValueError, "V must be at least 1"),
        ({"g": zeros(2, 9)}, ValueError, r"g must be \[B, T, H, K\] or \[B, T, H\]"),
        ({"g": zeros(2, 2, 9)}, ValueError, r"g must be \[B, T, H\] = \[2, 9, 2\]"),
        ({"g": zeros(2, 9, 2, 8)}, ValueError, r"g must be .* = \[2, 9, 2, 16\]"),
        ({"g": zeros(2, 9, 2, dtype=torch.int64)}, TypeError, "g must have a floating-point"),
        ({"g": -0.1}, TypeError, "g must be a tensor"),
        ({"initial_state": zeros(2, 2, 8, 16)}, ValueError, r"= \[2, 2, 16, 8\]"),  # G2
        ({"initial_state": zeros(2, 16, 8)}, ValueError, r"initial_state must be \[N, H, K, V\]"),
        ({"initial_state": zeros(2, 2, 16, 8).to("meta")}, ValueError, "initial_state must be on"),
        ({"cu_seqlens": torch.tensor([0, 9])}, ValueError, "packed as B = 1, got B = 2"),
        ({"scale": math.inf}, ValueError, "scale must be finite"),
        ({"return_state": 1}, TypeError, "return_state must be True or False"),
        ({"backend": "cudnn"}, ValueError, "auto, triton, torch; got 'cudnn'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        gla_attention(**Case(batch=2, tq=9, heads=2, v_dim=8).arguments() | change)


@pytest.mark.parametrize("heads", [0, 3, 8])
def test_heads_that_form_no_groups(heads):
    with pytest.raises(ValueError, match=f"must divide v's, got {heads} and 4"):
        gla_attention(zeros(1, 9, heads, 16), zeros(1, 9, heads, 16), zeros(1, 9, 4, 16))


def test_a_users_backend_gets_grouped_heads_only_if_it_says_so(monkeypatch):
    monkeypatch.setattr(gla.REGISTRY, "backends", dict(gla.REGISTRY.backends))
    monkeypatch.setattr(gla.REGISTRY, "added", [])
    for name, supports in (("old", ()), ("new", ("group",))):
        register_backend(gla_attention, Backend(name, print, lambda call: (), supports))
    plain, grouped = (
        explain(gla_attention, **Case(heads=2, group=x).arguments()).objections for x in (1, 2)
    )
    assert not plain["old"] and not grouped["new"]
    assert list(grouped["old"]) == ["does not support group"]


def test_each_packed_sequence_needs_a_state():
    args = Case(tq=9, cu=(0, 4, 9)).arguments()
    with pytest.raises(ValueError, match=r"initial_state must be .* = \[2, "):
        gla_attention(**args | {"initial_state": args["initial_state"][:1]})


def test_triton_objects_to_wide_heads():
    args = Case(tq=2, dim=520, v_dim=8).arguments()
    assert explain(gla_attention, **args).chosen == "torch"
    with pytest.raises(BackendUnavailable, match="head sizes up to 512, got 520"):
        gla_attention(**args, backend="triton")

"""flash-linear-attention's entry points."""

import inspect
import math

import pytest
import torch

from moda_dispatch import compat
from tests.gla.harness import Case, expected, reference, results_of
from tests.harness import DEVICE, cast, needs_gpu
from tests.models import assert_same


def through_chunk_gla(function, args, v_first=False):
    state = args.get("initial_state")
    if v_first and state is not None:
        state = state.mT.contiguous()
    options = (args["scale"], state, args["return_state"], v_first, args.get("cu_seqlens"))
    out, state = function(*(args[name] for name in "qkvg"), *options)
    assert state.is_contiguous() if args["return_state"] else state is None
    return results_of(out if state is None else (out, state.mT if v_first else state), args)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("change", [{}, {"cu": (0, 4, 4, 9)}, {"initial": False, "final": False}])
def test_chunk_gla(v_first, change):
    args = Case(tq=9, v_dim=8, scale=0.3, **change).arguments()
    expected(args).check(through_chunk_gla(compat.chunk_gla, args, v_first))


@pytest.mark.parametrize(("v_first", "layout"), [(False, "K, V"), (True, "V, K")])
def test_a_transposed_state_is_refused(v_first, layout):
    args = Case(tq=9, v_dim=8).arguments()
    state = args["initial_state"] if v_first else args["initial_state"].mT
    with pytest.raises(ValueError, match=rf"initial_state must be \[N, H, {layout}\]"):
        compat.chunk_gla(*(args[x] for x in "qkvg"), initial_state=state, state_v_first=v_first)


def test_intermediate_states_are_refused():
    args = Case(tq=9).arguments()
    with pytest.raises(ValueError, match="return_intermediate_states must be False"):
        compat.chunk_gla(*(args[x] for x in "qkvg"), return_intermediate_states=True)


def stateless(gate="head", **fields):
    return Case(gate, initial=False, final=False, **{"tq": 9, "heads": 2} | fields).arguments()


def simple(function, args, **options):
    options |= {name: args.get(name) for name in ("q", "k", "v", "g", "scale", "cu_seqlens")}
    return function(**options)


@pytest.mark.parametrize("gate", ["head", None])
def test_parallel_simple_gla(gate):
    args = stateless(gate)
    out, attentions = simple(compat.parallel_simple_gla, args)
    assert attentions is None
    expected(args).check(results_of(out, args))


def test_parallel_simple_gla_refuses_a_gate_for_each_channel():
    with pytest.raises(ValueError, match=r"g must be \[B, T, H\]"):
        simple(compat.parallel_simple_gla, stateless("channel"))


@pytest.mark.parametrize(
    "change",
    [{}, {"gate": None}, {"cu": (0, 3, 3, 7)}, {"spikes": ((2, 0.5), (4, -math.inf), (6, -1e9))}],
    ids=str,
)
def test_attentions_and_their_gradients(change):
    args = stateless(dtype=torch.float32, **change)
    args["v"].requires_grad_(False)
    _, attentions = simple(compat.parallel_simple_gla, args, output_attentions=True)
    exact = cast(args, torch.float64)
    # With a one-hot value for each token, the output is the weights.
    one_hot = torch.eye(9, dtype=torch.float64, device=DEVICE)[None, :, None].expand(1, 9, 2, 9)
    weights = reference(**exact | {"v": one_hot}).transpose(1, 2)
    assert_same(results_of(attentions, args), results_of(weights.float(), exact))


@pytest.mark.parametrize("eighth", [False, None, torch.tensor([0, 4, 9])], ids=str)
def test_the_eighth_argument_is_head_first_or_offsets_on_the_cpu(eighth):
    args = stateless(cu=(0, 4, 9))
    inputs = (args[name] for name in "qkvg")
    out, _ = compat.parallel_simple_gla(*inputs, None, False, args["cu_seqlens"], eighth)
    expected(args).check(results_of(out, args))


# Each function's arguments after q, k and v, in fla 0.6.2's order.
STATES = "scale initial_state output_final_state"
RECURRENT = f"{STATES} reverse state_v_first cu_seqlens out"
ORDERS = {
    "chunk_gla": f"g {STATES} state_v_first cu_seqlens cu_seqlens_cpu return_intermediate_states",
    "fused_recurrent_gla": f"gk gv {RECURRENT}",
    "chunk_simple_gla": f"g g_gamma {STATES} state_v_first cu_seqlens cu_seqlens_cpu",
    "fused_chunk_simple_gla": f"g g_gamma {STATES} cu_seqlens",
    "fused_recurrent_simple_gla": f"g g_gamma {RECURRENT}",
}


def case_for(name, **fields):
    return Case("head" if "simple" in name else "channel", tq=9, v_dim=8, **fields).arguments()


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("name", ORDERS)
def test_every_argument(name, by_name):
    order = ["q", "k", "v", *ORDERS[name].split()]
    args = case_for(name, scale=0.3, cu=(0, 4, 4, 9) if "cu_seqlens" in order else None)
    turn = (lambda x: x.mT) if "state_v_first" in order else (lambda x: x)
    given = args | {"gk": args["g"], "initial_state": turn(args["initial_state"])}
    given |= {"output_final_state": True, "state_v_first": True, "reverse": False}
    given, function = {x: given.get(x) for x in order}, getattr(compat, name)
    out, state = function(**given) if by_name else function(*given.values())
    expected(args).check(results_of((out, turn(state)), args))


@pytest.mark.parametrize("name", ORDERS)
def test_the_defaults(name):
    args = case_for(name, initial=False, final=False)
    out, state = getattr(compat, name)(*(args[x] for x in "qkvg"))
    assert state is None
    expected(args).check(results_of(out, args))


@pytest.mark.parametrize("name", [x for x in ORDERS if "simple" in x])
def test_a_constant_decay_for_each_head(name):
    args = stateless(None, batch=2, dtype=torch.float32)
    gamma = torch.tensor([-0.1, -0.7], device=DEVICE, requires_grad=True)
    q, k, v = (args[x] for x in "qkv")
    outs = (
        getattr(compat, name)(q, k, v, g_gamma=gamma)[0],
        reference(q, k, v, gamma.repeat(2, 9, 1)),
    )
    results = [(out, *torch.autograd.grad(out.sum(), gamma)) for out in outs]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["fused_recurrent_gla", "fused_recurrent_simple_gla"])
def test_no_gate_and_the_older_name_of_state_v_first(name):
    args = Case(None, tq=9, v_dim=8, initial=False).arguments()
    options = {"output_final_state": True, "transpose_state_layout": True}
    out, state = getattr(compat, name)(*(args[x] for x in "qkv"), **options)
    expected(args).check(results_of((out, state.mT), args))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("parallel_simple_gla", {"head_first": True}, "head_first must be False"),
        ("fused_recurrent_gla", {"gv": torch.ones(1)}, "gv must be None"),
        ("fused_recurrent_gla", {"out": torch.ones(1)}, "out must be None"),
        ("fused_recurrent_gla", {"reverse": True}, "reverse must be False"),
        ("fused_recurrent_simple_gla", {"out": torch.ones(1)}, "out must be None"),
        ("fused_recurrent_simple_gla", {"reverse": True}, "reverse must be False"),
        (
            "chunk_simple_gla",
            {"g_gamma": torch.ones(1), "chunk_size": 32},
            "g or g_gamma, not both",
        ),
    ],
)
def test_options_that_we_lack_are_refused(name, options, message):
    args = case_for(name)
    with pytest.raises(ValueError, match=message):
        getattr(compat, name)(*(args[x] for x in "qkvg"), **options)


def same_signature(original, ours):
    both = [inspect.signature(f).parameters.values() for f in (original, ours)]
    theirs, mine = ({x.name: x.default for x in each if x.kind != x.VAR_KEYWORD} for each in both)
    return theirs.items() <= mine.items()


@needs_gpu
@pytest.mark.parametrize("v_first", [False, True])
def test_chunk_gla_agrees_with_the_original(v_first):
    original = pytest.importorskip("fla.ops.gla").chunk_gla
    assert same_signature(original, compat.chunk_gla)
    args = Case(batch=2, tq=200, dim=128).arguments()
    results = [through_chunk_gla(f, args, v_first) for f in (original, compat.chunk_gla)]
    expected(args).check_agreement(*results)


@needs_gpu
def test_parallel_simple_gla_agrees_with_the_original():
    original = pytest.importorskip("fla.ops.simple_gla").parallel_simple_gla
    assert same_signature(original, compat.parallel_simple_gla)
    args = stateless(batch=2, tq=200, dim=128)
    outs, attentions = zip(
        *(simple(f, args, output_attentions=True) for f in (original, compat.parallel_simple_gla)),
        strict=True,
    )
    assert_same(*attentions, torch.finfo(args["q"].dtype).eps)
    expected(args).check_agreement(*(results_of(out, args) for out in outs))


def test_grouped_heads_are_their_copies():
    q, k, v = torch.randn(3, 1, 9, 4, 16)
    grouped, decay = [x[:, :, ::2] for x in (q, k)], -torch.rand(4)
    copies, g = [x.repeat_interleave(2, 2) for x in grouped], decay.expand(1, 9, 4)
    for function, options in (
        (compat.chunk_simple_gla, {"g_gamma": decay, "output_final_state": True}),
        (compat.parallel_simple_gla, {"g": g, "output_attentions": True}),
    ):
        torch.testing.assert_close(
            function(*grouped, v, **options), function(*copies, v, **options)
        )

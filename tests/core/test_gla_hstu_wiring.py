"""GLA and HSTU under autocast, compilation, CUDA graphs and the rest of PyTorch."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moda_dispatch import Backend, explain, register_backend
from moda_dispatch.operators import _OPERATORS
from tests.gla import harness as gla
from tests.harness import (
    DEVICE,
    HALF,
    ON_GPU,
    OWN_BACKENDS,
    needs_gpu,
    upstream_gradients,
    validated,
)
from tests.hstu import harness as hstu

# For each kind of call: its helpers, a case, and the change that makes it longer.
KINDS = {
    "gla": (gla, gla.Case(batch=2, heads=2, tq=9), {"tq": 11}),
    "simple gla": (gla, gla.Case("head", tq=9, initial=False, final=False), {"tq": 11}),
    "packed gla": (gla, gla.Case(tq=9, cu=(0, 4, 9)), {"tq": 11, "cu": (0, 2, 7, 11)}),
    "hstu": (hstu, hstu.Case((9, 4), (2, 1), context=2, window=3), {"lengths": (11, 6)}),
    "delta hstu": (hstu, hstu.Case((9, 5), delta=3), {"lengths": (11, 6), "delta": 5}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
each_operator = pytest.mark.parametrize("kind", ["gla", "hstu"])
every_backend = pytest.mark.parametrize("backend", OWN_BACKENDS)


def start(kind):
    helpers, case, _ = KINDS[kind]
    return helpers, case.arguments()


@every_backend
@each_operator
def test_autocast_unifies_mixed_dtypes(backend, kind):
    helpers, args = start(kind)
    with torch.autocast(DEVICE, HALF):
        result = helpers.OPERATOR(**args | {x: args[x].float() for x in "qk"}, backend=backend)
        results = helpers.results_of(result, args)
    assert results["out"].dtype == HALF
    helpers.expected(args).check(results)


@every_backend
@pytest.mark.parametrize("kind", ["simple gla", "hstu"])
def test_an_upstream_gradient_of_lazy_zeros(backend, kind):
    helpers, args = start(kind)
    helpers.OPERATOR(**args, backend=backend).sgn().sum().backward()
    assert not any(args[name].grad.any() for name in "qkv")


@every_backend
@every_kind
def test_compile_with_dynamic_shapes(backend, kind):
    torch.compiler.reset()
    helpers, case, longer = KINDS[kind]
    first, second = case.arguments(), replace(case, **longer).arguments()
    compiler = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(helpers.OPERATOR, fullgraph=True, dynamic=True, backend=compiler)
    helpers.expected(first).check(helpers.run(backend, first, compiled))
    # The compiler takes sizes that happen to be equal for the same, so these may need one more.
    with torch.compiler.set_stance("default" if kind == "packed gla" else "fail_on_recompile"):
        results = helpers.run(backend, second, compiled)
    helpers.expected(second).check(results)


@pytest.mark.kernels
def test_a_compiled_packed_call_serves_a_step_too():
    torch.compiler.reset()
    compiled = torch.compile(gla.OPERATOR, fullgraph=True, dynamic=True, backend="aot_eager")
    gla.run("triton", gla.Case(tq=9, cu=(0, 2, 4, 7, 9, 9)).arguments(), compiled)
    args = gla.Case(tq=3, cu=(0, 1, 1, 2, 3, 3)).arguments()
    with torch.compiler.set_stance("fail_on_recompile"):
        results = gla.run("triton", args, compiled)
    gla.expected(args).check(results)


def test_bounds_on_the_cpu_are_checked_under_compile():
    torch.compiler.reset()
    compiled = torch.compile(hstu.OPERATOR, fullgraph=True, backend="aot_eager")
    bounds = {"seq_offsets": torch.tensor([0, 9, 13]), "num_targets": torch.tensor([2, 5])}
    with pytest.raises(ValueError, match="got 5 for the 4 tokens of sequence 1"):
        compiled(**start("hstu")[1] | bounds)


@pytest.mark.kernels
def test_opcheck_with_kept_results():
    test_opcheck("triton_keeping", "gla")


@every_backend
@pytest.mark.parametrize("kind", ["gla", "simple gla", "hstu"])
def test_opcheck(backend, kind):
    helpers, args = start(kind)
    call = validated(args, helpers.OPERATOR)
    forward, backward = (
        getattr(torch.ops.moda_dispatch, f"{kind.split()[-1]}_in_{backend}{x}").default
        for x in ("", "_backward")
    )
    torch.library.opcheck(forward, tuple(call))
    plain = [x.detach() if torch.is_tensor(x) else x for x in call]
    wanted = [name for name, x in call._asdict().items() if torch.is_tensor(x) and x.requires_grad]
    results = forward(*plain)
    torch.library.opcheck(backward, (results[2:], results[:2], " ".join(wanted), *plain))


@every_backend
@each_operator
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_an_expanded_gradient(backend, kind, reentrant):
    helpers, args = start(kind)

    def attend(q):
        result = helpers.OPERATOR(**args | {"q": q}, backend=backend)
        return result[0] if kind == "gla" else result

    out = attend(args["q"])
    wanted = torch.autograd.grad(out, [args["q"], args["k"]], torch.ones_like(out))
    checkpoint(attend, args["q"], use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close((args["q"].grad, args["k"].grad), wanted)


@every_backend
@each_operator
def test_inference_mode(backend, kind):
    helpers, args = start(kind)
    with torch.inference_mode():
        helpers.check(
            backend, {name: x.clone() if torch.is_tensor(x) else x for name, x in args.items()}
        )


@each_operator
def test_a_second_derivative_is_refused(kind):
    helpers, args = start(kind)
    result = helpers.OPERATOR(**args, backend="torch")
    (dq,) = torch.autograd.grad(result[0].sum(), args["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dq.sum().backward()


@every_backend
@each_operator
def test_deterministic_mode(backend, kind, deterministic):
    helpers, case, _ = KINDS[kind]
    if ON_GPU:
        case = replace(case, **{"tq": 1024} if kind == "gla" else {"lengths": (1024, 700)})
    args = case.arguments()
    first = helpers.run(backend, args)
    for _ in range(19 if ON_GPU else 1):
        assert all(map(torch.equal, helpers.run(backend, args).values(), first.values()))


@each_operator
def test_the_environment_and_a_backend_of_ones_own(kind, monkeypatch):
    helpers, args = start(kind)
    registry = _OPERATORS[helpers.OPERATOR].registry
    assert explain(helpers.OPERATOR, **args).chosen == ("triton" if ON_GPU else "torch")
    monkeypatch.setattr(registry, "backends", dict(registry.backends))
    monkeypatch.setattr(registry, "added", [])
    mine = mock.Mock(wraps=registry.backends["torch"].run)
    register_backend(helpers.OPERATOR, Backend("mine", mine, lambda call: ()))
    monkeypatch.setenv("MODA_BACKEND", "flash, Mine")  # flash is another operator's
    helpers.expected(args).check(helpers.run("auto", args))
    assert mine.call_count == 1


@needs_gpu
@every_backend
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gla", {"g": -30}),
        ("packed gla", {"cu_seqlens": (0, 7, 9)}),
        ("hstu", {"seq_offsets": (0, 3, 13), "num_targets": (1, 4)}),
        ("delta hstu", {"seq_offsets": (0, 4, 14)}),
    ],
    ids=str,
)
def test_cuda_graphs_follow_their_inputs(backend, kind, change):
    helpers, args = start(kind)
    inputs = [x for x in args.values() if torch.is_tensor(x) and x.requires_grad]

    def attend():
        result = helpers.OPERATOR(**args, backend=backend)
        return result if isinstance(result, tuple) else (result,)

    def step():
        outputs = attend()
        return *(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, upstream)

    with torch.no_grad():
        upstream = upstream_gradients(attend(), HALF)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for name, values in change.items():
        args[name].detach().copy_(torch.tensor(values))
    graph.replay()
    expected = helpers.expected(args)
    expected.check(dict(zip(expected.exact, results, strict=True)))


@needs_gpu
@every_kind
@pytest.mark.parametrize("bounds_on", ["cuda", "cpu"])
def test_our_kernels_never_wait_for_the_device(kind, bounds_on):
    helpers, args = start(kind)
    bounds = {"cu_seqlens", "seq_offsets", "num_targets"} & set(args)
    args |= {name: args[name].to(bounds_on) for name in bounds}
    results = helpers.check("triton", args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = helpers.OPERATOR(**args)
        out = result[0] if isinstance(result, tuple) else result
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, results["out"])

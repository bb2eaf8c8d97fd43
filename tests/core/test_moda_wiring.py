"""Autocast, compilation, CUDA graphs, checkpointing and the rest of PyTorch."""

import functools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from moda_dispatch import moda_attention, moda_attention_varlen
from tests import reference
from tests.harness import (
    BACKENDS,
    DEVICE,
    HALF,
    INPUTS,
    ON_GPU,
    OWN_BACKENDS,
    VENDORS,
    Case,
    Expected,
    check,
    differentiate,
    needs_gpu,
    objections,
    operator_for,
    run,
    skip_if_it_objects,
    upstream_gradients,
    validated,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)
KINDS = {
    "dense": Case(batch=2),
    "no depth": Case(slots=None),
    "options": Case(window=9, bias=True, lse=True, slots=4, current_depth=2, scale=0.2),
    "ranges": Case(kv_start=(0, 3), kv_end=(7, 5)),
    "packed": Case(cu_q=(0, 4, 6)),
    "on the logits": Case(softcap=2.0, sinks=True, shown=0.7, first_key=(0, 3)),
}


@every_backend
@pytest.mark.parametrize("slots", [None, 3])
def test_autocast_unifies_mixed_dtypes(backend, slots):
    args = Case(tq=9, slots=slots, current_depth=slots and 2).arguments()
    skip_if_it_objects(backend, args)
    wide = {name: args[name].float() for name in ("q", "k", "depth_k") if name in args}
    with torch.autocast(DEVICE, HALF):
        results = differentiate(moda_attention(**args | wide, backend=backend), args, HALF)
    assert results["out"].dtype == HALF
    Expected(args).check(results)


def test_autocast_leaves_float64_alone():
    with torch.autocast(DEVICE, HALF):
        check("torch", Case(tq=9, dtype=torch.float64))


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
@pytest.mark.parametrize("kind", KINDS)
def test_compile_with_dynamic_shapes(backend, kind):
    torch.compiler.reset()
    lengths = (9, 11) if backend == "triton" and not ON_GPU else (33, 47)
    first, second = (replace(KINDS[kind], tq=tq).arguments() for tq in lengths)
    skip_if_it_objects(backend, first)
    # Inductor needs a C++ compiler on the CPU, and only passes our operators through.
    compiler = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(operator_for(first), fullgraph=True, dynamic=True, backend=compiler)
    Expected(first).check(run(backend, first, compiled))
    with torch.compiler.set_stance("fail_on_recompile"):
        results = run(backend, second, compiled)
    Expected(second).check(results)


def test_one_graph_serves_every_current_depth():
    torch.compiler.reset()
    compiled = torch.compile(moda_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    run("torch", Case(tq=5, slots=7, current_depth=3).arguments(), compiled)
    for live in (2, 6, 7):
        args = Case(tq=5, slots=7, current_depth=live).arguments()
        with torch.compiler.set_stance("fail_on_recompile"):
            results = run("torch", args, compiled)
        Expected(args).check(results)


def test_offsets_on_the_cpu_are_checked_under_compile():
    torch.compiler.reset()
    compiled = torch.compile(moda_attention_varlen, fullgraph=True, backend="aot_eager")
    x = torch.zeros(9, 2, 8, device=DEVICE)
    with pytest.raises(ValueError, match="cu_seqlens_q must never fall, got 6 then 5"):
        compiled(x, x, x, cu_seqlens_q=torch.tensor([0, 6, 5]), backend="torch")


@pytest.mark.slow
@pytest.mark.kernels
def test_the_first_call_of_a_process_can_be_compiled():
    code = (
        "from tests.harness import *\n"
        "args = Case(tq=3).arguments()\n"
        "compiled = torch.compile(moda_attention, fullgraph=True, backend='aot_eager')\n"
        "Expected(args).check(run('cudnn,flash,triton' if not ON_GPU else 'auto', args, compiled))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("kind", ["dense", "options", "packed"])
def test_opcheck(backend, kind):
    # It compares runs, so nothing may be NaN.
    case = replace(KINDS[kind], tq=5, layout="outer", cu_q=KINDS[kind].cu_q and (0, 2, 5))
    args = case.arguments()
    skip_if_it_objects(backend, args)
    call = [x.detach().nan_to_num() if torch.is_tensor(x) else x for x in validated(args)]
    forward, backward = (
        getattr(torch.ops.moda_dispatch, f"moda_in_{backend}{x}").default for x in ("", "_backward")
    )
    out, lse = forward(*call)
    wanted = " ".join(name for name, x in zip(INPUTS, call, strict=False) if x is not None)
    torch.library.opcheck(backward, ([out, lse], [torch.randn_like(out), None], wanted, *call))
    for tensor in call[:6]:
        if tensor is not None:
            tensor.requires_grad_()
    if backend not in ("cudnn", "torch_flash"):
        torch.library.opcheck(forward, call)
    else:  # The AOT check sends a gradient into lse, which this backend objects to.
        utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(forward, call, test_utils=utilities)


@every_backend
def test_inference_mode(backend):
    args = Case(tq=9, slots=4, current_depth=3, lse=True).arguments()
    args |= {name: args[name].detach() for name in INPUTS[:5]}
    with torch.inference_mode():
        check(backend, args | {name: args[name].clone() for name in INPUTS[:5]})


def test_a_second_derivative_is_refused():
    args = Case(tq=3).arguments()
    out = moda_attention(**args, backend="torch")
    (dq,) = torch.autograd.grad(out.sum(), args["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dq.sum().backward()


def test_forward_mode_is_refused():
    args = Case(tq=3).arguments()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        dual = forward_ad.make_dual(args["q"].detach(), args["q"].detach())
        moda_attention(**args | {"q": dual}, backend="torch")


def test_function_transforms_are_refused():
    args = Case(tq=3).arguments()
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda q: moda_attention(**args | {"q": q}).sum())(args["q"])


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_tracers_see_one_operator(backend):
    q, k, v, depth_k, depth_v = (Case(tq=3).arguments()[name].detach() for name in INPUTS[:5])
    graph = make_fx(lambda q: moda_attention(q, k, v, depth_k, depth_v, backend=backend))(q)
    assert f"moda_dispatch.moda_in_{backend}" in graph.code


def four_layers(attend, x, wrap):
    """Each layer reads the keys and values of those before it."""
    slots = []
    for _ in range(4):
        kv = x[:, :, :2].roll(1, -1)
        depth = torch.stack(slots, 2) if slots else kv.unsqueeze(2)[:, :, :0]
        x = wrap(lambda x, kv, depth: 0.5 * (x + attend(x, kv, kv, depth, depth)), x, kv, depth)
        slots.append(kv)
    return x


@every_backend
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(backend, reentrant):
    args = Case(batch=1).arguments()
    skip_if_it_objects(backend, args)
    attend, grads = functools.partial(moda_attention, backend=backend), []
    for wrap in (lambda f, *xs: f(*xs), functools.partial(checkpoint, use_reentrant=reentrant)):
        x = args["q"].detach().requires_grad_()
        four_layers(attend, x, wrap).square().sum().backward()
        grads.append(x.grad.float())
    assert (grads[0] - grads[1]).norm() <= torch.finfo(HALF).eps * grads[0].norm()


def layers_over_one_buffer(attend, x, spoil=False):
    buffer = x.new_full((*x.shape[:2], 3, 2, x.shape[3]), torch.nan)
    for layer in range(3):
        kv = x[:, :, :2].roll(1, -1)
        x = 0.5 * (x + attend(x, kv, kv, buffer, buffer, current_depth=layer))
        buffer[:, :, layer] = kv
    if spoil:
        buffer.detach()[0, 2, 1, 1, 5] += 1
    return x


@every_backend
def test_later_slots_can_be_written_before_the_backward(backend):
    args = Case(batch=1, tq=9).arguments()
    skip_if_it_objects(backend, args)
    out = layers_over_one_buffer(functools.partial(moda_attention, backend=backend), args["q"])
    exact = layers_over_one_buffer(lambda *x, **o: reference.moda(*x, **o)[0], args["q"].double())
    got, expected = (torch.autograd.grad(x.square().sum(), args["q"])[0] for x in (out, exact))
    assert (got - expected).float().norm() <= 2 * torch.finfo(HALF).eps * expected.float().norm()


def test_the_graph_lets_go_of_a_buffer_with_spare_slots():
    args = Case(tq=5, slots=4, current_depth=2).arguments()
    depth = args["depth_k"] * 1
    memory = StorageWeakRef(depth.untyped_storage())
    loss = moda_attention(**args | {"depth_k": depth}, backend="torch").sum()
    del depth
    assert not memory.expired()
    loss.backward()
    assert memory.expired()


def test_overwriting_a_live_slot_is_an_error():
    x = torch.randn(1, 9, 4, 8, device=DEVICE, requires_grad=True)
    out = layers_over_one_buffer(moda_attention, x, True)
    with pytest.raises(RuntimeError, match=r"current_depth slots .* were overwritten"):
        out.sum().backward()


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_deterministic_mode(backend, deterministic):
    tokens, runs = (1024, 20) if ON_GPU else (9, 2)
    args = Case(tq=tokens, bias=True).arguments()
    first = run(backend, args)
    for _ in range(runs - 1):
        assert all(map(torch.equal, run(backend, args).values(), first.values()))
    for vendor in VENDORS:
        assert any("deterministic" in reason for reason in objections(vendor, args))


@needs_gpu
@every_backend
@pytest.mark.parametrize(
    ("case", "change"),
    [
        (Case(tq=64), {}),
        (Case(tq=64, cu_q=(0, 20, 64)), {"cu_seqlens_q": (0, 50, 64)}),
        (Case(tq=1, tk=2000, kv_end=(2000, 2000)), {"kv_end": (5, 1500)}),
    ],
    ids=["dense", "packed", "decode"],
)
def test_cuda_graphs_follow_their_inputs(backend, case, change):
    args = case.arguments()
    skip_if_it_objects(backend, args)
    inputs, (dout,) = [args[name] for name in INPUTS[:5]], upstream_gradients([args["q"]], HALF)

    def step():
        out = operator_for(args)(**args, backend=backend)
        return out.detach(), *torch.autograd.grad(out, inputs, dout)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    args["v"].detach().neg_()
    for name, values in change.items():
        args[name].copy_(torch.tensor(values))
    graph.replay()
    expected = Expected(args)
    expected.check(dict(zip(expected.exact, results, strict=True)))


@needs_gpu
@every_backend
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_waits_for_the_device(backend, kind):
    args = KINDS[kind].arguments()
    results = check(backend, args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = operator_for(args)(**args | {"return_lse": False}, backend=backend)
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(out, results["out"], atol=2e-2, rtol=0)


@needs_gpu
def test_offsets_may_stay_on_the_cpu():
    args = KINDS["packed"].arguments()
    check("triton", args | {name: args[name].cpu() for name in ("cu_seqlens_q", "cu_seqlens_k")})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_backend
def test_inputs_on_a_device_that_is_not_current(backend):
    with torch.cuda.device(1):
        args = Case().arguments()
        skip_if_it_objects(backend, args)
    out = moda_attention(**args, backend=backend)
    with torch.cuda.device(1):
        Expected(args).check(differentiate(out, args, HALF))


@needs_gpu
def test_float32_follows_the_matmul_precision(monkeypatch):
    args = Case(dtype=torch.float32).arguments()
    exact = check("triton", args)["out"]
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < (run("triton", args)["out"] - exact).abs().max() < 1e-2

"""Small inputs of the kinds that break attention libraries."""

import math
from dataclasses import replace

import pytest
import torch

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
    run,
    skip_if_it_objects,
    upstream_gradients,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)
own_backends = pytest.mark.parametrize("backend", OWN_BACKENDS)


@every_backend
@pytest.mark.parametrize(
    "change",
    [{"batch": 0}, {"tq": 0}, {"tq": 0, "tk": 4}, {"tk": 0}, {"tk": 0, "slots": None}],
    ids=str,
)
def test_empty_tensors(backend, change):
    check(backend, Case(**{"tq": 5, "lse": backend not in ("cudnn", "torch_flash")} | change))


@every_backend
@pytest.mark.parametrize("change", [{"slots": 0}, {"current_depth": 0}], ids=str)
def test_no_live_slot_is_plain_attention(backend, change):
    results = check(backend, Case(**change))
    plain = {name: x for name, x in results.items() if "depth" not in name}
    Expected(Case(slots=None).arguments()).check(plain)
    assert not results["ddepth_k"].any() and not results["ddepth_v"].any()


@every_backend
def test_unused_slots_get_exactly_zero_gradient(backend):
    results = check(backend, Case(tq=9, slots=8, current_depth=3))
    assert not results["ddepth_k"][:, :, 3:].any() and not results["ddepth_v"][:, :, 3:].any()


@every_backend
@pytest.mark.parametrize("slots", [0, 3])
@pytest.mark.parametrize(("tq", "tk"), [(5, 2), (300 if ON_GPU else 70, 2)])
def test_rows_with_no_key(backend, slots, tq, tk):
    results = check(backend, Case(1, tq, tk, heads=2, kv_heads=1, slots=slots, lse=True))
    keyless = tq - tk
    assert results["lse"][..., :keyless].isneginf().all() == (slots == 0)
    assert results["out"][:, :keyless].any() == (slots > 0)


@every_backend
@pytest.mark.parametrize("tq", [1, 3])
def test_causal_mask_is_aligned_to_the_last_key(backend, tq):
    args = Case(tq=17).arguments()
    args |= {name: args[name].detach() for name in INPUTS[:5]}
    full = Expected(args)
    args |= {name: args[name][:, -tq:] for name in ("q", "depth_k", "depth_v")}
    out = check(backend, args)["out"]
    assert (out - full.exact["out"][:, -tq:]).abs().max() <= full.allowed["out"]


def with_logits_near(case, sequence_logit, depth_logit):
    args = case.arguments()
    with torch.no_grad():
        args["q"][..., 0] = 32
        args["k"][..., 0] = sequence_logit / 4  # the scale is 1/8
        args["depth_k"][..., 0] = depth_logit / 4
    return args


@every_backend
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("tq", "tk"), [(64, 64), (197, 197), (1, 128), *([(192, 192), (64, 128)] if ON_GPU else [])]
)
def test_all_logits_far_below_zero(backend, causal, tq, tk):
    case = Case(1, tq, tk, heads=2, kv_heads=1, causal=causal)
    check(backend, with_logits_near(case, -128, -128))


@every_backend
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("depth_logit", [-228, -128, -28])
def test_depth_logits_far_from_the_rest(backend, dtype, depth_logit):
    check(backend, with_logits_near(Case(1, 64 if ON_GPU else 9, dtype=dtype), -128, depth_logit))


@own_backends
def test_a_bias_of_minus_infinity_turns_depth_off(backend):
    args = Case(tq=9, bias=True).arguments()
    args["depth_bias"].detach()[1] = -math.inf
    assert check(backend, args)["ddepth_bias"][1] == 0


@every_backend
def test_a_transposed_output_gradient(backend):
    """Its sums may run in another order than a contiguous one's, so it can round differently."""
    args = Case().arguments()
    skip_if_it_objects(backend, args)
    out = moda_attention(**args, backend=backend)
    out.register_hook(lambda dout: dout.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0))
    Expected(args).check(differentiate(out, args, HALF))


@every_backend
def test_an_output_gradient_with_strides_of_0(backend):
    args = Case().arguments()
    skip_if_it_objects(backend, args)
    out = moda_attention(**args, backend=backend)
    dout, inputs = out.new_ones(()).expand_as(out), [args[name] for name in INPUTS[:5]]
    odd = torch.autograd.grad(out, inputs, dout, retain_graph=True)
    for got, expected in zip(odd, torch.autograd.grad(out, inputs, dout.contiguous()), strict=True):
        torch.testing.assert_close(got, expected)


@every_backend
@pytest.mark.parametrize("only", INPUTS)
def test_only_one_input_needs_a_gradient(backend, only):
    args = Case(tq=9, bias=True).arguments()
    check(backend, args | {name: args[name].detach() for name in INPUTS if name != only})


@own_backends
def test_gradient_through_lse_alone(backend):
    args = Case(tq=9, dtype=torch.float32, lse=True).arguments()
    (dq,) = torch.autograd.grad(moda_attention(**args, backend=backend)[1].sum(), args["q"])
    lse = reference.moda(*(args[name].double() for name in INPUTS[:5]))[1]
    torch.testing.assert_close(dq, torch.autograd.grad(lse.sum(), args["q"])[0])


@every_backend
def test_broadcast_inputs(backend):
    args = Case(tq=17).arguments()
    for name, axis in (("k", 0), ("v", 2), ("depth_k", 2), ("depth_v", 1)):
        args[name] = args[name].detach().narrow(axis, 0, 1).expand_as(args[name]).requires_grad_()
    check(backend, args)


@own_backends
@pytest.mark.parametrize("name", ["q", "depth_v"])
def test_lazily_negated_inputs(backend, name):
    args = Case(tq=5, dtype=torch.float32).arguments()
    values = args[name].detach()
    args[name] = torch.complex(values, values).conj().imag.requires_grad_()
    assert args[name].is_neg()
    check(backend, args)


@own_backends
def test_an_upstream_gradient_of_lazy_zeros(backend):
    args = Case(tq=5).arguments()
    moda_attention(**args, backend=backend).sgn().sum().backward()
    assert not any(args[name].grad.any() for name in ("q", "k", "v", "depth_k", "depth_v"))


@own_backends
def test_depth_gradients_keep_the_input_layout(backend):
    args = Case(tq=5, layout="outer").arguments()
    assert run(backend, args)["ddepth_k"].stride() == args["depth_k"].stride()


@every_backend
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head or slot"])
def test_strides_beyond_32_bits(backend, axis):
    """The buffer's pages are never touched, so on a CPU it takes no real memory."""
    args = Case(3, 3, heads=3, kv_heads=3).arguments()
    buffer = torch.empty(2**31 + 2**16, dtype=HALF, device=DEVICE)
    for index, name in enumerate(INPUTS[:5]):
        strides = list(args[name].stride())
        strides[axis] = 2**30
        view = buffer.as_strided(args[name].shape, strides, index * 2**13)
        args[name] = view.copy_(args[name].detach()).detach().requires_grad_()
    check(backend, args)


@needs_gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("backend", ["triton", *VENDORS])
def test_depth_over_2_31_elements(backend):
    args = Case(batch=1, tq=128, slots=64).arguments()
    skip_if_it_objects(backend, args)
    expected, dout = Expected(args), upstream_gradients([args["q"]], HALF)[0]
    batch = 2**31 // args["depth_k"].numel() + 1
    inputs = [args[name].detach().repeat_interleave(batch, 0) for name in INPUTS[:5]]
    for tensor in inputs:
        tensor[:-1] *= 0.5
        tensor.requires_grad_()
    out = moda_attention(*inputs, backend=backend)
    grads = torch.autograd.grad(out, inputs, dout.expand_as(out))
    last = [x[-1:].detach().clone() for x in (out, *grads)]
    del inputs, out, grads, tensor
    torch.cuda.empty_cache()
    expected.check(dict(zip(expected.exact, last, strict=True)))


@every_backend
@pytest.mark.parametrize("batch", [16384, 70000] if ON_GPU else [16384])
@pytest.mark.parametrize("slots", [None, 3])
def test_batches_beyond_cuda_grid_limits(backend, batch, slots):
    if backend == "triton" and not ON_GPU:
        pytest.skip("too many programs to interpret")
    check(backend, Case(batch=batch, tq=2, dim=32 if backend == "flash" else 16, slots=slots))


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "flash"])
@pytest.mark.parametrize("count", [16384, 70000])
def test_packed_sequences_beyond_cuda_grid_limits(backend, count):
    args = Case(batch=count, tq=2, dim=32 if backend == "flash" else 16).arguments()
    offsets = torch.arange(0, 2 * count + 1, 2, device=DEVICE)
    flat = {name: args[name].flatten(0, 1) for name in INPUTS[:5]} | {"cu_seqlens_q": offsets}
    skip_if_it_objects(backend, flat)
    out = moda_attention_varlen(**flat, backend=backend).unflatten(0, (count, 2))
    Expected(args).check(differentiate(out, args, HALF))


@every_backend
@pytest.mark.parametrize("cu", [(0, 13, 37), (0, 13, 700, 700, 720)], ids=str)
def test_rows_past_the_last_offset_are_exactly_zero(backend, cu):
    if len(cu) > 3 and not ON_GPU:
        pytest.skip("the longer case is for flash-attn's tiles")
    results = check(backend, Case(tq=cu[-1] + 3, cu_q=cu))
    assert not any(x[cu[-1] :].any() for x in results.values())


@own_backends
def test_everything_is_written(backend, deterministic):
    case = Case(tq=20, tk=30, slots=4, current_depth=2, lse=True, bias=True)
    check(backend, replace(case, cu_q=(0, 0, 5, 9, 9), cu_k=(0, 4, 9, 13, 20)))
    check(backend, replace(case, kv_start=(7, 25), kv_end=(20, 3)))


@own_backends
def test_key_ranges_outside_the_cache_are_clamped(backend):
    args = Case(tq=4, tk=20, kv_start=(0, 20), kv_end=(20, 0)).arguments()
    wild = {"kv_start": (-5, 2**40), "kv_end": (2**40, -1)}
    wild = {name: torch.tensor(x, device=DEVICE) for name, x in wild.items()}
    Expected(args).check(run(backend, args | wild))


@needs_gpu
@pytest.mark.parametrize("backend", ["torch", "triton", "flash"])
@pytest.mark.parametrize(
    ("wild", "tamed"),
    [((7, 30, 10, 2**40), (0, 30, 30, 40)), ((0, -(2**33), 25), (0, 0, 25))],
    ids=str,
)
def test_malformed_offsets_on_the_gpu_stay_in_bounds(backend, wild, tamed):
    args = Case(tq=40, cu_q=tamed).arguments()
    skip_if_it_objects(backend, args)
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor(wild, device=DEVICE))
    Expected(args).check(run(backend, args | offsets))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("scale", [None, -0.1])
def test_torch_backend_takes_any_float_dtype(dtype, scale):
    inputs = [Case(tq=9).arguments()[name].detach().to(dtype) for name in INPUTS[:5]]
    exact, _ = reference.moda(*(x.double() for x in inputs), scale=scale)
    out = moda_attention(*inputs, scale=scale, backend="torch")
    assert out.dtype == dtype
    assert (out.double() - exact).abs().max() <= torch.finfo(dtype).eps * exact.abs().max()


def test_torch_backend_takes_any_head_size():
    check("torch", Case(tq=5, dim=300, v_dim=513))


def test_meta_tensors():
    args = Case(tq=33, lse=True, v_dim=8).arguments()
    out, lse = moda_attention(**args | {name: args[name].to("meta") for name in INPUTS[:5]})
    assert (out.shape, lse.shape) == ((2, 33, 4, 8), (2, 4, 33))


@own_backends
def test_a_lazily_negated_upstream_gradient(backend):
    args = Case(tq=5, dtype=torch.float32).arguments()
    out = moda_attention(**args, backend=backend)
    values = torch.ones_like(out)
    lazy, plain = (
        torch.autograd.grad(out, args["q"], dout, retain_graph=True)[0]
        for dout in (torch.complex(values, values).conj().imag, -values)
    )
    assert torch.equal(lazy, plain)

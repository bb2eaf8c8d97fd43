"""8-bit slots act as their rounded values, and gradients pass straight through the rounding."""

import functools

import pytest
import torch

from moda_backends.moda import depth, eight_bit
from moda_backends.stream import handles, launchers
from moda_backends.stream.call import NEITHER, UNCHANGED, Pair
from moda_dispatch.nn import DepthStream
from tests import models
from tests.harness import (
    BACKENDS,
    DEVICE,
    HALF,
    Case,
    Expected,
    differentiate,
    needs_hopper,
    skip_if_it_objects,
)
from tests.stream.test_ledger import MODES

pytestmark = pytest.mark.kernels


def stored(k, v):
    stream = DepthStream.append(DepthStream.empty(1, slot_bits=8), k, v)
    return [x[:, :, 0] for x in DepthStream.read(stream)]


def by_the_kernel(k, v):
    rounded = Pair(torch.empty_like(k, dtype=torch.int16), k[..., :1].int())
    launchers.write(Pair(k, v), UNCHANGED, NEITHER, rounded, None)
    return list(eight_bit.decode(*rounded, k.dtype, k.shape[3], k.shape[3]))


either_writer = pytest.mark.parametrize("write", [stored, by_the_kernel])


@either_writer
def test_an_element_is_off_by_half_a_step_at_most(write):
    generator = torch.Generator().manual_seed(0)
    sizes = 10 ** torch.randint(-20, 20, (2, 2, 5, 3, 1), generator=generator).float()
    k, v = (torch.randn(2, 2, 5, 3, 24, generator=generator) * sizes).to(DEVICE)
    k[0, 0] = 0
    for got, exact in zip(write(k, v), (k, v), strict=True):
        step = exact.abs().amax(-1, keepdim=True) * (1 + 2**-8) / 127
        assert ((got - exact).abs() <= 0.501 * step).all()
        assert not torch.equal(got, exact)


@either_writer
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_hides_no_nan_or_inf(write, bad):
    k, v = torch.ones(2, 1, 2, 1, 8, device=DEVICE)
    k[0, 0, 0, 5] = v[0, 1, 0, 2] = bad
    finite = [x.isfinite().all(-1).flatten().tolist() for x in write(k, v)]
    assert finite == [[False, True], [True, False]]


@either_writer
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, HALF], ids=str)
def test_the_largest_number_stays_finite(write, dtype):
    k = torch.full((1, 1, 1, 8), torch.finfo(dtype).max, dtype=dtype, device=DEVICE)
    torch.testing.assert_close(write(k, -k), [k, -k], rtol=1 / 254, atol=0)


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_so_does_attention_to_it(backend):
    q = torch.zeros(1, 1, 1, 16, dtype=torch.float16, device=DEVICE)
    stream = DepthStream.append(DepthStream.empty(1, slot_bits=8), q + 65504, q + 65504)
    out, _ = DepthStream.attend(stream, q, q, q, backend=backend)
    torch.testing.assert_close(out, q + 65504 / 2, rtol=1 / 254, atol=0)


def test_the_slots_take_half_the_memory():
    k = torch.ones(1, 3, 2, 64, dtype=torch.bfloat16)
    buffer = handles.slots_of(DepthStream.append(DepthStream.empty(4, slot_bits=8), k, k)).buffer
    assert buffer.memory.depth_k.nbytes + buffer.memory.depth_v.nbytes == 4 * k.nbytes * (
        1 + 2 / 64
    )


CASES = {
    "default": Case(tq=4, slots=19, bias=True),
    "float16": Case(tq=4, heads=8, kv_heads=8, dim=64, dtype=torch.float16),
    "float32": Case(tq=3, tk=20, kv_start=(0, 5), dim=24, dtype=torch.float32),
    "packed": Case(tq=12, cu_q=(0, 4, 10)),
    "wide heads": Case(1, 3, heads=6, kv_heads=2, dim=128),
    "narrower values": Case(tq=3, dim=48, v_dim=24),
    "wider values": Case(tq=3, dim=16, v_dim=72),
    "chunks": Case(1, 6, depth_chunk=4, slots=2),
}


def check(backend, case):
    """Against the reference on slots that 8 bits hold exactly, from ones that round to them."""
    args, generator = case.arguments(), torch.Generator().manual_seed(0)
    skip_if_it_objects(backend, args)
    given = {}
    for name in ("depth_k", "depth_v"):
        shape = args[name].shape
        steps = torch.randint(-63, 64, shape, generator=generator).float()
        steps[..., 0] = 127
        size = 2.0 ** torch.randint(-7, -4, (*shape[:-1], 1), generator=generator)
        off = torch.randint(-1, 2, shape, generator=generator) * (steps != 127) / 4
        args[name] = (steps * size).to(args[name]).requires_grad_()
        given[name] = args[name] + (off * size).to(args[name])
    stream = DepthStream.empty(shape[-3] + 1, slot_bits=8)
    for k, v in zip(*(x.unbind(-3) for x in given.values()), strict=True):
        stream = DepthStream.append(stream, k, v)
    names = ("q", "k", "v", "causal", "window", "depth_bias", "depth_chunk", "kv_start", "kv_end")
    options = {name: args[name] for name in names if name in args}
    options |= {"cu_seqlens": args.get("cu_seqlens_q"), "backend": backend}
    Expected(args).check(differentiate(DepthStream.attend(stream, **options)[0], args, case.dtype))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_backend_matches_the_rounded_slots(backend, name):
    check(backend, CASES[name])


@pytest.mark.parametrize("name", ["default", "float16", "packed", "wide heads", "wider values"])
def test_overlapped(name, overlapping):
    check("triton", CASES[name])
    assert overlapping.call_count == 2


@needs_hopper
@pytest.mark.parametrize("dim", [64, 128])
def test_overlapped_with_more_jobs_than_warps(dim, overlapping):
    check("triton", Case(tq=900, heads=16, kv_heads=8, dim=dim, slots=21, bias=True))


def test_with_a_tokens_heads_packed_together(monkeypatch):
    monkeypatch.setattr(depth, "_fills_the_gpu", lambda call: True)
    check("triton", Case(tq=5, heads=8, kv_heads=4, slots=9, dtype=HALF))


def gradients(backend, slot_bits, call=models.directly):
    stack = models.blocks(3, torch.float32, DEVICE, qk_norm=True, backend=backend)
    x = models.tokens(2, 3, like=stack)

    def loss():
        start = x, DepthStream.empty(5, slot_bits=slot_bits)
        return models.loss_of(functools.reduce(lambda xs, f: call(f, *xs), stack, start)[0])

    return torch.cat([grad.flatten() for grad in models.gradients(stack, x, loss).values()])


@pytest.mark.parametrize("mode", ["eager", "reentrant", "non-reentrant", "compiled"])
def test_blocks_agree_with_the_torch_backend_and_stay_close_to_16_bits(mode):
    got, exact = gradients("triton", 8, MODES[mode]()), gradients("torch", None)
    models.assert_same(got, gradients("torch", 8), 1e-4)
    assert 1e-4 < (got - exact).norm() / exact.norm() < 2e-2


def test_a_fork_copies_the_rounded_slots():
    k, v = torch.randn(2, 1, 3, 2, 8, device=DEVICE)
    trunk = DepthStream.append(DepthStream.empty(2, slot_bits=8), k, v)
    left, right = (DepthStream.read(DepthStream.append(trunk, v, k)) for _ in range(2))
    assert all(map(torch.equal, left, right))

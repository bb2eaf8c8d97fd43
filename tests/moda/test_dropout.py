"""`dropout_p` drops weights of keys and of slots, by PyTorch's generator."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moda_backends.moda.pytorch import dropout
from moda_dispatch import checks, depth_attention, explain, moda_attention, moda_attention_varlen
from moda_dispatch.nn import MoDAttention
from tests import models
from tests.harness import (
    DEVICE,
    OWN_BACKENDS,
    VENDORS,
    Case,
    Expected,
    check_each_run,
    needs_gpu,
    run,
    validated,
)
from tests.models import assert_same, gradients, loss_of, streamed

own_backends = pytest.mark.parametrize("backend", OWN_BACKENDS)


def seeded_run(backend, args, chance):
    torch.manual_seed(0)
    return run(backend, args | {"dropout_p": chance})


def kept(args, chance):
    """The factors of `seeded_run`, with the query's own slots first, as in the reference."""
    torch.manual_seed(0)
    call = checks.seeded(validated(args | {"dropout_p": chance}))
    row = torch.arange(call.q.shape[:3].numel(), device=DEVICE).view(*call.lse_shape, 1)
    tokens, slots = call.q.shape[1], call.current_depth
    token = torch.arange(tokens, device=DEVICE)[:, None, None]
    back = torch.arange(min(call.depth_chunk, tokens), device=DEVICE)[:, None]
    slot = (token % call.depth_chunk - back) * slots + torch.arange(slots, device=DEVICE)
    columns = torch.arange(call.k.shape[1], device=DEVICE), -1 - slot.flatten(1)
    return [dropout.factors(chance, call.dropout_seed, row, x, torch.float64) for x in columns]


CASES = {
    "default": Case(lse=True, bias=True),
    "no depth, several tiles": Case(1, 150, 290, heads=6, causal=False, slots=None),
    "many slots": Case(1, 3, heads=4, kv_heads=4, slots=20, dtype=torch.float32),
    "group beyond one tile": Case(batch=1, tq=2, heads=160, kv_heads=1, slots=20, dim=16),
    "depth chunk": Case(1, 19, depth_chunk=8, slots=5, current_depth=4),
    "gate, sinks, softcap": Case(gate=True, sinks=True, softcap=2.0, shown=0.7),
    "split decode": Case(tq=1, tk=1100, kv_end=(3, 1050)),
}
if DEVICE == "cuda":
    CASES |= {f"training, D {x}": Case(tq=1500, heads=8, dim=x, slots=40) for x in (64, 128)}


@own_backends
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference(backend, case):
    args = case.arguments()
    again = functools.partial(seeded_run, backend, args, 0.3)
    check_each_run(Expected(args | {"kept": kept(args, 0.3)}), again(), again)


@pytest.mark.kernels
def test_overlapped(overlapping):
    args = Case(bias=True).arguments()
    Expected(args | {"kept": kept(args, 0.3)}).check(seeded_run("triton", args, 0.3))
    assert overlapping.call_count == 2


@pytest.mark.kernels
def test_packed_sequences_get_one_mask_on_both_backends():
    args = Case(tq=12, cu_q=(0, 3, 9), dtype=torch.float32).arguments()
    got, expected = (seeded_run(backend, args, 0.5) for backend in ("triton", "torch"))
    assert_same(got, expected)
    assert not torch.allclose(got["out"], moda_attention_varlen(**args))


def test_each_weight_is_dropped_by_itself():
    """With equal logits and one-hot values, the output is the mask."""
    torch.manual_seed(0)
    q, values = torch.zeros(4, 256, 4, 8), torch.eye(128).view(1, 128, 1, 128).expand(4, -1, -1, -1)
    slots = torch.zeros(4, 256, 64, 1, 8), values[:, None, 64:].expand(-1, 256, -1, -1, -1)
    inputs = q, q[:, :64, :1], values[:, :64], *slots
    first, second = (moda_attention(*inputs, causal=False, dropout_p=0.25) * 96 for _ in range(2))
    torch.testing.assert_close(first, (first > 0).float())
    noise = 4 / (first.numel() / 2) ** 0.5  # four standard deviations of a correlation
    assert abs(first[..., :64].mean() - 0.75) < noise > abs(first[..., 64:].mean() - 0.75)
    for other in (second, *(first.roll(1, axis) for axis in range(4)), first.roll(64, 3)):
        assert abs(torch.stack([first, other]).flatten(1).corrcoef()[0, 1]) < noise


@own_backends
def test_none_and_all(backend):
    args = Case(lse=True).arguments()
    state = torch.get_rng_state()
    explain(moda_attention, **args, dropout_p=0.5)
    out, lse = moda_attention(**args, dropout_p=0, backend=backend)
    assert torch.equal(state, torch.get_rng_state()) and out.any()
    nothing, same_lse = moda_attention(**args, dropout_p=1, backend=backend)
    assert not nothing.any()
    torch.testing.assert_close(same_lse, lse, rtol=0, atol=2e-3)


@pytest.mark.parametrize("chance", [-0.1, 1.5, float("nan"), None, "0.1", True], ids=str)
def test_a_bad_chance(chance):
    with pytest.raises((TypeError, ValueError), match="dropout_p must be"):
        moda_attention(**Case().arguments(), dropout_p=chance)
    with pytest.raises((TypeError, ValueError), match="dropout must be"):
        MoDAttention(32, 4, dropout=chance)


def test_only_our_own_backends_take_it():
    said = explain(moda_attention, **Case().arguments(), dropout_p=0.1).objections
    assert [x for x in said if "does not support dropout_p" in said[x]] == sorted(
        VENDORS, key=list(said).index
    )
    with pytest.raises(TypeError, match="dropout_p"):
        depth_attention(*torch.zeros(3, 1), dropout_p=0.1)


def compiled(call):
    return torch.compile(call, fullgraph=True, backend="aot_eager")


MODES = {
    "reentrant": lambda: functools.partial(checkpoint, models.directly, use_reentrant=True),
    "not reentrant": lambda: functools.partial(checkpoint, models.directly, use_reentrant=False),
    "compiled": lambda: compiled(models.directly),
    "a compiled checkpoint": lambda: compiled(lambda *x: MODES["not reentrant"]()(*x)),
}


def block_gradients(backend, call=models.directly, training=True):
    options = {"dropout": 0.4, "qk_norm": True, "backend": backend}
    stack = models.blocks(3, torch.float32, DEVICE, **options).train(training)
    x = models.tokens(1, 3, like=stack)
    return gradients(stack, x, lambda: loss_of(streamed(stack, x, call)))


@pytest.mark.slow
@own_backends
@pytest.mark.parametrize("mode", MODES)
def test_a_recomputation_drops_the_same_weights(backend, mode):
    torch.compiler.reset()
    # On a GPU a compiled checkpoint has generators of its own, as in `test_under_inductor`.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        got = block_gradients(backend, MODES[mode]())
    assert_same(got, block_gradients("torch"), 1e-4)


def test_layers_drop_only_in_training_mode():
    stack = models.blocks(3, torch.float32, DEVICE, qk_norm=True)
    x = models.tokens(1, 3, like=stack)
    expected = gradients(stack, x, lambda: loss_of(streamed(stack, x)))
    assert_same(block_gradients("auto", training=False), expected)
    assert not torch.allclose(block_gradients("auto")["x"], expected["x"], atol=1e-3)


def assert_fresh_and_consistent(step, v):
    """The output is linear in v, so its sum is v's gradient times v only under the same mask."""
    outs = []
    for _ in range(4):
        out, dv = step()
        torch.testing.assert_close(out.sum(), (dv * v).sum(), rtol=1e-3, atol=1e-3)
        assert not any(torch.equal(out, earlier) for earlier in outs)
        outs.append(out.detach().clone())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=needs_gpu)])
def test_under_inductor(mode):
    q, v = torch.randn(2, 1, 20, 2, 16, device=DEVICE)

    @torch.compile(fullgraph=True, mode=mode)
    def attend(v):
        inner = functools.partial(moda_attention, dropout_p=0.5)
        return checkpoint(inner, q, q, v, use_reentrant=False)

    def step():
        out = attend(leaf := v.clone().requires_grad_())
        return out.clone(), torch.autograd.grad(out.sum(), leaf)[0]

    assert_fresh_and_consistent(step, v)


@needs_gpu
def test_each_replay_of_a_cuda_graph_has_a_new_mask():
    q, v = torch.randn(2, 1, 20, 2, 16, device=DEVICE)

    def step():
        out = moda_attention(q, q, leaf := v.clone().requires_grad_(), dropout_p=0.5)
        return out, torch.autograd.grad(out.sum(), leaf)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    assert_fresh_and_consistent(lambda: graph.replay() or results, v)

"""DepthStream's gradients equal concatenation's however it is run, or it raises."""

import copy
import dataclasses
import functools
import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from moda_backends.stream import handles
from moda_dispatch import Backend, moda, moda_attention
from moda_dispatch.nn import DepthStream
from tests import models
from tests.harness import (
    BACKENDS,
    DEVICE,
    HALF,
    Case,
    Expected,
    differentiate,
    needs_gpu,
    skip_if_it_objects,
)
from tests.models import assert_same, concatenated, gradients, loss_of, streamed

EMPTY = DepthStream.empty(12)
either_checkpoint = pytest.mark.parametrize("reentrant", [True, False])


def checkpointed(reentrant, call=models.directly):
    return functools.partial(checkpoint, call, use_reentrant=reentrant)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def check(run, stack=None):
    stack = stack or models.blocks(depth_bias=0.0)
    x = models.tokens(2, 7, like=stack)
    expected = gradients(stack, x, lambda: loss_of(concatenated(stack, x)))
    assert_same(gradients(stack, x, lambda: loss_of(run(stack, x))), expected)


def test_eager():
    check(streamed)


@either_checkpoint
def test_checkpointing_each_block(reentrant):
    check(functools.partial(streamed, call=checkpointed(reentrant)))


@either_checkpoint
def test_checkpointing_several_blocks_at_once(reentrant):
    def two_blocks(pair, x, stream):
        return pair[1](*pair[0](x, stream))

    def run(stack, x):
        stream = DepthStream.empty(12)
        for pair in (stack[:2], stack[2:4], stack[4:]):
            x, stream = checkpoint(two_blocks, pair, x, stream, use_reentrant=reentrant)
        return x

    check(run, models.blocks(6))


@either_checkpoint
def test_checkpointing_the_whole_model_and_each_block_in_it(reentrant):
    inner = functools.partial(streamed, call=checkpointed(reentrant))
    check(functools.partial(checkpoint, inner, use_reentrant=reentrant))


@pytest.mark.parametrize("call", [models.directly, checkpointed(False)], ids=["plain", "recompute"])
def test_compiling_the_whole_model(call):
    check(compiled(functools.partial(streamed, call=call)), models.blocks(3, depth_bias=0.0))


def test_compiling_each_block():
    """Three graphs serve any depth: the first block's, the last's, and the rest's."""
    call, stack = compiled(models.directly), models.blocks(5)
    with torch._dynamo.config.patch(recompile_limit=3):
        check(functools.partial(streamed, call=call), stack)
    for reentrant in (True, False):
        check(functools.partial(streamed, call=checkpointed(reentrant, call)), stack)


@pytest.mark.parametrize("frozen", [(0, 1), (1, 2), (3,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("call", [models.directly, checkpointed(False)], ids=["plain", "recompute"])
def test_frozen_layers(frozen, call):
    stack = models.blocks()
    for index in frozen:
        stack[index].requires_grad_(False)
    x = models.tokens(2, 7, like=stack).detach()
    expected = gradients(stack, x, lambda: loss_of(concatenated(stack, x)))
    assert_same(gradients(stack, x, lambda: loss_of(streamed(stack, x, call))), expected)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_frozen_block_in_a_reentrant_checkpoint():
    stack = models.blocks()
    stack[0].requires_grad_(False)
    x = models.tokens(2, 7, like=stack).detach()

    def call(block, *args):
        return (checkpointed(True) if block is stack[0] else models.directly)(block, *args)

    expected = gradients(stack, x, lambda: loss_of(concatenated(stack, x)))
    assert_same(gradients(stack, x, lambda: loss_of(streamed(stack, x, call))), expected)


def test_first_layers_under_no_grad():
    stack = models.blocks()
    x = models.tokens(2, 7, like=stack).detach()

    def call(block, *args):
        with torch.set_grad_enabled(block is not stack[0]):
            return block(*args)

    got = gradients(stack, x, lambda: loss_of(streamed(stack, x, call)))
    stack[0].requires_grad_(False)
    expected = gradients(stack, x, lambda: loss_of(concatenated(stack, x)))
    assert_same({name: got[name] for name in expected}, expected)


@pytest.mark.parametrize("call", [models.directly, checkpointed(True)], ids=["plain", "reentrant"])
def test_two_forward_passes_before_a_backward(call):
    stack, start = models.blocks(), DepthStream.empty(8)
    x = models.tokens(2, 7, like=stack)

    def from_one_start(stack, x):
        return functools.reduce(lambda state, block: call(block, *state), stack, (x, start))[0]

    got, expected = (
        gradients(stack, x, lambda run=run: loss_of(run(stack, x)) * loss_of(run(stack, 2 * x)))
        for run in (from_one_start, concatenated)
    )
    assert_same(got, expected)


def test_a_partial_backward_leaves_nothing_behind():
    def run(stack, x):
        out = streamed(stack, x)
        torch.autograd.grad(out.sum(), stack[2].attention.q_proj.weight, retain_graph=True)
        torch.autograd.grad(out.sum(), x, retain_graph=True)
        return out

    check(run)


def test_a_gradient_that_the_caller_holds_is_left_alone():
    stack = models.blocks(5)
    x, weight = models.tokens(2, 7, like=stack), stack[0].attention.v_proj.weight
    middle = stack[2](*stack[1](*stack[0](x, DepthStream.empty(10))))
    loss = loss_of(stack[4](*stack[3](*middle))[0])
    *held, _ = torch.autograd.grad(loss, (*middle, x), retain_graph=True)
    (expected,) = torch.autograd.grad(loss_of(concatenated(stack, x)), weight)
    for _ in range(2):
        weight.grad = None
        torch.autograd.backward(middle, held, retain_graph=True)
        assert_same(weight.grad, expected)


def middle_stream():
    """A stream of four slots, a loss two blocks later, a first weight, and its gradient."""
    stack = models.blocks()
    x, weight = models.tokens(2, 7, like=stack), stack[0].attention.v_proj.weight
    (expected,) = torch.autograd.grad(loss_of(concatenated(stack, x)), weight)
    x, stream = stack[1](*stack[0](x, DepthStream.empty(8)))
    return stream, loss_of(stack[3](*stack[2](x, stream))[0]), weight, expected


@pytest.mark.parametrize("hook", [torch.Tensor.detach, torch.clone, lambda grad: None])
def test_a_hook_may_pass_the_gradient_on(hook):
    stream, loss, weight, expected = middle_stream()
    stream.register_hook(hook)
    stream.retain_grad()
    loss.backward()
    assert_same(weight.grad, expected)


@pytest.mark.parametrize(
    "hook", [lambda grad: 2 * grad, lambda grad: grad.mul_(2), torch.ones_like]
)
def test_a_hook_that_changes_it_is_refused(hook):
    stream, loss, _, _ = middle_stream()
    stream.register_hook(hook)
    with pytest.raises(RuntimeError, match=r"gradient was changed.*DepthStream\.read"):
        loss.backward()


def test_a_copy_of_a_gradient_that_was_used_is_refused():
    stream, loss, weight, _ = middle_stream()
    (held,) = torch.autograd.grad(loss, stream)
    torch.autograd.grad(stream, weight, held.clone(), retain_graph=True)
    with pytest.raises(RuntimeError, match="used again after being copied"):
        torch.autograd.grad(stream, weight, held.clone())


def test_backwards_that_stop_short_keep_one_gradient_at_most():
    stream, loss, weight, expected = middle_stream()
    for _ in range(5):
        torch.autograd.grad(loss, stream, retain_graph=True)
    assert len(handles.slots_of(stream).buffer.mailbox._waiting[4]) == 1
    loss.backward()
    assert_same(weight.grad, expected)


def test_a_handle_is_small_and_finite():
    for tokens, bits in ((3, None), (300, None), (300, 8)):
        k, stream = torch.randn(2, tokens, 2, 8), DepthStream.empty(5, slot_bits=bits)
        longer = DepthStream.append(stream, k, k)
        assert stream.numel() == 5 and longer.untyped_storage().nbytes() == 5 * k[0, 0].nbytes
        assert type(longer) is torch.Tensor and not longer.any()


def test_a_checkpoint_may_return_a_stream_with_no_slots():
    def run(stack, x):
        x, stream = checkpoint(lambda *both: both, 1 * x, DepthStream.empty(8), use_reentrant=True)
        return functools.reduce(lambda state, block: block(*state), stack, (x, stream))[0]

    check(run)


def test_slot_gradients_from_autograd_grad_hold_no_buffer():
    keys = [torch.randn_like(X).requires_grad_() for _ in range(4)]
    stream, loss = DepthStream.empty(len(keys)), 0
    for k in keys:
        out, stream = DepthStream.attend(DepthStream.append(stream, k, X), X, X, X)
        loss = loss + loss_of(out)
    for grad in torch.autograd.grad(loss, keys):
        assert grad.untyped_storage().nbytes() <= 2 * X.nbytes


@needs_gpu
def test_layers_on_two_cuda_streams_are_refused():
    x = X.cuda()
    stream = DepthStream.append(DepthStream.empty(2), x, x)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="one CUDA"):
        DepthStream.attend(stream, x, x, x)


def test_forward_mode_is_refused():
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        DepthStream.append(DepthStream.empty(1), forward_ad.make_dual(X, X), X)


CALLS = {
    "eager": lambda: models.directly,
    "reentrant": lambda: checkpointed(True),
    "non-reentrant": lambda: checkpointed(False),
    "compiled": lambda: compiled(models.directly),
}


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize("trunk", [1, 2])
def test_branches_from_one_stream(trunk, mode):
    """One ends early, one is never differentiated, and the others go on to the same depth."""
    stack, call = models.blocks(7), CALLS[mode]()
    x, paths = models.tokens(2, 7, like=stack), [(2, 4), (3, 5), (6,)]

    def through(indices, state):
        return functools.reduce(lambda state, index: call(stack[index], *state), indices, state)

    def forked():
        shared = through(range(trunk), (x, DepthStream.empty(8)))
        through((5,), shared)
        return sum(loss_of(through(path, shared)[0]) for path in paths)

    def apart():
        whole = [[stack[index] for index in (*range(trunk), *path)] for path in paths]
        return sum(loss_of(concatenated(each, x)) for each in whole)

    assert_same(gradients(stack, x, forked), gradients(stack, x, apart))


def test_a_branch_at_every_layer():
    stack = models.blocks(6)
    x = models.tokens(2, 3, like=stack)

    def with_heads():
        states = list(itertools.accumulate(stack[:5], lambda s, f: f(*s), initial=(x, EMPTY)))
        return sum(loss_of(stack[5](*state)[0]) for state in states)

    def apart():
        return sum(loss_of(concatenated([*stack[:count], stack[5]], x)) for count in range(6))

    assert_same(gradients(stack, x, with_heads), gradients(stack, x, apart))


@needs_gpu
@pytest.mark.parametrize("mode", CALLS)
def test_without_branches_the_backward_never_waits_for_the_gpu(mode):
    stack = models.blocks(3, HALF, DEVICE)
    x, call = models.tokens(2, 7, like=stack), CALLS[mode]()
    for debug_mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(debug_mode)
        try:
            streamed(stack, x, call).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


def test_a_backend_of_the_users_own(monkeypatch):
    fallback = moda.REGISTRY.backends["torch"]
    monkeypatch.setitem(moda.REGISTRY.backends, "mine", Backend("mine", fallback.run, lambda c: ()))
    check(streamed, models.blocks(backend="mine"))


def through_a_stream(args, backend, call):
    """Attends twice to the same slots, so that the second backward adds to the first's."""
    stream = DepthStream.empty(args["depth_k"].shape[-3] + 1)
    for k, v in zip(args["depth_k"].unbind(-3), args["depth_v"].unbind(-3), strict=True):
        stream = DepthStream.append(stream, k, v)
    names = ("q", "k", "v", "causal", "window", "depth_bias", "depth_chunk", "kv_start", "kv_end")
    options = {name: args[name] for name in names if name in args}
    options |= {"cu_seqlens": args.get("cu_seqlens_q"), "backend": backend}
    first, stream = call(stream, **options)
    second, _ = call(stream, **options)
    return (first + second) / 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("case", "compile_"),
    [
        (Case(tq=4, slots=19, bias=True), False),
        (Case(tq=4, slots=19, bias=True), True),
        (Case(tq=12, cu_q=(0, 4, 10)), False),
        (Case(1, 35, heads=6, kv_heads=1, depth_chunk=32, slots=2), False),
        (Case(tq=3, tk=20, kv_start=(0, 5), dim=24, dtype=torch.float32), False),
        (Case(tq=3, slots=9, dim=48, v_dim=32), True),
        (Case(tq=3, slots=9, dim=20, v_dim=72), False),
    ],
    ids=["dense", "compiled", "packed", "several row tiles", "ranges", "narrow v", "wide v"],
)
def test_every_backend_adds_to_the_shared_gradient(backend, case, compile_):
    args = case.arguments()
    skip_if_it_objects(backend, args)
    call = compiled(DepthStream.attend) if compile_ else DepthStream.attend
    Expected(args).check(differentiate(through_a_stream(args, backend, call), args, case.dtype))


@needs_gpu
@pytest.mark.parametrize("mode", ["eager", "whole", "each block", "reentrant"])
def test_a_half_precision_model_on_the_gpu(mode):
    """Within twice the error of the same model in plain PyTorch."""
    torch.compiler.reset()
    stack = models.blocks(4, HALF, DEVICE, head_dim=64, rope_theta=None, qk_norm=True)
    wide, x = copy.deepcopy(stack).double(), models.tokens(2, 200, like=stack)
    run = {
        "eager": streamed,
        "whole": torch.compile(streamed, fullgraph=True),
        "each block": functools.partial(streamed, call=torch.compile(models.directly)),
        "reentrant": functools.partial(streamed, call=checkpointed(True)),
    }[mode]
    got, plain, exact = (
        torch.cat([*map(torch.ravel, gradients(s, y, lambda: loss_of(f(s, y))).values())]).double()  # noqa: B023
        for f, s, y in (
            (run, stack, x),
            (concatenated, stack, x),
            (concatenated, wide, x.detach().double().requires_grad_()),
        )
    )
    assert (got - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_one_buffer_holds_the_slots_and_the_sequences_keys(reentrant, monkeypatch):
    seen, backend = [], moda.REGISTRY.backends["torch"]
    passes = backend._passes

    def backward(call, upstream, grads):
        kept = (call.depth_k, call.depth_v) + (call.k, call.v) * (reentrant is None)
        seen.append({x.untyped_storage().data_ptr() for x in kept if x is not None})
        return passes.backward(call, upstream, grads)

    watched = dataclasses.replace(backend, _passes=passes._replace(backward=backward))
    monkeypatch.setitem(moda.REGISTRY.backends, "torch", watched)
    call = models.directly if reentrant is None else checkpointed(reentrant)
    check(functools.partial(streamed, call=call))
    assert len(seen) == 4 and len(set.union(*seen)) == 2  # the keys', and the values'


def test_the_backward_frees_the_slots():
    stack = models.blocks(2)
    x, stream = stack[1](*stack[0](models.tokens(1, 3, like=stack), DepthStream.empty(3)))
    memory = StorageWeakRef(handles.slots_of(stream).buffer.memory.depth_k.untyped_storage())
    loss = x.sum()
    del stream
    assert not memory.expired()
    loss.backward()
    assert memory.expired()


def test_saved_tensor_hooks_see_nothing_as_large_as_the_slots():
    stack, sizes = models.blocks(3), []
    x = models.tokens(2, 7, like=stack)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.ndim) or x, lambda x: x):
        streamed(stack, x)
    assert 0 < max(sizes) < 5


def test_read():
    k, v = torch.randn(2, 1, 5, 2, 8, requires_grad=True).unbind()
    stream = DepthStream.append(DepthStream.append(DepthStream.empty(5), k, v), v, k)
    depth_k, depth_v = DepthStream.read(stream)
    assert torch.equal(depth_k, torch.stack([k, v], 2))
    assert torch.equal(torch.autograd.grad((depth_v * depth_v).sum(), k)[0], 2 * k)
    assert torch.equal(
        DepthStream.attend(stream, k, k, v)[0], moda_attention(k, k, v, depth_k, depth_v)
    )


@pytest.mark.parametrize("compile_", [False, True])
def test_a_stream_hidden_from_a_reentrant_checkpoint_is_refused(compile_):
    stack, held = models.blocks(2), [DepthStream.empty(4)]
    call = compiled(models.directly) if compile_ else models.directly

    def run(block, x):
        x, held[0] = call(block, x, held[0])
        return x

    x = models.tokens(1, 3, like=stack)
    for block in stack:
        x = checkpoint(run, block, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="gradients would be lost"):
        x.sum().backward()


@pytest.mark.parametrize("compile_", [False, True])
def test_a_stream_changed_behind_a_checkpoints_back_is_refused(compile_):
    stack = models.blocks(3)
    x, *held = stack[0](models.tokens(1, 3, like=stack), DepthStream.empty(12))
    call = compiled(models.directly) if compile_ else models.directly

    def run(block, x):
        x, held[0] = call(block, x, held[0])
        return x

    for block in stack[1:]:
        x = checkpoint(run, block, x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="not the stream that the forward saw"):
        x.sum().backward()


def test_a_recomputed_attention_must_see_the_same_slots():
    x = torch.randn(1, 3, 2, 8, requires_grad=True)
    stream = DepthStream.append(DepthStream.empty(2), x, x)
    out = checkpoint(lambda x: DepthStream.attend(stream, x, x, x)[0], x, use_reentrant=False)
    stream = DepthStream.append(stream, out, out)
    with pytest.raises(RuntimeError, match="not the stream that the forward saw"):
        out.sum().backward()


X = torch.zeros(2, 5, 2, 8)
FULL = DepthStream.append(DepthStream.empty(1), X, X)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: DepthStream(4), TypeError, r"DepthStream.empty\(capacity\)"),
        (lambda: DepthStream.empty(-1), ValueError, "capacity must be at least 0"),
        (lambda: DepthStream.empty(1, slot_bits=4), ValueError, "slot_bits must be 8, or None"),
        (lambda: DepthStream.empty(1, slot_bits="8"), TypeError, "slot_bits"),
        (lambda: DepthStream.append(FULL, X, X), ValueError, "full: its capacity is 1"),
        (lambda: DepthStream.append(X, X, X), TypeError, "stream must come from.*got shape"),
        (lambda: DepthStream.append([], X, X), TypeError, "stream must come from.*got list"),
        (lambda: DepthStream.append(FULL, X, X[:1]), ValueError, "v must be"),
        (lambda: DepthStream.append(FULL, X[:1], X[:1]), ValueError, "a new stream for each"),
        (lambda: DepthStream.attend(FULL, X[:, :2], X, X), ValueError, "a new stream for each"),
        (
            lambda: DepthStream.attend(FULL, X, X, X, first_token=1),
            ValueError,
            r"\[2, 6, 2, 8, 8\]",
        ),
        (
            lambda: DepthStream.attend(FULL, X, X, X[..., :4]),
            ValueError,
            "same kv_heads and head_dim",
        ),
        (lambda: DepthStream.attend(FULL, *[X.half()] * 3), TypeError, "float32 on cpu, but"),
        (lambda: DepthStream.attend(FULL.half(), X, X, X), RuntimeError, "cast_forward_inputs"),
        (lambda: DepthStream.attend(FULL.clone(), X, X, X), RuntimeError, "lost its slots"),
        (lambda: DepthStream.attend(FULL[:, :1], X, X, X), RuntimeError, "lost its slots"),
        (lambda: DepthStream.read(DepthStream.empty(3)), ValueError, "no slots to read"),
    ],
)
def test_misuse(use, error, message):
    with pytest.raises(error, match=message):
        use()


def test_second_derivatives_are_refused():
    stack = models.blocks(2)
    x = models.tokens(1, 3, like=stack)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(streamed(stack, x).sum(), x, create_graph=True)


@pytest.mark.parametrize("dim", [16, 17])
@pytest.mark.parametrize("slot_bits", [None, 8])
@torch.no_grad()
def test_strided_slots_are_stored_in_inference_mode_and_after_it(dim, slot_bits):
    k, v = torch.randn(2, 2, 4, 4, dim).to(DEVICE, HALF)[..., 1:, :].transpose(2, 3)
    with torch.inference_mode():
        stream = DepthStream.append(DepthStream.empty(3, slot_bits=slot_bits), v, k)
    expected = torch.stack([v, k], 2), torch.stack([k, v], 2)
    a_step = 0 if slot_bits is None else max(k.abs().max(), v.abs().max()).item() / 127
    slots = DepthStream.read(DepthStream.append(stream, k, v))
    torch.testing.assert_close(slots, expected, rtol=0, atol=a_step)

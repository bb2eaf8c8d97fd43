"""Saved-tensor hooks, which copy what a layer saves, and streams that start from given slots."""

import functools
import weakref

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper
from torch.utils.checkpoint import checkpoint

from moda_backends.stream import handles
from moda_dispatch.nn import DepthStream
from tests import models
from tests.harness import DEVICE, OWN_BACKENDS, needs_gpu
from tests.models import assert_same, concatenated, gradients, loss_of, streamed

OPTIONS = {"qk_norm": True, "depth_bias": 0.0, "dtype": torch.float32, "device": DEVICE}


def as_numbers(seen=None):
    """Nothing of a tensor is left but its values."""

    def pack(x):
        if seen is not None:
            seen.append(tuple(x.shape))
        return x.tolist(), x.shape, {"dtype": x.dtype, "device": x.device}

    return saved_tensors_hooks(pack, lambda x: torch.tensor(x[0], **x[2]).view(x[1]))


def compiled(block, *args):
    return torch.compile(block, backend="aot_eager", fullgraph=True)(*args)


CALLS = {
    "directly": models.directly,
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": functools.partial(checkpoint, use_reentrant=True),
    "compiled": compiled,
    "hooks for each block": lambda block, *args: offload_wrapper(block)(*args),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("hooks", [as_numbers, lambda: save_on_cpu(True)], ids=["numbers", "cpu"])
def test_gradients(backend, call, hooks):
    torch.compiler.reset()
    stack = models.blocks(3, backend=backend, **OPTIONS)
    x = models.tokens(1, 4, like=stack)

    def loss():
        with hooks():
            return loss_of(streamed(stack, x, CALLS[call]))

    expected = gradients(stack, x, lambda: loss_of(concatenated(stack, x)))
    assert_same(gradients(stack, x, loss), expected)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("bits", [None, 8])
def test_what_is_offloaded_and_when_the_slots_are_freed(backend, bits):
    stack, seen = models.blocks(3, backend=backend, **OPTIONS), []
    x = models.tokens(1, 5, like=stack)

    def run():
        out, stream = x, DepthStream.empty(5, slot_bits=bits)
        for block in stack:
            out, stream = block(out, stream)
        return loss_of(out), weakref.ref(handles.slots_of(stream).buffer)

    expected = torch.autograd.grad(run()[0], x)[0]
    with as_numbers(seen):
        loss, buffer = run()
    # No handle goes through the hook. Only beside 8-bit slots are the exact keys a copy.
    assert (5, 2, 8) not in [shape[:3] for shape in seen] and max(map(len, seen)) < 5
    # On the CPU, PyTorch's norm saves three for each slot.
    before_norms = 5 if backend == "triton" or x.is_cuda else 15
    assert seen.count((1, 5, 2, 8)) == before_norms + (2 * 3 if bits else 0)
    assert_same(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    assert buffer() is not None
    assert_same(torch.autograd.grad(loss, x)[0], expected)
    assert buffer() is None


def test_the_hooks_end_with_their_block():
    stack, seen = models.blocks(2), []
    x = models.tokens(1, 3, like=stack)
    with as_numbers(seen):
        streamed(stack, x)
    seen.clear()
    streamed(stack, x)
    assert not seen


def test_hooks_around_each_checkpoint_are_refused():
    stack = models.blocks(3)

    def call(block, *args):
        with as_numbers():
            return checkpoint(block, *args, use_reentrant=False)

    with pytest.raises(RuntimeError, match="enter the hooks once"):
        streamed(stack, models.tokens(1, 3, like=stack), call).sum().backward()


@needs_gpu
def test_offloading_leaves_little_but_the_slots_on_the_gpu():
    stack = models.blocks(8, **OPTIONS)
    x = models.tokens(4, 2048, like=stack)
    streamed(stack, x).sum().backward()
    before = torch.cuda.memory_allocated()
    with save_on_cpu(pin_memory=True):
        out = streamed(stack, x)
    slots = 16 * 4 * 2048 * 2 * models.KV_HEADS * 8 * x.itemsize
    assert torch.cuda.memory_allocated() - before < slots + 2 * out.nbytes


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("packed", [False, True])
def test_a_stream_goes_on_from_its_slots(backend, packed):
    stack = models.blocks(3, backend=backend, **OPTIONS)
    x = models.tokens(1, 4, like=stack)
    options = {"cu_seqlens": torch.tensor([0, 4])} if packed else {}

    def through_tensors(block, x, stream):
        x, stream = block(x, stream, **options)
        slots = DepthStream.read(stream)
        assert all(each.is_contiguous() for each in slots)
        return x, DepthStream.from_slots(*(each[0] if packed else each for each in slots), 6)

    got = gradients(
        stack, x, lambda: loss_of(streamed(stack, x[0] if packed else x, through_tensors))
    )
    assert_same(got, gradients(stack, x, lambda: loss_of(concatenated(stack, x))))


def test_from_slots_checks_its_input():
    slots = torch.zeros(1, 4, 3, 2, 8)
    assert handles.is_empty(DepthStream.from_slots(slots[:, :, :0], slots[:, :, :0], 2))
    with pytest.raises(ValueError, match="at least the 3 slots given, got 2"):
        DepthStream.from_slots(slots, slots, 2)
    with pytest.raises(ValueError, match=r"depth_v must be \[B, T, L, Hkv, Dv\]"):
        DepthStream.from_slots(slots, slots[:, :, :2], 3)
    with pytest.raises(TypeError, match="depth_v must have depth_k's dtype"):
        DepthStream.from_slots(slots, slots.half(), 3)

"""Results do not depend on PyTorch's defaults or on other threads, and copies hold no leftovers."""

import contextlib
import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moda_backends.stream import handles
from moda_dispatch import gla_attention, hstu_attention, moda_attention, moda_weights
from moda_dispatch.nn import DepthStream, KVCache, Rotation, record_depth_share
from tests import models
from tests.harness import DEVICE
from tests.models import assert_same, gradients, loss_of, streamed


@contextlib.contextmanager
def default(setting):
    if isinstance(setting, str):
        with torch.device(setting):
            yield
        return
    torch.set_default_dtype(setting)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


DEFAULTS = pytest.mark.parametrize("setting", [torch.bfloat16, torch.float64, "meta"], ids=str)


@DEFAULTS
def test_angles_under_any_default(setting):
    positions = torch.arange(4096, device=DEVICE)
    expected = torch.stack(Rotation.at(positions, 96, 1e4))
    with default(setting):
        assert torch.equal(torch.stack(Rotation.at(positions, 96, 1e4)), expected)


@DEFAULTS
def test_layers_and_operators_under_any_default(setting):
    stack = models.blocks(2, torch.float32, DEVICE, head_dim=6, qk_norm=True, depth_bias=0.0)
    x, offsets = models.tokens(9, like=stack), torch.tensor([0, 4, 9])

    def loss():
        q = streamed(stack, x, cu_seqlens=offsets).view(1, 9, 2, 16)
        depth = q[:, :, None]
        results = [
            moda_attention(q, q, q, depth, depth, window=3, depth_chunk=2),
            *moda_weights(q, q, depth),
            gla_attention(q, q, q, -q.abs(), cu_seqlens=offsets),
            hstu_attention(*[q[0]] * 3, offsets, max_seq_len=7, alpha=0.3, contextual_seq_len=1),
        ]
        return sum(map(loss_of, results))

    expected = gradients(stack, x, loss)
    with default(setting):
        got = gradients(stack, x, loss)
    assert_same(got, expected)


def test_a_compiled_stream_that_was_started_under_another_default_device():
    with default("meta"):
        stream = DepthStream.empty(1)
    k = torch.randn(1, 3, 2, 4, device=DEVICE)
    stream = torch.compile(DepthStream.append, backend="eager", fullgraph=True)(stream, k, k)
    assert torch.equal(DepthStream.read(stream)[0][:, :, 0], k)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def test_a_thread_that_appends_while_another_is_writing_gets_its_own_slot(monkeypatch):
    first, mine, theirs = torch.randn(3, 1, 5, 2, 4, device=DEVICE)
    stream, write = DepthStream.append(DepthStream.empty(2), first, first), handles.write
    streams = []

    def interrupted(*args):
        monkeypatch.undo()
        streams.append(in_another_thread(lambda: DepthStream.append(stream, theirs, theirs)))
        write(*args)

    monkeypatch.setattr(handles, "write", interrupted)
    streams.append(DepthStream.append(stream, mine, mine))
    for longer, slot in zip(streams, (theirs, mine), strict=True):
        assert all(torch.equal(x, torch.stack([first, slot], 2)) for x in DepthStream.read(longer))


def test_two_threads_may_be_the_first_to_read_a_branch(monkeypatch):
    slots = torch.randn(1, 5, 2, 2, 4, device=DEVICE)
    first, second = slots.unbind(2)
    trunk = DepthStream.append(DepthStream.empty(2), first, first)
    DepthStream.append(trunk, first, first)
    branch, fork, read = DepthStream.append(trunk, second, second), handles.write, []

    def interrupted(*args):
        monkeypatch.undo()
        read.append(in_another_thread(lambda: DepthStream.read(branch)[0]))
        return fork(*args)

    monkeypatch.setattr(handles, "write", interrupted)
    read.append(DepthStream.read(branch)[0])
    assert [torch.equal(x, slots) for x in read] == [True, True]


def test_recordings_that_overlap_in_two_threads():
    (block,) = models.blocks(1, device=DEVICE)
    x, step = models.tokens(1, 5, like=block), threading.Barrier(2, timeout=60)

    def later():
        with record_depth_share(block) as shares:
            step.wait()
            step.wait()
            block(x[:, :2])
        return shares

    with ThreadPoolExecutor(1) as pool:
        with record_depth_share(block) as mine:
            in_another_thread(lambda: block(x[:, :1]))  # a helper, with no recording of its own
            theirs = pool.submit(later)
            step.wait()
            block(x[:, :3])
        step.wait()
    block(x)
    assert [[each.shape[1] for each in shares] for shares in (mine, theirs.result())] == [
        [1, 3],
        [2],
    ]


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def saved_size(value):
    torch.save(value, file := io.BytesIO())
    return file.tell()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_made_during_a_recording_keeps_nothing(duplicate):
    layer = models.blocks(1, device=DEVICE)[0].attention
    x, size = models.tokens(1, 50, like=layer), saved_size(layer)
    with record_depth_share(layer) as shares:
        layer(x)
        assert saved_size(layer) == size
        twin = duplicate(layer)
    twin(x)
    assert len(shares) == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_cache_is_saved_without_its_spare_room(duplicate):
    k = torch.randn(1, 5, 2, 64, device=DEVICE)
    roomy, exact = KVCache(4096), KVCache()
    for cache in (roomy, exact):
        cache.extend(k[:, :1], -k[:, :1])
    assert saved_size(roomy) <= saved_size(exact) + 64  # Files are padded to multiples of 64.
    twin = duplicate(roomy)
    early, _ = twin.extend(k[:, 1:2], -k[:, 1:2])
    keys, values = twin.extend(k[:, 2:], -k[:, 2:])
    assert torch.equal(keys, k) and torch.equal(values, -k)
    assert keys.data_ptr() == early.data_ptr()  # The reserve is back.

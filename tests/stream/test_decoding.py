"""A step of eager decoding, which takes one launch."""

from unittest import mock

import pytest
import torch

from moda_backends.stream import decoding, launchers
from moda_dispatch.nn import DepthStream
from tests import reference
from tests.harness import DEVICE, HALF, ON_GPU
from tests.models import assert_same
from tests.triton_common import by_address

pytestmark = pytest.mark.kernels
BATCH, KEYS = 3, 70


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def on_device(*values):
    return torch.tensor(values, device=DEVICE)


def masked():
    """The last sample sees no key at all."""
    return {"kv_start": on_device(-4, 66, 99), "key_mask": randn(BATCH, KEYS) > 0}


CASES = {
    "plain": lambda: {},
    "masks": masked,
    "a window": lambda: {"window": 5, "kv_start": on_device(0, 68, 3), "scale": 0.3},
    "a window that is not causal": lambda: {"window": 5, "causal": False},
    "a gate": lambda: masked() | {"depth_gate": randn(6), "depth_bias": randn(12)[::2]},
    "depth turned off": lambda: masked() | {"depth_bias": torch.full_like(randn(6), -torch.inf)},
}


@torch.no_grad()
def launches(writes, options, dtype=torch.float32, heads=(6, 2), dims=(16, 16), slot_bits=None):
    """Checks each layer against the reference, and returns how many took the one launch."""
    stream, slots = DepthStream.empty(sum(writes), slot_bits=slot_bits), []
    tolerance = 1e-5 if dtype == torch.float32 and slot_bits is None else 1e-2
    with mock.patch.object(launchers, "decode", wraps=launchers.decode) as spy:
        for append in writes:
            q = randn(BATCH, 1, heads[0], dims[0], dtype=dtype)
            k, v = (randn(BATCH, heads[1], KEYS, x, dtype=dtype).transpose(1, 2) for x in dims)
            depth = [torch.stack(each, 2).double() for each in zip(*slots, strict=True)]
            expected, _ = reference.moda(q.double(), k.double(), v.double(), *depth, **options)
            if "kv_start" in options:
                k[1, :66] = v[1, :66] = torch.nan
            given = options | {"append": append, "backend": "triton"}
            out, stream = DepthStream.attend(stream, q, k, v, **given)
            assert_same(out, expected, tolerance)
            slots += [(k[:, -1:], v[:, -1:])] * append
            assert not slots or not stream.any()
    return spy.call_count


@pytest.fixture(autouse=True)
def repeated_from_the_launch_cache(monkeypatch, deterministic):
    torch.manual_seed(0)
    if not ON_GPU:
        by_address.enable(monkeypatch)


@pytest.mark.parametrize("name", CASES)
def test_options(name):
    assert launches([False, True, True, False, True, True, False], CASES[name]()) == 6


@pytest.mark.parametrize(
    ("heads", "dims"), [((1, 1), (128, 128)), ((16, 1), (20, 20)), ((4, 4), (192, 64))]
)
def test_sizes(heads, dims):
    assert launches([True] * 4, {}, HALF, heads, dims) == 4


def test_more_slots_than_a_tile_holds():
    assert launches([True] * 19, {}, heads=(1, 1)) == 19


def test_what_it_leaves_to_the_general_path(monkeypatch):
    assert not launches([True, True], {"softcap": 2.0})
    assert not launches([True, True], {"sinks": randn(6)})
    assert not launches([True, True], {}, slot_bits=8)
    assert not launches([True, True], {}, heads=(17, 1))
    monkeypatch.setattr(decoding, "MOST_KEYS", KEYS - 1)
    assert not launches([True, True], {})


@torch.no_grad()
def test_two_branches_keep_their_own_slots():
    def step(stream, k):
        return DepthStream.attend(stream, k[:, -1:], k, k, append=True, backend="triton")[1]

    first, *others = randn(3, BATCH, KEYS, 2, 16)
    shared = step(DepthStream.empty(3), first)
    for k, stream in [(k, step(step(shared, k), first)) for k in others]:
        expected = torch.stack([x[:, -1:] for x in (first, k, first)], 2)
        assert torch.equal(DepthStream.read(stream)[0], expected)

import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from moda_backends.triton_common import launch_cache
from moda_dispatch import moda
from tests import interpreter

if not torch.cuda.is_available():
    interpreter.enable()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# On a GPU, transformers would download kernels for each model that it loads.
os.environ["USE_HUB_KERNELS"] = "NO"

pytest.register_assert_rewrite("tests.harness")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the longest tests, as CI does")


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("slow") else items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
    # The longest test goes first, or the other workers would idle while it ends.
    items.sort(key=lambda item: item.name != "test_every_option_compiles[sm90]")


@pytest.fixture(autouse=True)
def no_backend_preference(monkeypatch):
    monkeypatch.delenv("MODA_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def no_cached_launches_of_other_tiles():
    launch_cache.forget()


@pytest.fixture(autouse=True)
def leave_gpu_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def private_registry(monkeypatch):
    """Backends that a test registers, and the warning that comes once, end with it."""
    monkeypatch.setattr(moda.REGISTRY, "backends", dict(moda.REGISTRY.backends))
    monkeypatch.setattr(moda.REGISTRY, "added", [])
    monkeypatch.setattr(moda.REGISTRY, "warned", False)


@pytest.fixture
def overlapping(monkeypatch):
    """Even the smallest call runs its depth part beside its sequence part."""
    from moda_backends.moda import hiding, overlap

    monkeypatch.setattr(hiding, "LEAST_SAVING", -torch.inf)
    monkeypatch.setattr(hiding, "ISSUING", 0)
    monkeypatch.setattr(overlap, "SHORT", 0)
    with mock.patch.object(overlap, "_together", wraps=overlap._together) as spy:
        yield spy


@pytest.fixture
def at_any_length(monkeypatch):
    """Even the shortest call takes the kernels for Hopper, and a backward of one pass."""
    from moda_backends.gla import tiles as gla
    from moda_backends.hstu import tiles as hstu
    from moda_backends.moda import tiles

    monkeypatch.setattr(gla, "LEAST_FOR_HOPPER", 0)
    for least in (tiles.LEAST_FOR_HOPPER, tiles.LEAST_FOR_ONE_PASS, hstu.LEAST_FOR_ONE_PASS):
        for width in least:
            monkeypatch.setitem(least, width, 0)


@pytest.fixture
def deterministic():
    """Also makes torch.empty return NaN, which exposes anything left unwritten."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)

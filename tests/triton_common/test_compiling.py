"""A launcher's new kernels compile side by side, and still launch in order."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from triton.runtime import _async_compile

from moda_backends.triton_common import launch_cache
from moda_backends.triton_common.compiling import compiled_together
from moda_backends.triton_common.launch_cache import cached, start

pytestmark = pytest.mark.kernels


@pytest.fixture
def kernel():
    def note(event):
        is_parallel = _async_compile.active_mode.get() is not None
        fake.events.append((event, is_parallel))
        return mock.Mock()

    fake = mock.MagicMock(events=[], arg_names=["number"])
    fake.run = lambda number, **_: note(f"compile {number}")
    fake.__getitem__.return_value = lambda number, **_: note(f"launch {number}")
    return fake


def test_all_compile_before_any_is_launched(kernel, monkeypatch):
    monkeypatch.setattr(launch_cache, "CACHED_DEVICES", ("cpu",))
    inner = cached(lambda x: start(kernel, 1, 2))

    @compiled_together
    def launcher(x):
        start(kernel, 1, 1)
        inner(x)  # A repeat from the cache would overtake the first.
        return x

    x = torch.ones(1)
    for _ in range(2):
        inner(x)
    kernel.events.clear()
    assert launcher(x) is x
    compiles, launches = (
        [(f"compile {n}", True) for n in "12"],
        [(f"launch {n}", False) for n in "12"],
    )
    assert kernel.events == compiles + launches


@pytest.mark.parametrize("where", ["launcher", "compiler"])
def test_an_interruption_leaves_later_launches_alone(kernel, where):
    @compiled_together
    def launcher():
        start(kernel, 1, 1)
        if where == "launcher":
            raise KeyboardInterrupt

    waiting = mock.patch.object(_async_compile, "as_completed", side_effect=KeyboardInterrupt)
    with waiting, pytest.raises(KeyboardInterrupt):
        launcher()
    start(kernel, 1, 2)
    assert [x for x in kernel.events if "launch" in x[0]] == [("launch 2", False)]


def test_the_portable_kernels_need_no_gluon():
    """They must go on working with a Triton in which Gluon's names have changed."""
    modules = ("gla.launchers", "hstu.launchers", "moda.sequence", "moda.overlap", "moda.fused")
    code = "".join(f"import moda_backends.{name}; " for name in modules)
    code += "import sys; sys.exit('moda_backends.triton_common.bulk' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

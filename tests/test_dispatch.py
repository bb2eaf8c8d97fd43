"""Choosing a backend."""

import collections
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from moda_backends.moda.call import MoDACall
from moda_backends.triton_common import support
from moda_dispatch import (
    Backend,
    BackendUnavailable,
    explain,
    moda,
    moda_attention,
    moda_attention_varlen,
    register_backend,
)
from tests.harness import DEVICE, ON_GPU, Case, needs_gpu, validated

ARGS = Case(tq=3).arguments()
FLOAT64 = Case(tq=3, dtype=torch.float64).arguments()

pytestmark = pytest.mark.usefixtures("private_registry")


def chosen(args=ARGS, **options):
    return explain(moda_attention, **args, **options).chosen


def sized(batch, tq, tk, dtype=torch.bfloat16, dim=128):
    def expanded(*shape):
        return torch.zeros(dim, dtype=dtype, device=DEVICE).expand(batch, *shape, dim)

    kv, depth = expanded(tk, 8), expanded(tq, 4, 8)
    return {"q": expanded(tq, 32), "k": kv, "v": kv, "depth_k": depth, "depth_v": depth}


def test_own_backends_object_to_nothing_ordinary():
    objections = explain(moda_attention, **ARGS).objections
    assert list(objections) == ["flash", "cudnn", "torch_flash", "triton", "torch"]
    assert objections["triton"] == objections["torch"] == []


def test_auto_takes_our_kernels_on_a_gpu_and_never_the_interpreter():
    assert chosen() == ("triton" if ON_GPU else "torch")


@needs_gpu
def test_auto_takes_a_vendor_for_long_sequences_that_gluon_cannot_take(monkeypatch):
    monkeypatch.setattr("moda_backends.moda.estimates._has_gluon", lambda device: False)
    training = sized(2, 4096, 4096)
    has_flash = not explain(moda_attention, **training).objections["flash"]
    assert chosen(training) == ("flash" if has_flash else "cudnn")
    assert chosen(sized(32, 1, 32768)) == "triton"
    assert chosen(sized(2, 4096, 4096, torch.float32)) == "triton"
    monkeypatch.setattr("moda_backends.moda.engines.flash_versions.find", lambda device: "missing")
    assert chosen(training) == "cudnn"
    assert chosen(sized(1, 65536, 65536, dim=64)) == "cudnn"
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert chosen(sized(1, 4096, 4096, dim=64)) == ("triton" if on_hopper else "cudnn")
    with sdpa_kernel(SDPBackend.MATH):
        assert (chosen(training), chosen(training, backend="cudnn")) == ("triton", "cudnn")


@pytest.mark.parametrize(
    ("backend", "variable", "expected"),
    [
        ("triton", "torch", "triton"),
        ("torch", "nonsense", "torch"),
        ("auto", "triton", "triton"),
        (" AUTO ", " Triton , torch", "triton"),
        (" Torch, triton,", None, "torch"),
        ("auto", "  ", "triton" if ON_GPU else "torch"),
        ("auto", "auto", "triton" if ON_GPU else "torch"),
    ],
)
def test_requests(backend, variable, expected, monkeypatch):
    if variable is not None:
        monkeypatch.setenv("MODA_BACKEND", variable)
    assert chosen(backend=backend) == expected


@pytest.mark.parametrize("request_", ["triton,torch", "triton,auto"])
def test_a_list_moves_past_objections(request_):
    assert chosen(FLOAT64, backend=request_) == "torch"


@pytest.mark.parametrize("through_environment", [False, True])
def test_a_named_backend_never_falls_back(through_environment, monkeypatch):
    monkeypatch.setenv("MODA_BACKEND", "cudnn,triton" if through_environment else "")
    backend = "auto" if through_environment else "cudnn,triton"
    with pytest.raises(BackendUnavailable, match=r"cudnn: .*float64.*\n.*triton: .*float64"):
        moda_attention(**FLOAT64, backend=backend)
    assert chosen(FLOAT64, backend=backend) is None
    assert issubclass(BackendUnavailable, RuntimeError)


@pytest.mark.parametrize("name", ["tritan", "torch,tritan", "", ","])
def test_unknown_names(name):
    with pytest.raises(ValueError, match=r"backend must name .*auto, flash, cudnn, .*, torch;"):
        moda_attention(**ARGS, backend=name)


def test_bad_requests(monkeypatch):
    with pytest.raises(TypeError, match="backend must be a str, got NoneType"):
        moda_attention(**ARGS, backend=None)
    monkeypatch.setenv("MODA_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"MODA_BACKEND must name .*got 'fast'"):
        moda_attention(**ARGS)


def test_triton_objects_to_wide_heads():
    (reason,) = explain(moda_attention, **Case(tq=1, v_dim=257).arguments()).objections["triton"]
    assert reason == "needs head sizes up to 256, got 64 and 257"


def test_explanation_prints_well():
    lines = str(explain(moda_attention, **FLOAT64)).splitlines()
    assert lines[0] == "chosen: torch"
    assert lines[4:] == [
        "  triton       needs float16, bfloat16 or float32, got torch.float64",
        "  torch        can run",
    ]


def test_fallback_warns_once_and_only_on_a_gpu():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        moda_attention(**FLOAT64, backend="torch")
        assert not [x for x in caught if "moda_dispatch" in str(x.message)]
        moda_attention(**FLOAT64)
        moda_attention(**FLOAT64)
    ours = [x for x in caught if "moda_dispatch" in str(x.message)]
    assert len(ours) == ON_GPU
    assert all("float64" in str(x.message) and x.filename == __file__ for x in ours)


def test_other_accelerators_get_the_warning_too():
    call = validated(ARGS)._replace(q=mock.Mock(is_cpu=False, is_cuda=False, is_meta=False))
    with pytest.warns(RuntimeWarning, match="needs an NVIDIA or AMD GPU"):
        assert moda.REGISTRY.select(call, "auto").name == "torch"


def test_a_registered_backend_runs_and_can_object():
    def objections(call):
        if call.causal:
            yield "is not causal"

    register_backend(moda_attention, Backend("mine", lambda call: (call.q + 1, None), objections))
    args = FLOAT64 | {"causal": False}
    assert torch.equal(moda_attention(**args, backend="mine"), args["q"] + 1)
    assert (chosen(args), chosen(FLOAT64)) == ("mine", "torch")
    packed = Case(tq=3, cu_q=(0, 3)).arguments()
    assert explain(moda_attention_varlen, **packed).objections["mine"] == ["is not causal"]


# What adding an option does to the call.
DEFAULTS = [*MoDACall._field_defaults.values(), None]
NewerCall = collections.namedtuple("NewerCall", [*MoDACall._fields, "dropout"], defaults=DEFAULTS)
for name, member in vars(MoDACall).items():
    if isinstance(member, (property, classmethod)) and name != "_make":
        setattr(NewerCall, name, member)


def test_a_backend_gets_no_option_that_it_does_not_list():
    register_backend(moda_attention, Backend("old", print, lambda call: ()))
    register_backend(moda_attention, Backend("new", print, lambda call: (), supports=("dropout",)))
    unset = NewerCall(*validated(ARGS))
    with_it = unset._replace(dropout=0.1)
    assert NewerCall.newer_options() == (*MoDACall.newer_options(), "dropout")
    assert moda.REGISTRY.select(unset, "old,new").name == "old"
    assert moda.REGISTRY.select(with_it, "auto").name == "new"
    objections = moda.REGISTRY.explain(with_it, "auto").objections
    assert objections.pop("new") == []
    assert all("does not support dropout" in reasons for reasons in objections.values())
    with pytest.raises(BackendUnavailable, match="torch: does not support dropout"):
        moda.REGISTRY.select(with_it, "torch")


def test_a_failing_kernel_is_not_papered_over():
    register_backend(moda_attention, Backend("broken", lambda call: 1 / 0, lambda call: ()))
    with pytest.raises(ZeroDivisionError):
        moda_attention(**ARGS, backend="broken,torch")


@pytest.mark.parametrize("name", ["torch", "auto", "Mine", "a,b", "a b", "", None])
def test_bad_backend_names(name):
    with pytest.raises(ValueError, match="name"):
        register_backend(moda_attention, Backend(name, print, print))


def test_bad_registrations():
    with pytest.raises(TypeError, match=r"must be a moda_dispatch\.Backend, got function"):
        register_backend(moda_attention, lambda call: call)
    with pytest.raises(TypeError, match="supports must be a tuple of names, got 'softcap'"):
        register_backend(moda_attention, Backend("mine", print, print, "softcap"))
    with pytest.raises(TypeError, match="op must be one of the functions moda_attention"):
        explain("moda_attention", **ARGS)


def test_importing_loads_no_optional_library():
    code = (
        "import sys, moda_dispatch, moda_dispatch.compat, moda_dispatch.nn\n"
        "print({'triton', 'flash_attn', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_missing_triton_is_an_objection():
    code = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, moda_dispatch as m\n"
        "x = torch.ones(1, 2, 1, 8)\n"
        "print(m.explain(m.moda_attention, x, x, x).objections['triton'])"
    )
    assert "pip install" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ((3, 6), "finds no C compiler"),
        ((3, 9), "cannot build its GPU driver (Python.h: not found)"),
    ],
)
def test_a_triton_that_cannot_build_is_an_objection(version, message, monkeypatch):
    driver = mock.Mock()
    driver.active.get_current_target.side_effect = RuntimeError("Python.h: not found")
    monkeypatch.setattr("triton.runtime.driver", driver)
    monkeypatch.setenv("CC", "no-such-compiler")
    reason = support._driver_objection(version)
    assert message in reason and "apt install gcc" in reason


def test_on_windows_triton_finds_its_own_compiler(monkeypatch):
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(support, "sys", mock.Mock(platform="win32"))
    assert support._driver_objection((3, 6)) is None


@needs_gpu
def test_auto_falls_back_where_there_is_no_c_compiler(tmp_path):
    code = "from tests.harness import *; check('auto', Case())"
    bare = {name: x for name, x in os.environ.items() if name != "CC"}
    bare |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", code], env=bare, text=True, capture_output=True)
    assert process.returncode == 0, process.stderr
    assert "slow 'torch' backend" in process.stderr and "install a C compiler" in process.stderr

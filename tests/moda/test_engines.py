"""The split around engines that are not ours: the merge, their objections and their discovery."""

import functools
import importlib.metadata
import inspect
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from moda_backends.core.gpu import Gpu
from moda_backends.moda import offsets, split
from moda_backends.moda.engines import cudnn, flash_versions, torch_flash, vendor
from moda_dispatch import moda
from tests.harness import DEVICE, ON_GPU, VENDORS, Case, check, needs_gpu, objections

aten = torch.ops.aten


def heads_first(*tensors):
    return [x.float().transpose(1, 2) for x in tensors]


def cpu_forward(call):
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *heads_first(call.q, call.k, call.v), 0.0, call.causal, scale=call.scale
    )
    return out.transpose(1, 2).to(call.q.dtype), lse


def cpu_backward(call, upstream):
    tensors = heads_first(upstream.dout, call.q, call.k, call.v, upstream.out)
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors, upstream.lse, 0.0, call.causal, scale=call.scale
    )
    return [x.transpose(1, 2).to(call.q.dtype) for x in grads]


@functools.cache
def cpu_flash_backend():
    return split.backend("cpu_flash", split.Engine(cpu_forward, cpu_backward, lambda call: ()))


@pytest.mark.kernels
@pytest.mark.skipif(ON_GPU, reason="the real engines run instead")
@pytest.mark.parametrize(
    "change",
    [
        *({}, {"causal": False, "tk": 50}, {"bias": True, "depth_chunk": 4}),
        *({"dtype": torch.float32}, {"sinks": True}, {"sinks": True, "slots": None}),
    ],
    ids=str,
)
def test_the_merge_around_an_unmodified_flash_attention(change, monkeypatch):
    monkeypatch.setitem(moda.REGISTRY.backends, "cpu_flash", cpu_flash_backend())
    assert objections("cpu_flash", Case(**change).arguments()) == []
    check("cpu_flash", Case(**change))


CALLS = {
    "Ordinary, in 16 bits": Case(),
    "Misaligned strides": Case(layout="misaligned"),
    "float32": Case(dtype=torch.float32),
    "Head size 20": Case(dim=20),
    "Head size 72": Case(dim=72),
    "Head size 160, with a backward": Case(dim=160),
    "Head size 264": Case(dim=264),
    "`Dv` differs from `D`": Case(v_dim=128),
    "`kv_start`, `kv_end`": Case(kv_end=(3, 4)),
    "`key_mask`, `first_key`": Case(shown=0.5, first_key=(0, 3)),
    "`window`": Case(window=4),
    "`softcap`": Case(softcap=30.0),
    "`sinks`": Case(sinks=True),
    "Packed, with one offsets tensor": Case(tq=33, cu_q=(0, 33)),
    "Packed, with two": Case(cu_q=(0, 7), cu_k=(0, 5)),
    "A gradient for lse": Case(lse=True),
    "Causal, `Tq < Tk`": Case(tk=40),
    "Causal, `Tq > Tk`": Case(tk=4),
    "One query, with a backward": Case(tq=1, tk=9),
    "Not causal, 192 keys, with a backward": Case(tq=192, causal=False),
    "Not causal, 197 keys": Case(tq=197, causal=False),
    "A backward in deterministic mode": Case(),
}


def test_the_manuals_table_says_who_objects(monkeypatch, request):
    monkeypatch.setattr(cudnn, "_probe", lambda device: None)
    monkeypatch.setattr(torch_flash, "_device_objection", lambda device: None)
    monkeypatch.setattr(flash_versions, "find", lambda device: 4)
    table = "| Call | `triton` | `flash` | `torch_flash` | `cudnn` |\n|---|---|---|---|---|\n"
    for label, case in CALLS.items():
        if "deterministic" in label:
            request.getfixturevalue("deterministic")
        args, cells = case.arguments(), [label]
        for name in ("triton", "flash", "torch_flash", "cudnn"):
            cells.append("no" if objections(name, args) else "yes")
        table += f"| {' | '.join(cells)} |\n"
    manual = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()
    assert re.search(r"\| Call \|.*?\n(?=\n)", manual, re.DOTALL)[0] == table


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("values", "total", "cut"),
    [
        ([0, 5, 30], 30, 30),
        ([0, 5, 20, 20, 21, 30], 31, 20),
        ([0, 0, 9], 12, 0),
        ([0, 0], 4, 0),
        (list(range(0, 3000, 2)), 3000, 2988),
    ],
    ids=["no unused rows", "ends at the margin", "all within it", "empty", "many"],
)
def test_dividing_packed_sequences_short_of_unused_rows(values, total, cut, deterministic):
    early, late = offsets.divide(torch.tensor(values, dtype=torch.int32, device=DEVICE), total, 10)
    assert early.tolist() == [min(x, cut) for x in values]
    assert late.tolist() == [max(x, cut) for x in values]


@needs_gpu
@pytest.mark.parametrize("backend", ["cudnn", "torch_flash"])
def test_pytorchs_own_engines_run_on_this_gpu(backend):
    assert objections(backend, Case().arguments()) == []


@pytest.mark.parametrize(
    ("backend", "capability", "version", "change", "trains", "expected"),
    [
        ("cudnn", 100, 91900, {"tq": 1}, False, "silently wrong for one query"),
        ("cudnn", 120, 92500, {"tq": 1}, False, "silently wrong for one query"),
        ("cudnn", 100, 92501, {"tq": 1}, False, None),
        ("cudnn", 100, 91900, {"tq": 9}, False, None),
        ("cudnn", 90, 91900, {"tq": 1}, False, None),
        ("cudnn", 90, 92800, {"dim": 192}, True, "a backward only for"),
        ("cudnn", 90, 92800, {"dim": 128, "v_dim": 256}, True, "a backward only for"),
        ("cudnn", 90, 92800, {"dim": 192}, False, None),
        ("cudnn", 90, 92800, {"dim": 192, "v_dim": 128}, True, None),
        ("cudnn", 90, 92800, {"dim": 256}, True, None),
        ("torch_flash", 89, 0, {"dim": 224}, True, "no backward for head sizes"),
        ("torch_flash", 89, 0, {"dim": 224}, False, None),
        ("torch_flash", 80, 0, {"dim": 224}, True, None),
    ],
)
def test_engines_object_where_pytorch_does(
    backend, capability, version, change, trains, expected, monkeypatch
):
    monkeypatch.setattr(cudnn, "_probe", lambda device: None)
    monkeypatch.setattr(torch_flash, "_device_objection", lambda device: None)
    monkeypatch.setattr(vendor, "describe", lambda device: Gpu(capability, 0, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    with torch.set_grad_enabled(trains):
        reasons = objections(backend, Case(**{"tq": 9, "tk": 9} | change).arguments())
    assert [expected in reason for reason in reasons] == [True] * bool(expected)


@needs_gpu
@pytest.mark.parametrize("backend", VENDORS)
@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_size_that_an_engine_accepts(backend, dim):
    check(backend, Case(batch=1, tq=200, dim=dim, slots=None))


@needs_gpu
@pytest.mark.parametrize(("dim", "v_dim"), [(8, 256), (256, 8), (192, 128), (128, 8), (136, 72)])
@pytest.mark.parametrize("causal", [True, False])
def test_cudnn_with_unequal_head_sizes(dim, v_dim, causal):
    args = Case(batch=1, tq=200, dim=dim, v_dim=v_dim, slots=None, causal=causal).arguments()
    if objections("cudnn", args):  # to the backward
        args |= {name: args[name].detach() for name in "qkv"}
    check("cudnn", args)


@needs_gpu
def test_cudnn_shares_no_plan_with_the_programs_own_sdpa():
    args = Case(tq=136, heads=2, slots=None).arguments()
    inputs = [args[name].transpose(1, 2) for name in "qkv"]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(*inputs, is_causal=True)
    out.backward(torch.randn(out.shape, device="cuda").to(out.dtype))  # not in out's layout
    check("cudnn", args)


def stand_in_for_flash_attn_2():
    """flash-attn 2.8's private signatures, over the copy of its kernels inside PyTorch."""

    def forward(
        q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        alibi_slopes, return_softmax,
    ):  # fmt: skip
        return aten._flash_attention_forward(
            q, k, v, None, None, q.shape[1], k.shape[1], dropout_p, causal, return_softmax,
            scale=softmax_scale, window_size_left=window_size_left,
            window_size_right=window_size_right,
        )[:4]  # fmt: skip

    def backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
    ):  # fmt: skip
        seed = torch.zeros(2, dtype=torch.uint64, device=q.device)
        grads = aten._flash_attention_backward(
            dout, q, k, v, out, softmax_lse, None, None, q.shape[1], k.shape[1], dropout_p, causal,
            seed, seed, scale=softmax_scale, window_size_left=window_size_left,
            window_size_right=window_size_right,
        )  # fmt: skip
        for target, grad in zip((dq, dk, dv), grads, strict=True):
            target.copy_(grad)

    return types.SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward)


@needs_gpu
@pytest.mark.parametrize(
    "change",
    [{}, {"tk": 200}, {"tq": 1, "tk": 300}, {"window": 5}, {"window": 5, "causal": False}],
    ids=str,
)
def test_flash_attn_2_engine(change, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", sys.modules.get("flash_attn", pytest))
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", stand_in_for_flash_attn_2())
    monkeypatch.setattr(flash_versions, "find", lambda device: 2)
    assert objections("flash", Case(**change).arguments()) == []
    check("flash", Case(**change))


def interface_4(*forward_keywords):
    def function(*names):
        parameters = [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in names]
        return mock.Mock(__signature__=inspect.Signature(parameters))

    shared = ("softmax_scale", "causal", "window_size_left", "window_size_right", "cu_seqlens_q")
    return types.SimpleNamespace(
        _flash_attn_fwd=function(*shared, *forward_keywords),
        _flash_attn_bwd=function(*shared, "dlse"),
    )


GOOD_4 = interface_4("return_lse")


@pytest.mark.parametrize(
    ("capability", "installed", "module_4", "expected"),
    [
        (90, {"flash-attn-4": "4.0.0b10"}, GOOD_4, 4),
        (100, {"flash-attn-4": "4.0.0b43", "flash-attn": "2.8.3"}, GOOD_4, 4),
        (90, {"flash-attn-4": "4.0.1"}, GOOD_4, 4),
        (80, {"flash-attn-4": "4.0.0b43", "flash-attn": "2.7.4.post1"}, GOOD_4, 2),
        (90, {"flash-attn-4": "4.0.0b43", "flash-attn": "2.8.3"}, None, 2),
        (120, {"flash-attn-4": "4.0.0b43"}, GOOD_4, 4),
        (120, {"flash-attn-4": "4.0.0b10"}, GOOD_4, "do not know on this GPU: pip"),
        (90, {}, None, r"^flash-attn 4 is not installed: pip install '[^']*\[cu13\][^']*'$"),
        (80, {"flash-attn-4": "4.0.0b43"}, GOOD_4, "^[^;]* GPU: use the torch_flash backend$"),
        (90, {"flash-attn-4": "4.0.0b9"}, GOOD_4, "4.0.0b9 is a version we do not know"),
        (90, {"flash-attn-4": "5.0.0"}, GOOD_4, "5.0.0 is a version we do not know"),
        (90, {"flash-attn-4": "4.0.0b99"}, interface_4(), "_flash_attn_fwd that we do not know"),
        (90, {"flash-attn-4": "4.0.0b43"}, None, "4 cannot be imported .*: pip install"),
        (80, {"flash-attn": "2.6.3"}, None, "2.6.3 is a version we do not know; .*torch_flash"),
        (75, {"flash-attn": "2.8.3"}, None, "compute capability 8.0 or later, got 7.5"),
    ],
)
def test_finding_flash_attn(capability, installed, module_4, expected, monkeypatch):
    def version(name):
        if name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(vendor, "describe", lambda device: Gpu(capability, 0, 0))
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", module_4)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", types.SimpleNamespace())
    found = flash_versions.find.__wrapped__(torch.device("cuda", 0))
    assert found == expected if isinstance(expected, int) else re.search(expected, found)

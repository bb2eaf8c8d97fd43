"""`auto` takes the backend with the least estimated time."""

import csv
import math
import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention import SDPBackend, sdpa_kernel

from moda_backends.core.gpu import Gpu
from moda_backends.moda import estimates
from moda_backends.moda.engines import flash_versions
from moda_dispatch import Backend, checks, explain, moda, moda_attention, register_backend

MANUAL = (Path(__file__).parents[1] / "docs/performance.md").read_text()
# Of the training and crossover suites, in ms, with no Gluon in `triton`'s sequence part.
# The estimates' rates are fitted to them.
H100_TIMES = Path(__file__).with_name("h100_times.csv").read_text().splitlines()
# Of an H200 on a slow host, for shapes that nothing was fitted to.
HELD_OUT = Path(__file__).with_name("held_out_times.csv").read_text().splitlines()
H200_BUS = 4.3e6
KERNELS = ("triton", "flash", "cudnn", "torch_flash")


def inputs(batch, tokens, kv_heads=8, group=4, dim=128, slots=8, keys=None, device="meta"):
    def zeros(*shape):
        return torch.zeros((), dtype=torch.bfloat16, device=device).expand(batch, *shape, dim)

    k, depth = zeros(keys or tokens, kv_heads), zeros(tokens, slots, kv_heads)
    return zeros(tokens, kv_heads * group), k, k, depth, depth


@pytest.fixture
def pretend(monkeypatch):
    """That tensors are on a GPU of some capability, where every backend can run every call."""

    def run(call):
        return call.q * 2, None

    def on(capability, gluon=False, **facts):
        monkeypatch.setattr(estimates, "_has_gluon", lambda device: gluon)
        monkeypatch.setattr(estimates, "describe", lambda device: Gpu(capability, 0, 132, **facts))
        monkeypatch.setattr(flash_versions, "has_4", lambda device: capability >= 90)
        backends = {
            name: Backend(name, run, lambda call: (), ("softcap",))
            for name in moda.REGISTRY.backends
        }
        monkeypatch.setattr(moda.REGISTRY, "backends", backends)
        monkeypatch.setattr(moda.REGISTRY, "added", [])
        monkeypatch.setattr(
            moda.REGISTRY,
            "estimates",
            lambda call: estimates.microseconds(call, moda._kernels(capability)),
        )

    on(90)
    return on


def table_after(heading):
    lines = MANUAL.split(f"## {heading}\n")[1].split("\n#")[0].splitlines()
    head, _, *rows = (
        [x.strip(" `") for x in line.split("|")[1:-1]] for line in lines if line[:1] == "|"
    )
    return [dict(zip(head, row, strict=True)) for row in rows]


def in_the_manual():
    for row in table_after("Forward and backward")[:-1]:
        shape = map(int, row["B, T, Hkv, G, D, L"].split(","))
        yield inputs(*shape), row["Shape"] != "vit", {x: float(row[x]) for x in KERNELS}


def measured(lines, pretend, card):
    """Each row's times, and what `explain` says if only the backends that ran it can."""
    for row in csv.DictReader(lines):
        sizes = {x: int(row[x]) for x in ("batch", "tokens", "kv_heads", "group", "dim", "slots")}
        times = {x: float(row[x]) for x in KERNELS if row[x]}
        pretend(90, **card)
        for name in set(KERNELS) - set(times):
            moda.REGISTRY.backends[name] = Backend(name, print, lambda call: ["did not run"])
        yield times, explain(moda_attention, *inputs(**sizes), causal=row["causal"] == "1")


@pytest.mark.parametrize(
    ("lines", "card", "count", "tolerance"),
    [(H100_TIMES, {}, 20, 0.11), (HELD_OUT, {"bus": H200_BUS}, 10, 0.16)],
    ids=["fitted", "held out"],
)
def test_the_estimates_agree_with_measured_times(pretend, lines, card, count, tolerance):
    rows = list(measured(lines, pretend, card))
    assert len(rows) == count
    for times, said in rows:
        assert times[said.chosen] <= 1.02 * min(times.values())
        if lines is H100_TIMES or min(times.values()) > 2:  # A slow host set the shorter ones.
            estimated = {x: said.estimates[x] / 1e3 for x in times}
            assert estimated == pytest.approx(times, rel=tolerance)


def test_the_choice_is_the_fastest_in_the_manuals_tables(pretend):
    pretend(90, gluon=True, bus=H200_BUS)
    cases = list(in_the_manual())
    assert len(cases) == 8
    for tensors, causal, times in cases:
        said = explain(moda_attention, *tensors, causal=causal)
        assert times[said.chosen] == min(times.values())
        if times["triton"] > 2:  # A slow host set the shorter ones.
            assert said.estimates["triton"] / 1e3 == pytest.approx(times["triton"], rel=0.16)


@pytest.mark.parametrize("change", [{"softcap": 30.0}, {"dim": 76}, {"dim": 256}], ids=str)
def test_long_calls_that_the_kernels_for_hopper_cannot_take_go_to_a_vendor(pretend, change):
    pretend(90, gluon=True)
    tensors = inputs(8, 8192, dim=change.get("dim", 128))
    estimated = explain(moda_attention, *tensors, softcap=change.get("softcap")).estimates
    assert explain(moda_attention, *inputs(8, 8192)).chosen == "triton"
    assert estimated["flash"] < estimated["triton"]


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ({"batch": 8, "tokens": 8192}, {}, "flash"),
        ({"batch": 8, "tokens": 8192}, {"window": 128}, "triton"),
        ({"batch": 256, "tokens": 256}, {}, "triton"),
        ({"batch": 64, "tokens": 512, "dim": 32}, {}, "triton"),
        ({"batch": 64, "tokens": 1, "keys": 32768}, {}, "triton"),
        ({"batch": 8, "tokens": 2048, "keys": 65536}, {}, "flash"),
        ({"batch": 1, "tokens": 256, "keys": 2**20, "kv_heads": 1}, {}, "triton"),
    ],
    ids=["long", "window", "short", "small heads", "decoding", "a chunk", "too few tiles"],
)
def test_vendors_get_only_long_runs_of_full_tiles(pretend, capability, shape, options, expected):
    pretend(capability)
    assert explain(moda_attention, *inputs(**shape), **options).chosen == expected


@pytest.mark.parametrize(("sequences", "expected"), [(4, "flash"), (256, "triton")])
def test_packed_sequences_count_as_longer_than_their_mean(pretend, sequences, expected):
    offsets = torch.arange(sequences + 1) * (65536 // sequences)
    packed = checks.packed_call(*(x[0] for x in inputs(1, 65536)), cu_seqlens_q=offsets)
    said = moda.REGISTRY.explain(packed, "auto")
    mean, twice = (
        explain(moda_attention, *inputs(x, 65536 // x)) for x in (sequences, sequences // 2)
    )
    assert said.chosen == expected
    for name in ("triton", "flash"):
        assert mean.estimates[name] < said.estimates[name] < twice.estimates[name]


@pytest.mark.parametrize(
    ("capability", "switched_off", "expected"),
    [
        (80, None, "flash torch_flash cudnn triton"),
        (120, None, "flash torch_flash cudnn triton"),
        (90, None, "flash cudnn triton torch_flash"),
        (100, None, "flash cudnn torch_flash triton"),
        (90, SDPBackend.CUDNN_ATTENTION, "flash triton torch_flash"),
        (80, SDPBackend.FLASH_ATTENTION, "flash cudnn triton"),
    ],
)
def test_auto_follows_pytorchs_order_and_switches(pretend, capability, switched_off, expected):
    pretend(capability)
    switches, order = {SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION} - {switched_off}, []
    with sdpa_kernel(list(switches)):
        while (name := explain(moda_attention, *inputs(8, 8192)).chosen) != "torch":
            order.append(name)
            moda.REGISTRY.backends[name] = Backend(name, print, lambda call: ["had its turn"])
    assert order == expected.split()


@pytest.mark.parametrize(
    ("factor", "expected"), [(0.99, "mine"), (1.01, "flash"), (math.inf, "flash")]
)
def test_a_users_backend_is_taken_where_it_says_that_it_is_fastest(pretend, factor, expected):
    def objections(call):
        return ["needs a causal mask"] * (not call.causal)

    def estimate(call):
        assert call.causal
        return factor * least

    tensors = inputs(8, 8192)
    least = min(explain(moda_attention, *tensors).estimates.values())
    register_backend(moda_attention, Backend("mine", print, objections, estimate=estimate))
    said = explain(moda_attention, *tensors)
    assert said.chosen == expected and said.estimates.get("mine", math.inf) == factor * least
    assert re.search(
        r"\n  flash +can run, in about [\d.]+ ms\n.*\n  torch +can run\n", str(said), re.S
    )
    assert explain(moda_attention, *tensors, causal=False).chosen == "flash"


def test_a_backend_with_no_estimate_comes_after_those_with_one(pretend, monkeypatch):
    monkeypatch.setattr(moda.REGISTRY, "estimates", lambda call: {})
    register_backend(moda_attention, Backend("first", print, lambda call: ()))
    assert explain(moda_attention, *inputs(1, 4)).chosen == "first"
    register_backend(moda_attention, Backend("second", print, lambda call: (), (), lambda call: 9))
    assert explain(moda_attention, *inputs(1, 4)).chosen == "second"


@pytest.mark.parametrize("time", [None, "fast", -1.0, math.nan, torch.ones(())], ids=str)
def test_a_bad_estimate(pretend, time):
    with pytest.raises(TypeError, match="estimate must be a function, got 5"):
        register_backend(moda_attention, Backend("mine", print, lambda call: (), estimate=5))
    register_backend(moda_attention, Backend("mine", print, lambda call: (), (), lambda call: time))
    with pytest.raises(ValueError, match="the estimate of 'mine' must be 0 µs or more"):
        moda_attention(*inputs(1, 4))


def test_changing_sizes_compile_again_only_when_the_winner_changes(pretend):
    def estimate(call):
        return 1e6 + call.q.shape[1]

    def winner(*tensors):
        return tensors[0] + 1, moda.REGISTRY.select(checks.dense_call(*tensors), "auto").name

    register_backend(moda_attention, Backend("mine", print, lambda call: (), estimate=estimate))
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(winner, backend=counter, fullgraph=True, dynamic=True)
    sizes = [(3, 50), (5, 300), (300, 200), (3, 9000), (7, 20000), (9, 70), (2, 6000)]
    names = [compiled(*inputs(*x))[1] for x in sizes]
    assert names == [winner(*inputs(*x))[1] for x in sizes]
    assert set(names) == {"triton", "flash"} and counter.frame_count == 2


def test_flash_attn_2_is_no_faster_than_pytorchs_copy(pretend, monkeypatch):
    monkeypatch.setattr(flash_versions, "has_4", lambda device: False)
    said = explain(moda_attention, *inputs(8, 8192))
    assert said.chosen == "cudnn" and said.estimates["flash"] == said.estimates["torch_flash"]


class Marked(torch.nn.Module):
    """Its output says whether `triton` was chosen."""

    def forward(self, *tensors):
        chosen = moda.REGISTRY.select(checks.dense_call(*tensors), "auto")
        return tensors[0][:, 0, 0, 0] + (chosen.name == "triton")


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_program_serves_every_size(pretend, strict, dynamic):
    axes = {0: torch.export.Dim("B"), 1: torch.export.Dim("T")} if dynamic else None
    long, short = inputs(8, 8192, device="cpu"), inputs(3, 100, device="cpu")
    program = torch.export.export(Marked(), long, dynamic_shapes=((axes,) * 5,), strict=strict)
    assert program.module()(*(short if dynamic else long)).all() == dynamic


def test_a_size_that_depends_on_values(pretend):
    def on_some(keep, *tensors):
        rows = keep.nonzero()[:, 0]
        return Marked()(*(x[rows] for x in tensors))

    torch.compiler.reset()
    compiled = torch.compile(on_some, backend="eager", fullgraph=True)
    out = compiled(torch.tensor([True, False, True]), *inputs(3, 16, device="cpu"))
    assert out.tolist() == [1, 1]

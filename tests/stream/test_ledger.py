"""Slot gradients that wait in a ledger equal concatenation's, whoever ends up reading them."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moda_backends.stream import launchers
from moda_backends.stream.gradient import Gradient
from moda_dispatch.nn import DepthStream
from tests import models, reference
from tests.harness import DEVICE, HALF, needs_gpu
from tests.models import assert_same

pytestmark = pytest.mark.kernels


class Model:
    """A stream that starts with `first` slots. Each layer attends, then appends `step` more."""

    def __init__(self, first=15, layers=4, step=1, shape=(1, 2, 1, 16), group=2, dtype=None):
        generator = torch.Generator().manual_seed(0)

        def randn(*size):
            values = torch.randn(size, generator=generator).to(HALF)
            return values.to(DEVICE, dtype or torch.float32).requires_grad_()

        rows = (*shape[:2], shape[2] * group, shape[3])
        self.first, self.layers, self.step = first, layers, step
        self.inputs = {
            "slots": randn(first + layers * step, 2, *shape),
            "q": randn(layers, *rows),
            "kv": randn(2, *shape),
            "bias": randn(rows[2]),
        }
        self.dout = randn(layers, *rows).detach()
        self.options = lambda layer: {}

    def start(self):
        return self.append(DepthStream.empty(len(self.inputs["slots"])), 0, self.first)

    def append(self, stream, first, count):
        for index in range(first, first + count):
            stream = DepthStream.append(stream, *self.inputs["slots"][index])
        return stream

    def layer(self, index, stream):
        options = {"backend": "triton", "depth_bias": self.inputs["bias"]} | self.options(index)
        out, stream = DepthStream.attend(
            stream, self.inputs["q"][index], *self.inputs["kv"], **options
        )
        loss = (out.float() * self.dout[index]).sum()
        return loss, self.append(stream, self.first + index * self.step, self.step)

    def loss(self, layer=None, stream=None, indices=None):
        total, stream = 0, self.start() if stream is None else stream
        for index in indices or range(self.layers):
            loss, stream = (layer or self.layer)(index, stream)
            total = total + loss
        return total

    def expected(self, dtype=torch.float64):
        inputs = {name: x.detach().to(dtype).requires_grad_() for name, x in self.inputs.items()}
        for index in range(self.layers):
            slots = inputs["slots"][: self.first + index * self.step].movedim(0, 3)
            options = {name: x for name, x in self.options(index).items() if name != "backend"}
            out, _ = reference.moda(
                inputs["q"][index], *inputs["kv"], *slots, depth_bias=inputs["bias"], **options
            )
            out.backward(self.dout[index].to(out.dtype))
        return {name: x.grad for name, x in inputs.items()}

    def check(self, loss=None):
        """Returns (entries, slots) for each time that a ledger was settled."""
        with mock.patch.object(launchers, "settle", wraps=launchers.settle) as settle:
            (self.loss() if loss is None else loss).backward()
        got, exact = {name: x.grad for name, x in self.inputs.items()}, self.expected()
        tolerance = 1e-5
        if self.dout.dtype == HALF:
            got, exact, plain = (x["slots"] for x in (got, exact, self.expected(HALF)))
            tolerance = 2 * (plain - exact).norm() / exact.norm()
        assert_same(got, exact, tolerance)
        return [(call.args[2].entries, call.args[3]) for call in settle.call_args_list]


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"first": 10, "layers": 9, "step": 2}, [(7, 14)]),
        ({"first": 17, "layers": 8, "group": 3}, [(5, 20)]),
        ({"first": 2, "layers": 8, "shape": (2, 2, 2, 24), "group": 1}, [(8, 2)]),
        ({"first": 2, "layers": 5, "shape": (1, 1, 12, 80), "group": 3}, [(5, 2)]),
        ({"first": 3, "layers": 6, "dtype": HALF}, [(6, 3)]),
        ({"first": 5, "layers": 4, "group": 5}, [(4, 5)]),
        ({"first": 2, "layers": 2, "group": 40}, [(1, 3), (1, 2)]),
        ({"first": 3, "layers": 2, "shape": (1, 2, 1, 7)}, [(1, 4), (1, 3)]),
    ],
    ids=[
        "two slots a layer",
        "two tiles",
        "batches and heads",
        "packs of wide heads",
        "half",
        "a wide group",
        "a group of several passes",
        "an odd head size",
    ],
)
def test_several_layers_share_a_pass(options, passes, deterministic):
    assert Model(**options).check() == passes


@needs_gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("backend", ["triton", "cudnn", "auto"])
def test_a_deep_model_on_the_gpu(backend, dim):
    model = Model(first=2, layers=35, step=2, shape=(2, 130, 512 // dim, dim), dtype=HALF)
    model.options = lambda layer: {"backend": backend}
    assert model.check() == [(8, 56), (8, 40), (8, 24), (7, 10)]


@pytest.mark.parametrize(
    "odd_one", [{"scale": 0.7}, {"backend": "torch"}, {"depth_chunk": 2}], ids=str
)
def test_a_layer_of_another_kind_in_between(odd_one):
    model = Model(first=17)
    model.options = lambda layer: odd_one if layer == 1 else {}
    assert model.check()[0] == (2, 18)


def test_unused_packed_rows_get_no_gradient(deterministic):
    model, offsets = Model(first=17, layers=2, shape=(1, 3, 1, 16)), torch.tensor([0, 2])
    model.dout[:, :, 2] = 0
    spoilt = model.inputs["q"].index_fill(2, torch.tensor([2], device=DEVICE), torch.nan)

    def layer(index, stream):
        q, (k, v) = spoilt[index, 0], model.inputs["kv"][:, 0]
        options = {"cu_seqlens": offsets, "depth_bias": model.inputs["bias"], "backend": "triton"}
        out, stream = DepthStream.attend(stream, q, k, v, **options)
        return (out * model.dout[index]).sum(), model.append(stream, 17 + index, 1)

    assert model.check(model.loss(layer)) == []


def test_a_read_among_the_layers_adds_its_gradient():
    model = Model(first=17, layers=2)
    loss, stream = model.layer(0, model.start())
    keys, values = DepthStream.read(stream)
    (loss + model.layer(1, stream)[0] + keys.sum() + 2 * values.sum()).backward()
    expected = model.expected()["slots"]
    expected[:18, 0] += 1
    expected[:18, 1] += 2
    assert_same(model.inputs["slots"].grad, expected)


def test_two_branches():
    model = Model(first=17, step=0)
    loss, stream = model.layer(0, model.start())
    loss = loss + sum(model.loss(stream=stream, indices=branch) for branch in ((1, 2), (3,)))
    assert sorted(model.check(loss)) == [(1, 17), (2, 17)]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_a_checkpoint_that_starts_with_an_append():
    model = Model(first=18, layers=2)

    def rest(stream):
        return model.loss(stream=model.append(stream, 17, 1))

    stream = model.append(DepthStream.empty(20), 0, 17)
    assert model.check(checkpoint(rest, stream, use_reentrant=True)) == []


@pytest.mark.parametrize("compiled_ones", [(0,), (1,), (2,), (0, 2)], ids=str)
def test_compiled_layers_among_eager_ones(compiled_ones):
    model = Model(first=3, layers=3, group=8)
    fast = compiled(model.layer)
    loss = model.loss(lambda i, stream: (fast if i in compiled_ones else model.layer)(i, stream))
    assert model.check(loss) == [(3, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("returned", ["both", "the trunk and a branch", "neither"])
def test_branches_inside_a_compiled_graph(returned, compiler):
    model = Model(first=3, layers=5, step=0)

    def fork(stream):
        first, trunk = model.layer(0, stream)
        (second, left), (third, right) = model.layer(1, trunk), model.layer(2, trunk)
        ends = {"both": (left, right), "the trunk and a branch": (trunk, left), "neither": ()}
        return first + second + third, ends[returned]

    start = model.start()
    loss, ends = compiled(fork, compiler)(start)
    for index, stream in zip((3, 4), ends or (start, start), strict=True):
        loss = loss + model.layer(index, stream)[0]
    model.check(loss)


def test_branches_from_a_compiled_graphs_input():
    model = Model(first=3, layers=2, step=0)
    model.check(compiled(lambda x: model.layer(0, x)[0] + model.layer(1, x)[0])(model.start()))


def test_a_stream_that_a_graph_copies_on_its_way_out_is_refused():
    model = Model(first=3, layers=2)
    stream = compiled(lambda stream: 2 * model.layer(0, stream)[1])(model.start())
    with pytest.raises(RuntimeError, match="lost its slots"):
        model.layer(1, stream)


def test_runs_of_tokens_as_in_context_parallelism(deterministic):
    model = Model(first=5, layers=2, shape=(2, 4, 1, 16), group=8)

    def layer(index, stream):
        (k, v), outs = model.inputs["kv"], []
        options = {"depth_bias": model.inputs["bias"], "backend": "triton"}
        for first in (0, 2):
            run = (
                model.inputs["q"][index, :, first : first + 2],
                k[:, : first + 2],
                v[:, : first + 2],
            )
            out, stream = DepthStream.attend(stream, *run, first_token=first, **options)
            outs.append(out)
        loss = (torch.cat(outs, 1) * model.dout[index]).sum()
        return loss, model.append(stream, 5 + index, 1)

    assert model.check(model.loss(layer)) == [(3, 5)]


def checkpointed(reentrant, call=models.directly):
    return functools.partial(checkpoint, call, use_reentrant=reentrant)


MODES = {
    "eager": lambda: models.directly,
    "reentrant": lambda: checkpointed(True),
    "non-reentrant": lambda: checkpointed(False),
    "compiled": lambda: compiled(models.directly),
    "inductor": lambda: compiled(models.directly, "inductor"),
    "dynamic shapes": lambda: compiled(models.directly, dynamic=True),
    "compiled, reentrant": lambda: checkpointed(True, compiled(models.directly)),
    "a compiled checkpoint": lambda: compiled(lambda *args: checkpointed(False)(*args)),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MODES, "a compiled model", "autograd.grad"])
def test_every_mode_shares_one_ledger(mode):
    stack = models.blocks(5, torch.float32, DEVICE, kv_heads=1, qk_norm=True, backend="triton")
    x = models.tokens(2, 3, like=stack)
    expected = models.gradients(stack, x, lambda: models.loss_of(models.concatenated(stack, x)))
    run = functools.partial(models.streamed, call=MODES.get(mode, MODES["eager"])())
    run = compiled(run) if mode == "a compiled model" else run
    with mock.patch.object(launchers, "settle", wraps=launchers.settle) as settle:
        if mode == "autograd.grad":
            got = {"x": torch.autograd.grad(models.loss_of(run(stack, x)), x)[0]}
        else:
            got = models.gradients(stack, x, lambda: models.loss_of(run(stack, x)))
    assert_same(got, {name: expected[name] for name in got}, 1e-4)
    assert [(call.args[2].entries, call.args[3]) for call in settle.call_args_list] == [(4, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_stream_that_nobody_reads_needs_no_dense_gradient(mode):
    stack = models.blocks(3, torch.float32, DEVICE, qk_norm=True, backend="triton")
    x = models.tokens(2, 3, like=stack)
    expected = models.gradients(stack, x, lambda: models.loss_of(models.concatenated(stack, x)))
    run = functools.partial(models.streamed, stack, x, MODES[mode]())
    with mock.patch.object(Gradient, "dense", side_effect=AssertionError):
        assert_same(models.gradients(stack, x, lambda: models.loss_of(run())), expected, 1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"rotate_depth": False}, {"rope_theta": None}, {"ffn_slot": False, "qk_norm": True}],
    ids=str,
)
def test_blocks_with_other_options(options, deterministic):
    stack = models.blocks(3, torch.float32, DEVICE, backend="triton", head_dim=12, **options)
    x = models.tokens(2, 3, like=stack)
    got, expected = (
        models.gradients(stack, x, lambda run=run: models.loss_of(run(stack, x)))
        for run in (models.streamed, models.concatenated)
    )
    assert_same(got, expected, 1e-4)


def test_two_backwards_from_one_gradient_keep_their_entries_apart():
    model = Model(first=17, layers=2)
    first, stream = model.layer(0, start := model.start())
    (later,) = torch.autograd.grad(model.layer(1, stream)[0], stream)
    held = [
        torch.autograd.grad((x * first, stream), start, (None, later), retain_graph=True)[0]
        for x in (1, 2)
    ]
    slots = model.inputs["slots"]
    once, twice = (torch.autograd.grad(start, slots, x, retain_graph=True)[0] for x in held)
    assert_same(twice - once, torch.autograd.grad(first, slots)[0], 1e-4)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "mode", [torch.autograd.detect_anomaly, functools.partial(FlopCounterMode, display=False)]
)
def test_modes_that_watch_the_backward(mode, deterministic):
    model = Model(first=17, layers=2)
    loss = model.loss()
    with mode():
        model.check(loss)


def test_a_second_backward_starts_afresh():
    model = Model(first=17, layers=2)
    loss = model.loss()
    loss.backward(retain_graph=True)
    for x in model.inputs.values():
        x.grad = None
    assert model.check(loss) == []


@pytest.mark.slow
@pytest.mark.parametrize("forward_is_compiled", [False, True])
def test_compiled_autograd(forward_is_compiled):
    model = Model(first=2, layers=2, step=0)
    layer = compiled(model.layer) if forward_is_compiled else model.layer
    loss, stream = layer(0, start := model.start())
    loss = loss + (layer(1, stream)[0] + layer(1, start)[0]) / 2
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_same({name: x.grad for name, x in model.inputs.items()}, model.expected())


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_softcap_and_sinks(backend):
    model = Model(first=3, layers=9)
    sinks = torch.tensor([0.5, -1.0], device=DEVICE, requires_grad=True)
    model.options = lambda layer: {"backend": backend, "softcap": 1.0 + layer, "sinks": sinks}
    model.expected()
    expected, sinks.grad = sinks.grad, None
    (loss := model.loss()).backward(inputs=[sinks], retain_graph=True)
    assert_same(sinks.grad, expected)
    model.check(loss)

"""Slot gradients that wait in a ledger equal concatenation's, whoever ends up reading them."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moda_backends.triton import depth
from moda_dispatch.nn import DepthStream
from tests import reference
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
        """Returns (rows, slots) for each time that a ledger was settled."""
        with mock.patch.object(depth, "settle", wraps=depth.settle) as settle:
            (self.loss() if loss is None else loss).backward()
        got, exact = {name: x.grad for name, x in self.inputs.items()}, self.expected()
        tolerance = 1e-5
        if self.dout.dtype == HALF:
            got, exact, plain = (x["slots"] for x in (got, exact, self.expected(HALF)))
            tolerance = 2 * (plain - exact).norm() / exact.norm()
        assert_same(got, exact, tolerance)
        return [(call.args[0].filled, call.args[0].slots) for call in settle.call_args_list]


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"first": 26, "layers": 6, "step": 2}, [(6, 32), (6, 16)]),
        ({"first": 17, "layers": 8, "group": 3}, [(6, 16), (15, 16), (3, 16)]),
        ({"first": 16, "layers": 2, "shape": (2, 2, 2, 24), "group": 1}, [(2, 16)]),
        ({"first": 17, "layers": 2, "shape": (1, 1, 12, 16), "group": 3}, [(6, 16)]),
        ({"first": 16, "layers": 3, "dtype": HALF}, [(6, 16)]),
        ({"first": 17, "layers": 2, "group": 5}, []),
        ({"first": 14, "layers": 3}, []),
    ],
    ids=[
        "two tiles",
        "a full ledger",
        "batches and heads",
        "packs of heads",
        "half",
        "a wide group",
        "few slots",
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
    assert model.check() == [(8, 64), (16, 48), (16, 32), (16, 16)]


@pytest.mark.parametrize(
    "odd_one", [{"scale": 0.7}, {"backend": "torch"}, {"depth_chunk": 2}], ids=str
)
def test_a_layer_of_another_kind_in_between(odd_one):
    model = Model(first=17)
    model.options = lambda layer: odd_one if layer == 1 else {}
    assert model.check()[0] == (4, 16)


def test_unused_packed_rows_get_no_gradient(deterministic):
    model, offsets = Model(first=17, layers=2, shape=(1, 3, 1, 16)), torch.tensor([0, 2])
    model.dout[:, :, 2] = 0
    spoilt = model.inputs["q"].index_fill(2, torch.tensor([2], device=DEVICE), torch.nan)

    def layer(index, stream):
        q, (k, v) = spoilt[index, 0], model.inputs["kv"][:, 0]
        options = {"cu_seqlens": offsets, "depth_bias": model.inputs["bias"], "backend": "triton"}
        out, stream = DepthStream.attend(stream, q, k, v, **options)
        return (out * model.dout[index]).sum(), model.append(stream, 17 + index, 1)

    assert model.check(model.loss(layer)) == [(4, 16)]


def test_a_hook_sees_the_whole_gradient():
    seen = {}
    for backend in ("torch", "triton"):
        model = Model(first=17)
        model.options = lambda layer, backend=backend: {"backend": backend}
        loss, stream = model.layer(0, model.start())
        stream.register_hook(lambda grad, key=backend: seen.update({key: grad[:, :, :18].clone()}))
        passes = model.check(loss + model.loss(stream=stream, indices=(1, 2, 3)))
    assert passes == [(6, 16)]  # The layer after the hook adds out of place.
    assert_same(seen["triton"], seen["torch"])


@pytest.mark.parametrize(
    "double",
    [
        lambda grad: setattr(grad, "data", 2 * grad.data),
        lambda grad: grad.mul_(2),
        lambda grad: 2 * torch.tensor(grad.tolist(), device=DEVICE),
    ],
    ids=["assigning data", "in place", "through a list"],
)
def test_a_hook_can_change_the_gradient(double):
    model = Model(first=17, layers=2)
    stream = model.start()
    stream.register_hook(double)
    model.loss(stream=stream).backward()
    assert_same(model.inputs["slots"].grad[:17], 2 * model.expected()["slots"][:17])


def test_two_branches():
    model = Model(first=17, step=0)
    loss, stream = model.layer(0, model.start())
    loss = loss + sum(model.loss(stream=stream, indices=branch) for branch in ((1, 2), (3,)))
    assert {(4, 16), (2, 16)} <= set(model.check(loss))


@pytest.mark.parametrize(
    ("reentrant", "wrapped", "passes"),
    [(False, (0, 1, 2), [(6, 16)]), (True, (0, 1, 2), []), (True, (1,), [(2, 16)])],
    ids=["non-reentrant", "reentrant", "one reentrant layer"],
)
def test_checkpointing(reentrant, wrapped, passes):
    model = Model(first=17, layers=3)
    again = functools.partial(checkpoint, model.layer, use_reentrant=reentrant)
    loss = model.loss(
        lambda index, stream: (again if index in wrapped else model.layer)(index, stream)
    )
    assert model.check(loss) == passes


def test_a_checkpoint_that_starts_with_an_append():
    model = Model(first=18, layers=2)

    def rest(stream):
        return model.loss(stream=model.append(stream, 17, 1))

    stream = model.append(DepthStream.empty(20), 0, 17)
    assert model.check(checkpoint(rest, stream, use_reentrant=True)) == [(4, 16)]


def test_a_compiled_layer_before_eager_ones():
    torch.compiler.reset()
    model = Model(first=17, layers=3)
    loss, stream = torch.compile(model.layer, fullgraph=True, backend="aot_eager")(0, model.start())
    assert model.check(loss + model.loss(stream=stream, indices=(1, 2))) == [(4, 16)]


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
    assert model.check(loss) == [(4, 16)]

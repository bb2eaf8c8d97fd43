"""The stream of a graph that runs with no Python: one that is exported, or in CUDA graphs."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moda_backends.stream.tiles import FEW_SLOTS
from moda_dispatch.nn import DepthStream
from tests import models
from tests.harness import DEVICE, HALF, needs_gpu
from tests.models import assert_same, concatenated, gradients, loss_of


class Watching:
    """A compiler that says whether it would make CUDA graphs, as Inductor does."""

    def __init__(self, cuda_graphs):
        self.get_compiler_config = lambda: {"triton.cudagraphs": cuda_graphs}
        self.unsafe = []

    def __call__(self, graph, _):
        nodes = (node for part in graph.modules() for node in part.graph.nodes)
        tags = (getattr(node.target, "tags", ()) for node in nodes)
        self.unsafe += [x for x in tags if torch.Tag.cudagraph_unsafe in x]
        return graph


def run(stack, x, capacity=4, slot_bits=None, call=models.directly):
    stream = DepthStream.empty(capacity, slot_bits=slot_bits)
    for block in stack:
        x, stream = call(block, x, stream)
    return x


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("cuda_graphs", "options", "is_plain"),
    [
        (True, {}, True),
        (True, {"slot_bits": 8}, True),
        (True, {"call": functools.partial(checkpoint, use_reentrant=False)}, True),
        (True, {"capacity": FEW_SLOTS + 1}, False),
        (False, {}, False),
    ],
    ids=["", "8 bits", "checkpoints", "many slots", "no graphs"],
)
def test_a_few_slots_need_no_operator_that_cuda_graphs_leave_out(cuda_graphs, options, is_plain):
    stack = models.blocks(3, device=DEVICE, qk_norm=True, slot_layers=(0, 1), backend="torch")
    x, compiler = models.tokens(2, 5, like=stack), Watching(cuda_graphs)
    compiled = torch._dynamo.optimize(compiler, nopython=True)(run)
    got, expected = (
        gradients(stack, x, lambda each=each: loss_of(each(stack, x, **options)))
        for each in (compiled, run)
    )
    assert_same(got, expected)
    assert bool(compiler.unsafe) != is_plain


def test_the_mode_is_read_from_the_real_compiler():
    def start(x):
        return DepthStream.append(DepthStream.empty(2), x, x)

    x = torch.ones(1, 3, 2, 16, device=DEVICE)
    assert torch.compile(start, mode="reduce-overhead")(x).shape == (1, 3, 1, 2, 2, 16)
    assert torch.compile(start)(x).shape == (2, 2, 16)


@pytest.mark.parametrize("v_dim", [16, 8])
def test_such_a_stream_goes_on_outside_the_graph(v_dim):
    q, k, v = inputs = [
        torch.randn(1, 3, 2, x, device=DEVICE, requires_grad=True) for x in (16, 16, v_dim)
    ]

    def start():
        return DepthStream.append(DepthStream.empty(3), k, v)

    def attend(stream, q, k, v):
        return DepthStream.attend(stream, q, k, v, append=True)

    def grads(stream):
        out, stream = attend(stream, q, k, v)
        loss = out.sin().sum() + sum(x.square().sum() for x in DepthStream.read(stream))
        return dict(zip("qkv", torch.autograd.grad(loss, inputs), strict=True))

    compiled = torch._dynamo.optimize(Watching(True), nopython=True)(start)
    assert_same(grads(compiled()), grads(start()))
    with pytest.raises(ValueError, match="this DepthStream's slots are"):
        DepthStream.append(compiled(), k[:, :2], v[:, :2])


@needs_gpu
@pytest.mark.parametrize("capacity", [4, FEW_SLOTS + 1])
def test_the_compilers_own_cuda_graphs(capacity):
    options = {"qk_norm": True, "slot_layers": (0, 2), "head_dim": 64}
    stack, wide = (models.blocks(4, HALF, DEVICE, **options).to(x) for x in (HALF, torch.float64))
    compiled = torch.compile(run, mode="reduce-overhead", fullgraph=True)
    strict = {"triton.cudagraph_or_error": True, "graph_partition": False} if capacity == 4 else {}
    with torch._inductor.config.patch(strict):
        for _ in range(4):  # a warm-up, the capture, and replays
            x = torch.randn(2, 40, models.DIM, device=DEVICE, dtype=HALF, requires_grad=True)
            got = gradients(stack, x, lambda x=x: loss_of(compiled(stack, x, capacity)))
            x = x.detach().double().requires_grad_()
            assert_same(got, gradients(wide, x, lambda x=x: loss_of(concatenated(wide, x))), 0.1)

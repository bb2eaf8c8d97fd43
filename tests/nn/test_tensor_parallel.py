"""Tensor and pipeline parallelism on two real processes, against one process's gradients."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from examples import pipeline
from moda_dispatch.nn import KVCache, tensor_parallel
from tests import models
from tests.models import assert_same, concatenated, gradients, loss_of, streamed
from tests.ranks import error_of, on_ranks, whole

RANKS = 2
pytestmark = pytest.mark.xdist_group("tensor parallel")
EVERYTHING = {"qk_norm": True, "depth_bias": 0.0, "bias": True, "heads": 8, "kv_heads": 4}
EVERYTHING |= {"depth_gate": 0.5}
MODELS = {
    "everything": EVERYTHING,
    "a budget": EVERYTHING | {"slot_layers": [1]},
    "plain": {"ffn_slot": False},
    "post-norm, unrotated": EVERYTHING | {"post_norm": True, "rotate_depth": False},
}
CALLS = {
    "dense": {},
    "padded": {"kv_start": torch.tensor([0, 7])},
    "packed": {"cu_seqlens": torch.tensor([0, 5, 12])},
}
PIPELINES = {
    "1F1B": (2, "everything"),
    "interleaved": (4, "everything"),
    "stages before and after the only slots": (4, "a budget"),
}
USUAL_PLAN = {
    **{f"attention.{x}_proj": ColwiseParallel for x in "qkv"},
    **{f"ffn.{x}_proj": ColwiseParallel for x in ("gate", "up")},
    **{f"{x}_proj": RowwiseParallel for x in ("attention.o", "ffn.down")},
}


@functools.cache
def mesh():
    return dist.init_device_mesh("cpu", (RANKS,))


def inputs(stack, call):
    x = models.tokens(2, 12, like=stack).detach()
    if call == "padded":
        x[1, :7] = 0
    return (x[0] if call == "packed" else x).requires_grad_()


def results(stack, call="dense", how=models.directly, own_tokens=False):
    x = inputs(stack, call)
    own = x.chunk(RANKS, -2)[dist.get_rank()] if own_tokens else x
    out = streamed(stack, own, how, **CALLS[call])
    grads = whole(gradients(stack, x, lambda: loss_of(out)))
    if own_tokens:
        dist.all_reduce(grads["x"])
    return grads


def sharded(name="everything", call="dense", sequence=False, **options):
    stack = tensor_parallel(models.blocks(**MODELS[name]), mesh(), sequence_parallel=sequence)
    return results(stack, call, own_tokens=sequence, **options)


def by_hand(plan, **options):
    stack = models.blocks(**EVERYTHING | options)
    for block in stack:
        usable = {name: x() for name, x in plan.items() if getattr(block, name, True) is not None}
        parallelize_module(block, mesh(), usable)
    return results(stack)


def own_ffn(sequence=False):
    torch.manual_seed(1)
    stack = models.blocks(ffn=nn.Sequential(nn.Linear(32, 32), nn.Tanh()), **EVERYTHING)
    if sequence is not None:
        tensor_parallel(stack, mesh(), sequence_parallel=sequence)
    return results(stack)


def on_kernels():
    stack = models.blocks(2, torch.float32, backend="triton", **EVERYTHING)
    return results(tensor_parallel(stack, mesh()) if dist.is_initialized() else stack)


def collectives():
    """Of one forward and backward, with depth and without."""
    stack, counts = tensor_parallel(models.blocks(ffn_slot=False), mesh()), []
    for how in (models.directly, lambda block, x, _: (block(x)[0], None)):
        with torch.profiler.profile() as profile:
            streamed(stack, inputs(stack, "dense"), how).sum().backward()
        counts.append(sum(event.name.startswith("gloo:") for event in profile.events()))
    return counts


@torch.no_grad()
def generated():
    stack = tensor_parallel(models.blocks(**EVERYTHING), mesh())
    x, caches = inputs(stack, "dense"), {block: KVCache() for block in stack}

    def cached(block, *args):
        return block(*args, cache=caches[block])

    return torch.cat([streamed(stack, piece, cached) for piece in x.split([10, 1, 1], 1)], 1)


def left_as_it_was():
    stack = nn.ModuleList([*models.blocks(1), *models.blocks(1, heads=2, kv_heads=1)])
    message = error_of(lambda: tensor_parallel(stack, mesh()))
    return message, all(type(x) is nn.Parameter for x in stack.parameters())


def pipelined(count, name):
    stack, losses = models.blocks(5, **MODELS[name]), []
    x = models.tokens(4, 6, like=stack).detach()
    stages = pipeline.own_stages(nn.Identity(), list(stack), nn.Identity(), count, x.device)
    options = {"n_microbatches": 4, "loss_fn": lambda out, _: loss_of(out), "scale_grads": False}
    schedule = (
        Schedule1F1B(*stages, **options)
        if count == RANKS
        else ScheduleInterleaved1F1B(stages, **options)
    )
    for _ in range(2):
        stack.zero_grad()
        if dist.get_rank() == 0:
            schedule.step(x)
        else:
            schedule.step(target=x, losses=losses)
    grads = {name: x.grad for name, x in stack.named_parameters() if x.grad is not None}
    return grads, sum(losses[-4:])


def everything(folder):
    recompute = functools.partial(checkpoint, use_reentrant=False)
    without = {name: x for name, x in USUAL_PLAN.items() if name[-6] not in "kv"}
    as_dtensor = functools.partial(ColwiseParallel, use_local_output=False)
    return {
        **{(x, "dense", seq): sharded(x, sequence=seq) for x in MODELS for seq in (False, True)},
        **{
            ("everything", x, seq): sharded(call=x, sequence=seq)
            for x in CALLS
            for seq in (False, True)
        },
        "checkpointed": sharded(how=recompute),
        "usual plan": by_hand(USUAL_PLAN),
        "own FFN": own_ffn(),
        "kernels": None if torch.cuda.is_available() else on_kernels(),
        "collectives": collectives(),
        "generated": generated(),
        "weights": whole(tensor_parallel(models.blocks(**EVERYTHING), mesh()).state_dict()),
        "left as it was": left_as_it_was(),
        **{("pipeline", *each): pipelined(*each) for each in PIPELINES.values()},
        "refused": {
            "cannot be sharded by columns": error_of(
                lambda: by_hand(USUAL_PLAN | {"slot_proj": ColwiseParallel})
            ),
            "be sharded alike": error_of(lambda: by_hand(without)),
            "must return plain tensors": error_of(
                lambda: by_hand(USUAL_PLAN | {"attention.q_proj": as_dtensor})
            ),
            "1 do not divide among 2": error_of(lambda: by_hand(USUAL_PLAN, kv_heads=1)),
            "25 hidden units": error_of(lambda: tensor_parallel(models.blocks(ffn=25), mesh())),
            "cannot serve a Sequential": error_of(lambda: own_ffn(sequence=True)),
            "sharded already": error_of(
                lambda: tensor_parallel(tensor_parallel(models.blocks(), mesh()), mesh())
            ),
            "holds no MoDABlock": error_of(lambda: tensor_parallel(nn.Linear(2, 2), mesh())),
        },
    }


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    return on_ranks(RANKS, everything, tmp_path_factory.mktemp("ranks"))


def assert_gradients(got, expected, tolerance=1e-5):
    """A bias on every key of a softmax has a gradient of rounding alone."""
    assert got.keys() == expected.keys()
    names = [name for name, x in expected.items() if x.abs().max() > 1e-12]
    assert_same(*({name: x[name] for name in names} for x in (got, expected)), tolerance)


def in_one_process(name="everything"):
    stack = models.blocks(**MODELS[name])
    x = inputs(stack, "dense")
    return gradients(stack, x, lambda: loss_of(concatenated(stack, x)))


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_gradients(by_rank, name, sequence):
    for got in by_rank:
        assert_gradients(got[name, "dense", sequence], in_one_process(name))


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("call", ["padded", "packed"])
def test_padding_and_packing(by_rank, call, sequence):
    for got in by_rank:
        assert_gradients(
            got["everything", call, sequence], results(models.blocks(**EVERYTHING), call)
        )


@pytest.mark.parametrize("name", ["checkpointed", "usual plan"])
def test_other_ways(by_rank, name):
    for got in by_rank:
        assert_gradients(got[name], in_one_process())


def test_an_ffn_of_ones_own_stays_whole(by_rank):
    assert_gradients(by_rank[1]["own FFN"], own_ffn(sequence=None))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_on_our_kernels(by_rank):
    assert_gradients(by_rank[1]["kernels"], on_kernels())


def test_depth_adds_no_collective(by_rank):
    assert by_rank[0]["collectives"] == [4 * 4] * 2


def test_generation(by_rank):
    stack = models.blocks(**EVERYTHING)
    assert_same(by_rank[1]["generated"], concatenated(stack, inputs(stack, "dense")))


def test_the_whole_weights_are_one_processs(by_rank):
    assert_same(by_rank[1]["weights"], models.blocks(**EVERYTHING).state_dict(), 0)


def test_refusals(by_rank):
    for expected, message in by_rank[0]["refused"].items():
        assert message and message.startswith("ValueError") and expected in message
    message, is_unchanged = by_rank[0]["left as it was"]
    assert "1 do not divide among 2 ranks" in message and is_unchanged
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh"):
        tensor_parallel(models.blocks(), 2)


@pytest.mark.parametrize(("stages", "name"), PIPELINES.values(), ids=PIPELINES)
def test_pipelines(by_rank, stages, name):
    stack = models.blocks(5, **MODELS[name])
    x = models.tokens(4, 6, like=stack).detach()
    loss = loss_of(concatenated(stack, x))
    (first, _), (second, got) = (each["pipeline", stages, name] for each in by_rank)
    assert_same(got, loss)
    assert not first.keys() & second.keys()
    assert_gradients(first | second, gradients(stack, x, lambda: loss))

"""DDP, FSDP2 and context parallelism on two real processes, against one process's gradients."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from moda_backends.stream.gradient import Gradient
from moda_dispatch.nn import ContextParallel, Rotation
from tests import models
from tests.models import assert_same, concatenated, gradients, loss_of
from tests.ranks import on_ranks, whole

RANKS = 2
OPTIONS = {"qk_norm": True, "depth_bias": 0.0}
BUDGET = {"slot_layers": [1]}
CONTEXT = {
    "a budget": BUDGET,
    "causal": {"rotate_depth": False},
    "window": {"window": 4},
    "not causal": {"causal": False},
}
pytestmark = pytest.mark.xdist_group("distributed")
recompute = functools.partial(checkpoint, use_reentrant=False)


class Model(nn.Module):
    def __init__(self, call=models.directly, **options):
        super().__init__()
        self.stack, self.call = models.blocks(**OPTIONS | options), call

    def forward(self, x, **options):
        return models.streamed(self.stack, x, self.call, **options)


def whole_batch(model):
    return models.tokens(2, 12, like=model).detach()


def two_steps(model, wrapped, x, **options):
    """DDP reports unused weights only on the second."""
    with mock.patch.object(Gradient, "dense", side_effect=AssertionError("a dense copy")):
        for _ in range(2):
            grads = gradients(model.stack, x, lambda: RANKS * loss_of(wrapped(x, **options)))
    return whole(grads)


def ddp(call=models.directly, **options):
    model = Model(call, **options)
    x = whole_batch(model)[dist.get_rank(), None]
    return two_steps(model, nn.parallel.DistributedDataParallel(model), x)


def fsdp(call=models.directly, param_dtype=None, **options):
    model, mesh = Model(call, **options), dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    x = whole_batch(model)[dist.get_rank(), None]
    for module in (*model.stack, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype))
    return two_steps(model, model, x)


def context_parallel(options):
    model, parallel = Model(**options), ContextParallel()
    x = parallel.shard(whole_batch(model))
    with mock.patch.object(
        dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor
    ) as spy:
        out = model(x, context_parallel=parallel)
    sent = [call.args[1].numel() for call in spy.call_args_list]
    wrapped = nn.parallel.DistributedDataParallel(model)
    grads = two_steps(model, wrapped, x, context_parallel=parallel)
    work = int((parallel.positions(6, x.device) + 1).sum())
    return grads, parallel.gather(out).detach(), sent, work


def prompt_and_answer():
    """Labels whose ignored tokens fall unevenly on the ranks."""
    return torch.tensor([[-100] * 9 + [1, 2, 3], [-100] * 5 + [4] * 7])


def context_parallel_with_ignored_labels():
    """The loss as the manual gives it."""
    model, parallel, labels = Model(), ContextParallel(), prompt_and_answer()
    counted = (labels != -100).sum()
    x, labels = parallel.shard(whole_batch(model)), parallel.shard(labels)
    wrapped = nn.parallel.DistributedDataParallel(model)

    def loss():
        logits = wrapped(x, context_parallel=parallel)
        return F.cross_entropy(logits.mT, labels, reduction="sum") * parallel.ranks / counted

    return gradients(model.stack, x, loss)


def documents(parallel=None):
    """Rows whose documents start in different ranks' chunks."""
    first_key = torch.tensor([[0] * 4 + [4] * 7 + [11], [0] * 7 + [7] * 5])
    model, shard = Model(), (lambda x, axis=1: x) if parallel is None else parallel.shard
    options = {"first_key": shard(first_key), "context_parallel": parallel}
    rotation = Rotation.at(shard(torch.arange(12), 0), 8, 100.0)
    return model(shard(whole_batch(model)), rotation=rotation, **options).detach()


def fsdp_under_autocast(cast_forward_inputs):
    model, mesh = Model(dtype=torch.float32), dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    policy = MixedPrecisionPolicy(torch.float32, cast_forward_inputs=cast_forward_inputs)
    x = whole_batch(model)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        expected = model(x)
    for module in (*model.stack, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    with torch.autocast("cpu", torch.bfloat16):
        try:
            return model(x).detach(), expected
        except RuntimeError as error:
            return str(error)


def refusal(use):
    with pytest.raises(ValueError) as caught:
        use(ContextParallel(), Model())
    return str(caught.value)


def everything(folder):
    return {
        "DDP": ddp(),
        "DDP with checkpointing": ddp(recompute),
        "FSDP2": fsdp(),
        "a budget of slots": [ddp(**BUDGET), fsdp(**BUDGET), fsdp(recompute, **BUDGET)],
        "FSDP2 with checkpointing": fsdp(recompute),
        "FSDP2 with mixed precision": fsdp(param_dtype=torch.float32),
        **{name: context_parallel(options) for name, options in CONTEXT.items()},
        "ignored labels": context_parallel_with_ignored_labels(),
        "documents": ContextParallel().gather(documents(ContextParallel())),
        "autocast": [fsdp_under_autocast(cast) for cast in (False, True)],
        "length": refusal(lambda parallel, model: parallel.shard(torch.zeros(1, 6))),
        "masked": refusal(
            lambda parallel, model: model(
                x := whole_batch(model), key_mask=x[..., 0] > 0, context_parallel=parallel
            )
        ),
    }


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    return on_ranks(RANKS, everything, tmp_path_factory.mktemp("ranks"))


def in_one_process(**options):
    model = Model(**options)
    stack, x = model.stack, whole_batch(model)
    return gradients(stack, x, lambda: loss_of(concatenated(stack, x))), concatenated(stack, x)


@pytest.mark.parametrize(
    "name",
    [
        "DDP",
        "DDP with checkpointing",
        "FSDP2",
        "FSDP2 with checkpointing",
        "FSDP2 with mixed precision",
    ],
)
def test_data_parallel(by_rank, name):
    for results in by_rank:
        assert_same(results[name], in_one_process()[0])


def test_data_parallel_with_a_budget_of_slots(by_rank):
    for results in by_rank:
        for got in results["a budget of slots"]:
            assert_same(got, in_one_process(**BUDGET)[0])


@pytest.mark.parametrize("name", CONTEXT)
def test_context_parallel(by_rank, name):
    for results in by_rank:
        for got, expected in zip(results[name][:2], in_one_process(**CONTEXT[name]), strict=True):
            assert_same(got, expected)


def test_context_parallel_with_ignored_labels(by_rank):
    model, labels = Model(), prompt_and_answer()
    stack, x = model.stack, whole_batch(model)
    expected = gradients(stack, x, lambda: F.cross_entropy(concatenated(stack, x).mT, labels))
    for results in by_rank:
        assert_same(results["ignored labels"], expected)


def test_context_parallel_with_first_keys(by_rank):
    assert_same(by_rank[0]["documents"], documents())


def test_fsdp_under_autocast_must_not_cast_the_stream(by_rank):
    (got, expected), refused = by_rank[0]["autocast"]
    assert_same(got, expected)
    assert "cast_forward_inputs=False" in refused


def test_only_sequence_keys_cross_ranks_and_causal_work_is_even(by_rank):
    (*_, sent, work), (*_, other_work) = (results["causal"] for results in by_rank)
    keys_and_values = 2 * 2 * 6 * models.KV_HEADS * 8
    assert sent == [keys_and_values] * 4
    assert work == other_work


def test_refusals(by_rank):
    assert by_rank[0]["length"] == "2 ranks need a multiple of 4 tokens, got 6"
    assert "cannot take key_mask" in by_rank[0]["masked"]
    with pytest.raises(RuntimeError, match="init_process_group"):
        ContextParallel()

"""Where the kernels and the overlap's second CUDA stream meet DTensor's and FSDP's streams."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from examples import pipeline
from moda_backends.moda import overlap
from moda_dispatch.nn import ContextParallel, tensor_parallel
from tests import models
from tests.harness import DEVICE, ON_GPU, needs_gpu
from tests.models import assert_same, gradients, loss_of
from tests.nn.test_distributed import Model
from tests.ranks import on_ranks, whole

pytestmark = [pytest.mark.kernels, pytest.mark.xdist_group("one card")]
TOKENS = 256 if ON_GPU else 4
LAYOUTS = ["tensor", "fsdp", "fsdp, tensor", "fsdp, context"]


def build():
    model = Model(layers=4 if ON_GPU else 2, dtype=torch.float32, device=DEVICE, backend="triton")
    return model, models.tokens(2, TOKENS, like=model).detach()


def sharded(name):
    ranks, (model, x), options = dist.get_world_size(), build(), {}
    shape = (1, ranks) if "tensor" in name else (ranks, 1)
    mesh = dist.init_device_mesh(DEVICE, shape, mesh_dim_names=("fsdp", "heads"))
    if "tensor" in name:
        tensor_parallel(model, mesh["heads"])
    elif "context" in name:
        options["context_parallel"] = ContextParallel()
        x = options["context_parallel"].shard(x)
    else:
        x = x.chunk(ranks)[dist.get_rank()]
    for module in (*model.stack, model) if "fsdp" in name else ():
        fully_shard(module, mesh=mesh["fsdp"])
    for _ in range(4 if ON_GPU else 1):  # to reach the launch cache
        grads = gradients(model.stack, x, lambda: shape[0] * loss_of(model(x, **options)))
    return whole(grads)


def pipelined():
    (model, x), nothing = build(), torch.nn.Identity()
    stages = pipeline.own_stages(nothing, list(model.stack), nothing, 2, x.device)
    schedule = ScheduleInterleaved1F1B(stages, 2, lambda out, _: loss_of(out), scale_grads=False)
    schedule.step(x, target=x)
    return {name: weight.grad for name, weight in model.stack.named_parameters()}


def gather(shard, ranks, name):
    """DTensor's own all-gather crashes gloo on a GPU's tensors (pytorch#152645)."""
    gathered = shard.new_empty(ranks * len(shard), *shard.shape[1:])
    group = dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name
    dist.all_gather_into_tensor(gathered, shard.contiguous(), group)
    return gathered


def everything(folder):
    if dist.get_backend() == "gloo":
        torch.library.impl("_c10d_functional::all_gather_into_tensor", DEVICE, gather)
    with mock.patch.object(overlap, "pays", return_value=True):
        results = {name: sharded(name) for name in LAYOUTS}
        # gloo cannot send a GPU's tensors, nor send to its own rank as PyTorch 2.11's stages do.
        can_send = dist.get_world_size() == 1 and (ON_GPU or torch.__version__ >= "2.13")
        return results | ({"pipeline": pipelined()} if can_send else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "backend"),
    [(1, "nccl" if ON_GPU else "gloo"), pytest.param(2, "gloo", marks=needs_gpu)],
)
def test_every_layout(ranks, backend, tmp_path):
    model, x = build()
    expected = gradients(model.stack, x, lambda: loss_of(models.concatenated(model.stack, x)))
    for results in on_ranks(ranks, everything, tmp_path, backend):
        for grads in results.values():
            assert_same(grads, expected, 1e-4)

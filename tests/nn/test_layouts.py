"""FSDP2 with tensor and context parallelism on four real processes, and resuming across them."""

import json
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from examples import checkpoints, language_model
from moda_dispatch.nn import ContextParallel, tensor_parallel
from tests import models
from tests.models import assert_same, gradients, loss_of
from tests.nn.test_distributed import Model
from tests.ranks import error_of, on_ranks, whole

RANKS = 4
pytestmark = pytest.mark.xdist_group("layouts")
OFFSETS = torch.tensor([0, 1, 9, 9, 22])
LAYOUTS = {  # data, context and tensor parallel ranks
    "tensor": (2, 1, 2),
    "tensor, sequence": (2, 1, 2),
    "context": (2, 2, 1),
    "context, packed": (1, 4, 1),
    "context, packed, not causal": (1, 4, 1),
    "context, tensor, packed, sequence": (1, 2, 2),
    "context, tensor, compiled": (1, 2, 2),
}


def case(name):
    model = Model(layers=2 if "compiled" in name else 3, causal="not causal" not in name)
    if "packed" in name:
        return model, models.tokens(24, like=model).detach(), {"cu_seqlens": OFFSETS}
    return model, models.tokens(2, 12, like=model).detach(), {}


def sharded(name):
    data, context, tensor = LAYOUTS[name]
    grid = dist.init_device_mesh("cpu", (data, context, tensor))
    mesh = dist.init_device_mesh("cpu", (data * context, tensor), mesh_dim_names=("fsdp", "heads"))
    model, x, options = case(name)
    x = x.chunk(data)[grid.get_local_rank(0)]
    if context > 1:
        options["context_parallel"] = ContextParallel(grid.get_group(1))
        x = options["context_parallel"].shard(x, x.ndim - 2)
    if tensor > 1:
        tensor_parallel(model, mesh["heads"], sequence_parallel="sequence" in name)
    if "sequence" in name:
        x = x.chunk(tensor, -2)[grid.get_local_rank(2)]
    for block in model.stack:
        if "compiled" in name:
            block.compile(backend="aot_eager", fullgraph=True)
        fully_shard(block, mesh=mesh["fsdp"])
    fully_shard(model, mesh=mesh["fsdp"])
    torch.compiler.reset()
    with mock.patch.dict(torch._dynamo.utils.counters, clear=True):
        grads = gradients(model.stack, x, lambda: data * context * loss_of(model(x, **options)))
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return whole(grads), graphs


def example(out, *flags, stop_at=None):
    """Four steps of the language model, with a checkpoint after each."""
    save = checkpoints.Checkpoints.save

    def save_or_stop(self, curve):
        save(self, curve)
        if max(curve) == stop_at:
            raise InterruptedError

    sizes = {"LAYERS": 3, "DIM": 32, "HEADS": 4, "BATCH": 2, "CONTEXT": 16, "HELD_OUT_WINDOWS": 4}
    command = ["example", "--steps=4", f"--out={out}", f"--checkpoints={out}/saved", *flags]
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch.multiple(language_model, **sizes),
        mock.patch.object(language_model.training, "ON_GPU", False),
        mock.patch.object(checkpoints.Checkpoints, "save", save_or_stop),
    ):
        language_model.main()


def everything(folder):
    results = {name: sharded(name) for name in LAYOUTS}
    both = ("--tensor-parallel=2", "--context-parallel=2")
    results["stops"] = [
        error_of(lambda: example(folder / "moved", *both, stop_at=1)),
        error_of(lambda: example(folder / "moved", "--context-parallel=4", stop_at=2)),
        error_of(lambda: example(folder / "moved", *both, stop_at=3)),
    ]
    example(folder / "whole", *both)
    example(folder / "data", "--tensor-parallel=2")
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def by_rank(folder):
    return on_ranks(RANKS, everything, folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_fsdp_with(by_rank, name):
    model, x, options = case(name)
    expected = gradients(model.stack, x, lambda: loss_of(model(x, **options)))
    for results in by_rank:
        grads, graphs = results[name]
        assert_same(grads, expected)
        assert (graphs > 0) == ("compiled" in name)


def report(out):
    return json.loads((out / "language_model.json").read_text())


@pytest.mark.slow
def test_the_example_resumes_under_other_layouts_and_in_one_process(by_rank, folder):
    assert by_rank[0]["stops"] == ["InterruptedError: "] * 3
    with pytest.raises(SystemExit, match="trained with another seed"):
        example(folder / "moved", "--seed=1")
    example(folder / "moved")
    example(folder / "alone")
    expected = report(folder / "alone")
    for got in (report(folder / "moved"), report(folder / "whole")):
        for part in ("held-out loss", "depth share"):
            for name, figures in expected[part].items():
                assert got[part][name] == pytest.approx(figures, rel=1e-4)
    assert [path.name for path in (folder / "moved/saved/with-depth").iterdir()] == ["step-4"]
    first, *_, last = report(folder / "data")["held-out loss"]["with depth"].values()
    assert last < first


def test_a_layout_needs_torchrun(tmp_path):
    with pytest.raises(SystemExit, match="start this with torchrun"):
        example(tmp_path, "--fsdp")

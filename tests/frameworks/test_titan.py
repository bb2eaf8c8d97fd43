"""torchtitan's own trainer, on four real processes, against concatenation in its stock model."""

import functools
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from examples.titan import cpu
from tests.frameworks.common import command, concatenating, counting_attentions, named
from tests.models import assert_same
from tests.ranks import error_of, on_ranks

cpu.use()

from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.models.deepseek_v3.config_registry import deepseek_v3_debugmodel  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.qwen3.config_registry import qwen3_debugmodel  # noqa: E402

from examples.titan import config_registry  # noqa: E402
from examples.titan.model import with_depth  # noqa: E402

FAMILIES = {"llama3": (llama3_debugmodel, [0, 1, 2]), "qwen3": (qwen3_debugmodel, [0, 2])}
TENSOR, CONTEXT, PIPELINE = (
    f"--parallelism.{x}_parallel_degree=2" for x in ("tensor", "context", "pipeline")
)
SCHEDULE = "--parallelism.pipeline_parallel_schedule="
COMPILED = "--compile.enable --compile.components=model --compile.backend=aot_eager"
FULL, NONE = "activation-checkpoint:full", "activation-checkpoint:none"  # Selective is the default.
LAYOUTS = {
    "FSDP2": f"llama3 {NONE}",
    "selective": "llama3",
    "full": f"llama3 {FULL}",
    "tensor": f"qwen3 {TENSOR}",
    "tensor, compiled": f"llama3 {TENSOR} {COMPILED}",
    "context": f"llama3 {CONTEXT}",
    "context, tensor, compiled, full": f"qwen3 {CONTEXT} {TENSOR} {COMPILED} {FULL}",
    "pipeline": f"llama3 {PIPELINE} {SCHEDULE}1F1B",
    "interleaved pipeline, tensor": f"llama3 {PIPELINE} {TENSOR} {SCHEDULE}Interleaved1F1B",
    "pipeline, context": f"llama3 {PIPELINE} {CONTEXT} {SCHEDULE}GPipe",
}
REFUSED = {
    "must be headtail": f"llama3 {CONTEXT} --parallelism.context_parallel_load_balancer=ptrr",
    "default spmd_backend": "llama3 --parallelism.spmd_backend=full_dtensor",
    "last_save_in_hf": "llama3 --checkpoint.enable --checkpoint.last_save_in_hf "
    "--checkpoint.last_save_model_only",
}


def trainer_for(line, folder):
    family, *options = line.split()
    chosen = ["--module=examples.titan", f"--config={family}_tiny", f"--dump_folder={folder}"]
    small = ["--training.seq_len=16", "--training.local_batch_size=2", "--training.max_norm=1e9"]
    return ConfigManager().parse_args([*chosen, *small, *options]).build()


def one_step(line, folder):
    trainer, batches = trainer_for(line, folder), []

    def fed():
        for given, labels in trainer.batch_generator(trainer.dataloader):
            given["positions"][:, 11:] = torch.arange(5)  # Every row has several documents.
            batches.append([x.clone() for x in (given["input"], given["positions"], labels)])
            yield given, labels

    weights = named(trainer.model_parts)
    with counting_attentions() as attentions:
        trainer.train_step(fed())
    grads = named(trainer.model_parts, lambda weight: weight.grad)
    torch.compiler.reset()
    _clear_sharding_prop_cache()  # which would hand the next trainer this one's meshes
    gc.collect()
    return weights, batches, grads, attentions.call_count


def everything(folder):
    results = {name: one_step(line, folder) for name, line in LAYOUTS.items()}
    return results | {x: error_of(lambda x=x: trainer_for(REFUSED[x], folder)) for x in REFUSED}


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    return on_ranks(4, everything, tmp_path_factory.mktemp("ranks"))


def concatenated(family, weights, batches):
    stock, writers = FAMILIES[family]
    config, slots = stock().model_spec.model, []
    del config.layers[4:]
    model = config.build()
    ids, positions, labels = map(torch.cat, zip(*batches, strict=True))
    first_key = torch.arange(ids.shape[1]) - positions

    def attend(writes, q, k, v, **_):
        return concatenating(slots, q, k, v, first_key, writes)

    for index, layer in model.layers.items():
        layer.attention.inner_attention.forward = functools.partial(attend, int(index) in writers)
    for name, weight in model.named_parameters():
        weight.data = weights[name]
    F.cross_entropy(model(ids, positions).mT, labels).backward()
    return named([model], lambda weight: weight.grad)


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients(by_rank, name):
    weights, grads, batches = {}, {}, {}
    for own_weights, own_batches, own_grads, _ in (results[name] for results in by_rank):
        weights, grads = weights | own_weights, grads | own_grads
        batches[str(own_batches)] = own_batches  # Some ranks share theirs.
    assert all(0 < x.abs().max() < 10 for x in weights.values())  # They began on the meta device.
    every_batch = [batch for each in batches.values() for batch in each]
    expected = concatenated(LAYOUTS[name].split()[0], weights, every_batch)
    assert_same(grads, expected, 1e-4)


def test_selective_checkpointing_runs_no_attention_twice(by_rank):
    assert [by_rank[0][name][3] for name in ("FSDP2", "selective", "full")] == [4, 4, 8]


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_served_raises_at_the_start(by_rank, message):
    assert all(message in results[message] for results in by_rank)


def test_no_model_resumes_from_anothers_checkpoints():
    ours = (with_depth(llama3_debugmodel(), x) for x in (None, [], [0], [0, 1]))
    assert len({x.checkpoint.folder for x in (*ours, llama3_debugmodel())}) == 5


def test_bad_configs():
    with pytest.raises(ValueError, match="only Llama 3 and Qwen3"):
        with_depth(deepseek_v3_debugmodel())
    with pytest.raises(ValueError, match="slot_layers has 6"):
        with_depth(llama3_debugmodel(), [0, 6])


@pytest.mark.parametrize("config", [config_registry.llama3_8b, config_registry.qwen3_1_7b])
def test_the_large_models_have_8_slots(config):
    with torch.device("meta"):
        model = config().model_spec.model.build()
    assert sum(x.attention.inner_attention.writes for x in model.layers.values()) == 8


def test_the_command_learns_saves_and_resumes(tmp_path):
    def losses(*options):
        shorter = "--training.steps=6", "--checkpoint.interval=3", f"--dump_folder={tmp_path}"
        status, said = command("titan", *shorter, *options)
        assert status == 0, said
        return {int(n): float(x) for n, x in re.findall(r"step: +(\d+) +loss: +([\d.]+)", said)}

    first = losses()
    assert first[6] < first[1] - 1
    assert losses("--checkpoint.load_step=3") == {n: first[n] for n in (4, 5, 6)}

"""OLMo-core's own trainer, on four real processes, against concatenation in its stock model."""

import dataclasses
import functools
import json
import re
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from olmo_core.config import DType
from olmo_core.distributed import parallel
from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.nn.attention import GateConfig, SlidingWindowAttentionConfig
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
from olmo_core.train import Duration
from olmo_core.train import train_module as modules
from olmo_core.train.callbacks import Callback
from transformers import AutoModelForCausalLM

from examples.olmo import configs, to_transformers
from examples.olmo.__main__ import refuse_another_models_checkpoints, trainer_for
from examples.olmo.model import MoDATransformerConfig
from tests.frameworks.common import ROOT, command, concatenating, counting_attentions, named
from tests.models import assert_same
from tests.ranks import error_of, on_ranks

LENGTH = 32
TENSOR = {"tp_config": modules.TransformerTensorParallelConfig(degree=2)}
CONTEXT = modules.TransformerContextParallelConfig
ZIG_ZAG, ULYSSES = ({"cp_config": x(2)} for x in (CONTEXT.zig_zag, CONTEXT.ulysses))
FULL, SELECTIVE, ATTENTION = (
    {"ac_config": modules.TransformerActivationCheckpointingConfig(mode, modules=["*.attention"])}
    for mode in ("full", "selected_ops", "selected_modules")
)
DDP, FINE = (
    {"dp_config": modules.TransformerDataParallelConfig(name=x, wrapping_strategy="fine_grained")}
    for x in ("ddp", "fsdp")
)
PIPELINE = modules.TransformerPipelineParallelConfig(degree=2)
LAYOUTS = {
    "FSDP2": {},
    "selective": SELECTIVE,
    "full": FULL,
    "DDP, pre-norm, a window, a budget": DDP | {"variant": True, "documents": False},
    "attention wrapped alone": FINE | ATTENTION,
    "tensor": TENSOR | FULL,
    "tensor, compiled": TENSOR | SELECTIVE | {"compiled": True},
    "zig-zag": ZIG_ZAG | SELECTIVE | {"documents": False, "variant": True},
    "Ulysses": ULYSSES,
    "autocast": {"autocast_precision": DType.bfloat16},
}
REFUSED = {
    "use ulysses": ZIG_ZAG,
    "zig_zag or ulysses": {"cp_config": CONTEXT.llama3(2)},
    "no room for depth": {"pp_config": PIPELINE},
}


def model_config(variant=False):
    config = configs.MODELS["tiny"][0].merge(["ffn_slot=true", "init_std=0.1"])
    if variant:
        config.slot_layers, config.block.name = [1], TransformerBlockType.default
        config.block.sequence_mixer.sliding_window = SlidingWindowAttentionConfig(pattern=[5])
    return config


class Watching(Callback):
    def pre_step(self, batch):
        self.batch = {name: x.clone() for name, x in batch.items() if torch.is_tensor(x)}
        self.attentions.reset_mock()  # of the dry run

    def pre_optim_step(self):
        self.grads = named([self.trainer.train_module.model], lambda weight: weight.grad.clone())


def one_step(folder, variant=False, documents=True, compiled=False, **layout):
    parallel._WORLD_MESH = None  # OLMo-core allows a process only one.
    config = configs.experiment("tiny", folder, folder / "tokens.npy", on_gpu=False)
    config.model, config.trainer.no_checkpoints = model_config(variant), True
    config.trainer.max_duration, config.data_loader.global_batch_size = (
        Duration.steps(1),
        8 * LENGTH,
    )
    config.dataset.sequence_length, config.dataset.generate_doc_lengths = LENGTH, documents
    rows = 1 if "cp_config" in layout and documents else 2
    sizes = {"max_sequence_length": LENGTH, "rank_microbatch_size": rows * LENGTH}
    config.train_module = config.train_module.replace(**sizes, **layout)
    trainer = trainer_for(config)
    for block in trainer.train_module.model.blocks.values() if compiled else ():
        block._checkpoint_wrapped_module.compile(fullgraph=True, backend="aot_eager")
    trainer.add_callback("watching", watching := Watching())
    weights = named([trainer.train_module.model])
    with counting_attentions() as watching.attentions:
        trainer.fit()
    return weights, watching.batch, watching.grads, watching.attentions.call_count


def everything(folder):
    results = {name: one_step(folder, **layout) for name, layout in LAYOUTS.items()}
    dist.barrier()
    return results | {x: error_of(lambda x=x: one_step(folder, **REFUSED[x])) for x in REFUSED}


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    tokens = torch.randint(280, (64 * LENGTH,), generator=torch.Generator().manual_seed(0))
    tokens = tokens.clamp(max=configs.BYTES.eos_token_id).to(torch.uint16)  # Documents are short.
    tokens.numpy().tofile((folder := tmp_path_factory.mktemp("ranks")) / "tokens.npy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLMO_SHARED_FS", "1")
        return on_ranks(4, everything, folder)


def concatenated(weights, ids, variant=False, documents=True, **_):
    config, slots = model_config(variant), []
    fields = {x.name: getattr(config, x.name) for x in dataclasses.fields(TransformerConfig)}
    model = TransformerConfig(**fields).build()
    weights = {name: x.requires_grad_() for name, x in weights.items()}
    starts = F.pad(ids[:, :-1] == configs.BYTES.eos_token_id, (1, 0)) & documents
    first_key = (starts * torch.arange(LENGTH)).cummax(1).values

    def attend(layer, writes, q, k, v, **_):
        return concatenating(
            slots, q, k, v, first_key, writes, window=layer.window_size
        ).contiguous()

    def write_ffn_slot(layer, path, _, args):
        k, v = ((args[0] @ weights[f"{path}.w_{x}.weight"].T).unflatten(-1, (2, 16)) for x in "kv")
        k = F.rms_norm(k, (16,), weights[f"{path}.k_norm.weight"], 1e-6)
        slots.append((layer.rope(k, k, head_first=False)[1], v))

    for index, block in model.blocks.items():
        layer, writes = block.attention, int(index) in ([1] if variant else [0, 1, 2])
        layer.sdpa = functools.partial(attend, layer, writes)
        if writes:
            hook = functools.partial(write_ffn_slot, layer, f"blocks.{index}.ffn_slot")
            block.feed_forward.register_forward_pre_hook(hook)
    stock = {name: weights[name] for name, _ in model.named_parameters()}
    logits = torch.func.functional_call(model, stock, ids)
    F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).backward()
    return {name: x.grad for name, x in weights.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients(by_rank, name):
    weights, _, grads, _ = by_rank[0][name]
    assert all(0 < x.abs().max() <= 1 for x in weights.values())  # They began on the meta device.
    ids = torch.cat([results[name][1]["input_ids"] for results in by_rank]).unique(dim=0)
    tolerance = 0.1 if name == "autocast" else 1e-4  # which rounds to bfloat16
    assert_same(grads, concatenated(weights, ids, **LAYOUTS[name]), tolerance)


def test_selective_checkpointing_runs_no_attention_twice(by_rank):
    assert [by_rank[0][name][3] for name in ("FSDP2", "selective", "full")] == [4, 4, 8]


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_served_raises_at_the_start(by_rank, message):
    assert all(message in results[message] for results in by_rank)


def test_bad_configs():
    small = functools.partial(MoDATransformerConfig.olmo2_1M, 64)
    with pytest.raises(OLMoConfigurationError, match="takes no gate"):
        small(gate=GateConfig()).build()
    with pytest.raises(OLMoConfigurationError, match="PeriNormTransformerBlock with Attention"):
        small(block_name=TransformerBlockType.peri_norm).build()
    with pytest.raises(ValueError, match="slot_layers has 4"):
        small(slot_layers=[4]).build()


@pytest.mark.parametrize(("name", "slots"), [("700M", 70), ("700M-8-slots", 8)])
def test_the_papers_model(name, slots):
    model = configs.MODELS[name][0].build(init_device="meta")
    assert sum(block.slots for block in model.blocks.values()) == slots
    assert model.num_params == sum(map(torch.numel, model.parameters()))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def losses():
        steps = "max_duration.value=6", "callbacks.checkpointer.save_interval=3"
        options = (f"--trainer.{x}" for x in (*steps, "metrics_collect_interval=1"))
        status, said = command("olmo", "--out", folder, "--model.slot_layers=[0,2]", *options)
        assert status == 0, said
        return [float(x) for x in re.findall(r"train/CE loss=([\d.]+)", said)]

    folder = tmp_path_factory.mktemp("results")
    first = losses()
    shutil.rmtree(folder / "olmo-tiny/step6")
    return folder / "olmo-tiny/step6", first, losses()


def test_the_command_learns_saves_and_resumes(trained):
    _, first, again = trained
    assert len(first) == 6 and first[-1] < first[0] - 0.5
    assert again == first[3:]


def test_no_model_resumes_from_anothers_checkpoints(trained):
    config = configs.experiment("tiny", trained[0].parent, trained[0], on_gpu=False)
    with pytest.raises(SystemExit, match=r"has slot_layers=\[0, 2\]"):
        refuse_another_models_checkpoints(config)


def test_a_checkpoint_converts_to_transformers(trained, tmp_path):
    status, said = command("olmo.to_transformers", trained[0], tmp_path / "model")
    assert status == 0, said
    model, _ = to_transformers.load(trained[0])
    ids = torch.tensor([[*b"Depth is in the logits."]])
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids).logits, model(ids))
    # vLLM's tests serve this one, which the same commands made.
    folders = tmp_path / "model", ROOT / "tests/serving/from_olmo_core"
    new, served = (json.loads((x / "config.json").read_text()) for x in folders)
    assert all(new[x] == served[x] for x in ("base_model_type", "depth_gate", "slot_layers"))


@pytest.mark.parametrize(
    ("change", "message"),
    [("ffn_slot=true", "no FFN slots"), ("block.attention_residual_alpha=0.5", "lacks an option")],
)
def test_a_model_that_transformers_would_change_is_refused(trained, change, message):
    model = configs.MODELS["tiny"][0].merge([change]).build()
    with pytest.raises(SystemExit, match=message):
        to_transformers.convert(model.eval(), to_transformers.load(trained[0])[1])

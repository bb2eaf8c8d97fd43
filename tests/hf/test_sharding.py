"""transformers models on two real processes: FSDP2 and `tp_plan`, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moda_dispatch.hf import MoDAConfig, MoDAForCausalLM
from tests.hf.families import IDS, OPTIONS, SIZES, concatenated, converted, main_input, rows
from tests.models import assert_same
from tests.ranks import on_ranks, whole

RANKS = 2
pytestmark = pytest.mark.xdist_group("sharding")
WITH_A_PLAN = ["ours", "llama", "qwen3", "olmo2", "gemma2", "phi3"]


def gradients(model, x):
    model(x).logits.square().mean().backward()
    return whole({name: weight.grad for name, weight in model.named_parameters()})


def as_one(grads):
    return torch.cat([grads[name].flatten() for name in sorted(grads)])


def sharded(family, checkpointed):
    model, mesh = converted(family).cpu().train(), dist.init_device_mesh("cpu", (RANKS,))
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    layers = [x for x in model.modules() if type(x).__name__ in model._no_split_modules]
    assert len(layers) >= 3
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return as_one(gradients(model, main_input(family).cpu()[dist.get_rank(), None]))


def build(family):
    if family != "ours":
        return converted(family).cpu()
    torch.manual_seed(0)
    options = {"qk_norm": True, "ffn_slot": True, "depth_bias": 0.5, "attention_bias": True}
    return MoDAForCausalLM(MoDAConfig(**SIZES, **options)).eval()


def generated(model):
    mask = rows("001111111", "111111111").cpu()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(
        model.generate(IDS.cpu(), attention_mask=mask, pad_token_id=0, **options).logits
    )


def by_its_plan(family, folder):
    layout = DistributedConfig(tp_size=RANKS)
    model = AutoModelForCausalLM.from_pretrained(folder / family, distributed_config=layout)
    assert sum(hasattr(x, "device_mesh") for x in model.parameters()) >= 3 * 4
    return gradients(model, IDS.cpu()), generated(model)


def everything(folder):
    results = {family: [sharded(family, x) for x in (False, True)] for family in OPTIONS}
    if not torch.cuda.is_available():  # transformers would give each rank a GPU of its own.
        results |= {("plan", family): by_its_plan(family, folder) for family in WITH_A_PLAN}
    return results


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for family in WITH_A_PLAN:
        build(family).save_pretrained(folder / family)
    return on_ranks(RANKS, everything, folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", OPTIONS)
def test_fsdp(by_rank, family):
    expected = as_one(gradients(concatenated(family).cpu(), main_input(family).cpu()))
    for results in by_rank:
        for got in results[family]:
            assert_same(got, expected)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on the CPU")
@pytest.mark.parametrize("family", WITH_A_PLAN)
def test_tp_plan(by_rank, family):
    for results in by_rank:
        grads, logits = results["plan", family]
        assert_same(grads, gradients(build(family), IDS))
        assert_same(logits, generated(build(family)))

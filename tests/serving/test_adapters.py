"""LoRA adapters with depth parameters, and weights that are replaced in a running engine."""

import copy
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from vllm.lora.request import LoRARequest

from tests.serving.engines import PROMPTS, check, engine, generate, saved

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
KINDS = {
    "llama": {"family": "llama"},
    "ours": {"ffn_slot": True, "depth_bias": 0.0, "depth_gate": 0.5},
}


def adapter(model, folder, number, **options):
    """Returns the model with it, and the request for it."""
    torch.manual_seed(number)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], **options)
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    for name, weight in adapted.named_parameters():
        if weight.requires_grad:
            weight.detach().normal_(std=1 if "depth_" in name else 0.1)
    adapted.save_pretrained(folder := folder / f"adapter-{number}")
    return adapted, LoRARequest(folder.name, number, str(folder))


def reload(llm, model):
    """As TRL does, which under LoRA has each of depth's parameters inside a module of its name."""
    weights = [(re.sub(r"(\.depth_\w+)$", r"\1\1", x), y) for x, y in model.state_dict().items()]
    llm.llm_engine.model_executor.driver_worker.model_runner.reload_weights(iter(weights))
    llm.reset_prefix_cache()


def retrained(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight) * weight.std() * 0.3)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_each_request_gets_its_own_adapters_depth(kind, tmp_path):
    """Three adapters take turns in two rows, and one has none of depth's parameters."""
    model = saved(tmp_path, **KINDS[kind])
    frozen = {"exclude_modules": ["depth_bias", "depth_gate"]}
    models, requests = zip(
        *(adapter(model, tmp_path, n, **x) for n, x in enumerate(({}, {}, frozen), 1)),
        (model, None), strict=True,
    )  # fmt: skip
    with engine(tmp_path, **LORA) as llm:
        results = generate(llm, PROMPTS, lora_request=list(requests))
        for each, result in zip(models, results, strict=True):
            check(each, [result])
        reload(llm, model := retrained(model))
        check(model, generate(llm, PROMPTS[:2]))
        adapted, request = adapter(model, tmp_path, 4)
        check(adapted, generate(llm, PROMPTS[:2], lora_request=request))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_what_each_release_saved(release):
    folder = Path(__file__).parents[1] / "saved_models" / release
    requests = {folder: None} | {x: LoRARequest("saved", 1, str(x)) for x in folder.glob("adapter")}
    with engine(folder, **LORA, max_model_len=16) as llm:
        for place, request in requests.items():
            right = torch.load(place / "expected.pt")
            results = generate(llm, right["input_ids"].tolist(), 1, lora_request=request)
            got = [x.outputs[0].cumulative_logprob for x in results]
            best = right["logits"][:, -1].log_softmax(-1).amax(-1)
            assert got == pytest.approx(best.tolist(), abs=1e-4)


def test_an_adapter_whose_depth_the_model_lacks_is_refused(tmp_path):
    _, request = adapter(saved(tmp_path, "llama"), tmp_path, 1)
    model = saved(tmp_path, "llama", depth_share=1)
    with engine(tmp_path, **LORA) as llm:
        with pytest.raises(ValueError, match=r"adapter-1 has a .*depth_gate"):
            llm.llm_engine.add_lora(request)
        check(model, generate(llm, PROMPTS[:2]))


def test_weights_replaced_in_a_running_engine(tmp_path):
    model = saved(tmp_path, "qwen3")
    with engine(tmp_path) as llm:
        check(model, generate(llm, PROMPTS[:2]))
        reload(llm, model := retrained(model))
        check(model, generate(llm, PROMPTS[:2]))

"""How far `add_depth` moves published models, with its defaults, on real inputs at full length."""

from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders
from benchmarks.timing import progress
from moda_dispatch.nn import record_depth_share

LANGUAGE_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
VISION_MODEL = "facebook/dinov2-small"
TOKENS = 8192  # of Python's reference, in rows as long as the model takes


def _with_depth(model: Any, run: Any) -> tuple[Tensor, float]:
    from moda_dispatch.hf import add_depth

    with record_depth_share(add_depth(model)) as shares:
        return run(), max(float(share.max()) for share in shares)


def _language_model(name: str) -> dict[str, float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(" ".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(ids[:TOKENS]).view(-1, 1, model.config.max_position_embeddings)

    def perplexity() -> Tensor:
        losses = [model(x, labels=x, use_cache=False).loss.double() for x in rows]
        return torch.stack(losses).mean().exp()

    before = perplexity()
    after, share = _with_depth(model, perplexity)
    report = {"tokens a row": rows.shape[2], "largest share": share, "perplexity": float(before)}
    return report | {"its change, %": float(after / before - 1) * 100}


def _vision_model(name: str) -> dict[str, float]:
    from sklearn.datasets import load_sample_images
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    photos = torch.stack([torch.tensor(x) for x in load_sample_images().images]).movedim(3, 1) / 255
    photos = (F.interpolate(photos, model.config.image_size, mode="bilinear") - 0.45) / 0.225
    before = model(photos).last_hidden_state
    after, share = _with_depth(model, lambda: model(photos).last_hidden_state)
    distance = 1 - F.cosine_similarity(before.double(), after.double(), -1).min()
    return {"largest share": share, "a patch's largest cosine distance": float(distance)}


@torch.no_grad()
def run() -> dict[str, Any]:
    if not (contenders.peer("transformers") and contenders.peer("sklearn")):
        return {"skipped": "it needs the examples' packages"}
    report = {}
    for name in (*LANGUAGE_MODELS, VISION_MODEL):
        progress(f"  {name}")
        report[name] = (_vision_model if name == VISION_MODEL else _language_model)(name)
    return report

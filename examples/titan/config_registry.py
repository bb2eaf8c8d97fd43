"""Trainer configs, which torchtitan finds by `--module examples.titan --config NAME`."""

from dataclasses import dataclass
from typing import Any

import datasets
import torch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3 import config_registry as llama3
from torchtitan.models.qwen3 import config_registry as qwen3

from examples import text
from examples.titan.model import with_depth

DATASETS["python_reference"] = DatasetConfig(
    path="pydoc_data",
    loader=lambda path: datasets.Dataset.from_dict({"text": text.documents()}),
    sample_processor=lambda sample: sample["text"],
)


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        super().__init__()
        self.eos_id = 256

    def encode(self, words: str, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        return [*words.encode(), *[256] * add_eos]

    def decode(self, tokens: list[int]) -> str:
        return bytes(x for x in tokens if x < 256).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 257


def _tiny(config: Any, slot_layers: list[int] | None) -> Any:
    """One of torchtitan's own small models, cut shorter, on text that needs no download."""
    del config.model_spec.model.layers[4:]
    config, on_gpu = with_depth(config, slot_layers), torch.cuda.is_available()
    config.dump_folder, config.hf_assets_path = f"results/titan-{config.model_spec.name}", "."
    config.tokenizer, config.dataloader.dataset = Bytes.Config(), "python_reference"
    config.training.local_batch_size, config.training.seq_len, config.training.steps = 4, 64, 20
    config.training.mixed_precision_param = "bfloat16" if on_gpu else "float32"
    config.training.disable_cuda_graphs = not on_gpu
    config.checkpoint.enable, config.debug.enable_structured_logging = True, False
    return config


def llama3_tiny() -> Any:
    return _tiny(llama3.llama3_debugmodel(), None)


def qwen3_tiny() -> Any:
    return _tiny(qwen3.qwen3_debugmodel(), [0, 2])


def llama3_8b() -> Any:
    return with_depth(llama3.llama3_8b(), range(0, 32, 4))


def qwen3_1_7b() -> Any:
    return with_depth(qwen3.qwen3_1_7b(), [28 * x // 8 for x in range(8)])

"""The models to train, and the experiment around one."""

from pathlib import Path
from typing import Any

from olmo_core.config import DType
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.transformer import TransformerBlockType
from olmo_core.optim import AdamWConfig, CosWithWarmup
from olmo_core.script_utils import ExperimentConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import CheckpointerCallback, ConfigSaverCallback
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerTrainModuleConfig,
)

from examples.olmo.model import MoDATransformerConfig

BYTES = TokenizerConfig(vocab_size=258, eos_token_id=256, pad_token_id=257)


def _olmo2(ffn: int, **options: Any) -> Any:
    return MoDATransformerConfig.llama_like(
        block_name=TransformerBlockType.reordered_norm, qk_norm=True, layer_norm_eps=1e-6,
        feed_forward=FeedForwardConfig(hidden_size=ffn, bias=False), **options,
    )  # fmt: skip


_700M: dict[str, Any] = {"d_model": 1024, "n_layers": 36, "n_heads": 16, "n_kv_heads": 8}
_700M |= {"ffn": 4096, "vocab_size": TokenizerConfig.dolma2().padded_vocab_size(), "ffn_slot": True}
_TINY: dict[str, Any] = {"d_model": 64, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2}
# Each one's config, tokens in a sequence and learning rate.
MODELS = {
    "tiny": (_olmo2(**_TINY, ffn=128, vocab_size=BYTES.padded_vocab_size()), 128, 3e-3),
    "700M": (_olmo2(**_700M), 4096, 3e-4),
    "700M-8-slots": (_olmo2(**_700M, slot_layers=[0, 9, 18, 27]), 4096, 3e-4),
}


def experiment(name: str, folder: Path, tokens: Path, on_gpu: bool) -> Any:
    model, length, rate = MODELS[name]
    data_parallel = TransformerDataParallelConfig(
        name=DataParallelType.fsdp, param_dtype=DType.bfloat16 if on_gpu else None
    )
    trainer = TrainerConfig(
        str(folder), max_duration=Duration.steps(40), metrics_collect_interval=10
    )
    trainer.add_callback("checkpointer", CheckpointerCallback(save_async=False))
    trainer.add_callback("config", ConfigSaverCallback())
    return ExperimentConfig(
        model=model,
        dataset=NumpyFSLDatasetConfig(
            tokenizer=BYTES, paths=[str(tokens)], sequence_length=length, work_dir=str(folder),
            generate_doc_lengths=True,
        ),
        data_loader=NumpyDataLoaderConfig(global_batch_size=16 * length, seed=0),
        train_module=TransformerTrainModuleConfig(
            rank_microbatch_size=4 * length, max_sequence_length=length, max_grad_norm=1.0,
            optim=AdamWConfig(lr=rate, fused=on_gpu), scheduler=CosWithWarmup(warmup=5),
            compile_model=on_gpu, dp_config=data_parallel,
        ),
        trainer=trainer,
    )  # fmt: skip

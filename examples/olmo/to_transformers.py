"""Converts a checkpoint with no FFN slots to a folder that transformers and vLLM open."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.checkpoint import load_model_and_optim_state
from olmo_core.nn.hf import convert_state_to_hf, get_hf_config
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.olmo.model import MoDATransformerConfig
from moda_dispatch.hf import add_depth

TOLERANCE = 1e-3  # of the logits' norm, in float32


def load(checkpoint: Path) -> tuple[Any, dict[str, Any]]:
    """Returns the model, and its experiment's config."""
    try:
        saved = json.loads((checkpoint / "config.json").read_bytes())
        config = MoDATransformerConfig.from_dict(saved["model"])
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"{checkpoint} is not a step of an OLMo-core run: {error!r}") from None
    model = config.build()
    load_model_and_optim_state(checkpoint / "model_and_optim", model)
    return model.float().eval(), saved


@torch.no_grad()
def convert(model: Any, saved: dict[str, Any]) -> Any:
    blocks, tokenizer = list(model.blocks.values()), saved["dataset"]["tokenizer"]
    if any(block.ffn_slot is not None for block in blocks):
        raise SystemExit("transformers' OLMo has no FFN slots: train with ffn_slot=False")
    config = get_hf_config(model)
    config.max_position_embeddings = saved["train_module"]["max_sequence_length"]
    config.update({f"{x}_token_id": tokenizer.get(f"{x}_token_id") for x in ("bos", "eos", "pad")})
    converted = AutoModelForCausalLM.from_config(config).eval()
    converted.load_state_dict(convert_state_to_hf(config, model.state_dict()))
    writers = [index for index, block in enumerate(blocks) if block.attention.writes]
    add_depth(converted, depth_share=1, slot_layers=writers)
    # OLMo-core's converter passes over the options that transformers lacks.
    ids = torch.randint(model.vocab_size, (2, 32), generator=torch.Generator().manual_seed(0))
    expected = model(ids)
    if not (error := (converted(ids).logits - expected).norm() / expected.norm()) < TOLERANCE:
        raise SystemExit(
            f"transformers lacks an option of this model: its logits are {error:.2g} off"
        )
    return converted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as results/olmo-tiny/step40")
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--tokenizer", help="a name or folder, to save with the model")
    args = parser.parse_args()
    if args.folder.exists():
        raise SystemExit(f"{args.folder} exists already")
    parts = [AutoTokenizer.from_pretrained(args.tokenizer)] if args.tokenizer else []
    try:
        parts.append(convert(*load(args.checkpoint)))
    except (NotImplementedError, RuntimeError) as error:
        raise SystemExit(f"transformers has no OLMo like this one: {error}") from None
    args.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder.parent) as scratch:
        for part in parts:
            part.save_pretrained(Path(scratch, "model"))
        Path(scratch, "model").rename(args.folder)
    print(f"the model is in {args.folder}")


if __name__ == "__main__":
    main()

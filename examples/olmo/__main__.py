"""Trains a model with depth in OLMo-core's trainer. Run it again to resume.

Further arguments override its config, as in --trainer.max_duration.value=80.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from olmo_core.distributed.utils import barrier, get_local_rank
from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.train import prepare_training_environment, teardown_training_environment
from olmo_core.utils import seed_all

from examples import one_process, outputs, text
from examples.olmo import configs


def write_tokens(path: Path) -> None:
    """OLMo-core's files are bare arrays, with a token that ends each document."""
    tokens = [x for each in text.documents() for x in (*each.encode(), configs.BYTES.eos_token_id)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with outputs.replacing(path) as draft:
        np.array(tokens, np.uint16).tofile(draft)


def refuse_another_models_checkpoints(config: Any) -> None:
    """They would load, since the weights do not show which blocks write slots."""
    for path in Path(config.trainer.save_folder).glob("step*/config.json"):
        saved = json.loads(path.read_bytes())["model"]
        for name in ("slot_layers", "ffn_slot"):
            if (then := saved.get(name)) != getattr(config.model, name):
                raise SystemExit(f"{path.parent} has {name}={then}: choose another --out")


def trainer_for(config: Any) -> Any:
    seed_all(config.init_seed)
    module = config.train_module.build(config.model.build(init_device="meta"))
    dataset, group = config.dataset.build(), module.dp_process_group
    trainer = config.trainer.build(
        module, config.data_loader.build(dataset, dp_process_group=group)
    )
    trainer.callbacks["config"].config = config.as_config_dict()
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", nargs="?", choices=configs.MODELS, default="tiny")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the runs")
    args, overrides = parser.parse_known_args()
    folder, on_gpu = args.out.absolute() / f"olmo-{args.name}", torch.cuda.is_available()
    one_process.start_unless_launched()
    prepare_training_environment(backend=one_process.backend())
    try:
        tokens = folder / "python-reference.npy"
        config = configs.experiment(args.name, folder, tokens, on_gpu).merge(overrides)
        refuse_another_models_checkpoints(config)
        if get_local_rank() == 0 and str(tokens) in (config.dataset.paths or ()):
            write_tokens(tokens)
        barrier()
        trainer_for(config).fit()
    except OLMoConfigurationError as error:
        raise SystemExit(str(error)) from None
    finally:
        teardown_training_environment()


if __name__ == "__main__":
    main()

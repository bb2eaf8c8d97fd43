"""Adds depth to a pretrained language model, compares perplexities, and fine-tunes it."""

import hashlib
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)

from examples import report, text, trainer_checkpoints
from moda_dispatch.hf import add_depth
from moda_dispatch.nn import record_depth_share

BATCH, CONTEXT, HELD_OUT_ROWS = 2, 128, 8
EVALUATE_EVERY = 20


def load(name: str) -> tuple[Any, Any]:
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name), model
    except Exception as error:  # The readers of damaged files share no narrower class.
        raise SystemExit(f"cannot load the model {name}: {error}") from None


def convert(model: Any) -> Any:
    print("converting", flush=True)
    try:
        return add_depth(model)
    except (ValueError, RuntimeError) as error:
        raise SystemExit(f"cannot convert the model: {error}") from None


@torch.no_grad()
def evaluate(model: Any, rows: Tensor) -> dict[str, Any]:
    """The loss, and each layer's share of attention on depth, whose gate may be negative."""
    rows = rows.to(model.device)
    with record_depth_share(model.eval()) as shares:
        loss = float(model(rows, labels=rows, use_cache=False).loss)
    return {"held_out_loss": loss, "shares": [float(share.abs().mean()) for share in shares]}


class Depth(TrainerCallback):
    """Keeps the held-out loss and the shares on depth in the log, which checkpoints hold."""

    def __init__(self, held_out: Tensor, start: dict[str, Any]) -> None:
        self.held_out, self.start = held_out, start

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.log_history:
            state.log_history.append(self.start)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if (state.max_steps - state.global_step) % EVALUATE_EVERY == 0:
            state.log_history.append({"step": state.global_step, **evaluate(model, self.held_out)})
            control.should_save = True


def checkpoint_to_resume(folder: Path, args: Namespace, settings: dict[str, Any]) -> Path | None:
    trainer_checkpoints.tidy(folder)  # The last run may have been stopped while it did so.
    if (last := trainer_checkpoints.latest(folder)) is None:
        if args.resume:
            raise SystemExit(f"cannot resume: {folder} holds no checkpoint")
        return None
    if not args.resume:
        if not last.is_finished:
            raise SystemExit(f"{last.path} holds an unfinished run: pass --resume, or delete it")
        return None
    if other := [x for x in settings if last.settings.get(x) != settings[x]]:
        raise SystemExit(f"cannot resume: {last.path} was trained with another {other[0]}")
    if args.steps <= last.step:
        raise SystemExit(f"{last.path} has done {last.step} steps: ask for more --steps")
    return last.path


def arguments() -> Namespace:
    parser = report.parser(__doc__, steps=60)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help=text.TEXT_HELP)
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="any family's name or folder")
    add("--no-depth", action="store_true", help="the same fine-tune of the original, to compare")
    add("--resume", action="store_true", help="go on from the last checkpoint")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    words = text.decode(text.read_bytes(args.text), args.text)
    report.prepare(args.out / "llama")
    folder = args.out / "llama-checkpoints"
    start = {"model": args.model, "seed": args.seed, "kind of depth": not args.no_depth}
    start["text"] = hashlib.sha256(words.encode()).hexdigest()
    checkpoint = checkpoint_to_resume(folder, args, start)
    tokenizer, model = load(str(checkpoint or args.model))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokens = torch.tensor(tokenizer(words, verbose=False).input_ids)
    text.require_length(args.text, len(tokens), (HELD_OUT_ROWS + BATCH) * CONTEXT, "tokens")
    rows = tokens.unfold(0, CONTEXT, CONTEXT)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(args.seed))
    held_out, seen = rows[order].tensor_split([HELD_OUT_ROWS])

    if checkpoint is None:
        start["original_loss"] = evaluate(model, held_out)["held_out_loss"]
        start |= {"step": 0, **evaluate(model if args.no_depth else convert(model), held_out)}
        perplexities = (math.exp(start[name]) for name in ("original_loss", "held_out_loss"))
        print("perplexity: original {:.4f}, before fine-tuning {:.4f}".format(*perplexities))
    settings = TrainingArguments(
        folder / trainer_checkpoints.UNFINISHED, max_steps=args.steps, seed=args.seed,
        per_device_train_batch_size=BATCH, learning_rate=1e-4, lr_scheduler_type="constant",
        save_strategy="no", dataloader_pin_memory=False, report_to=[],
    )  # fmt: skip
    trainer = Trainer(
        model, settings, train_dataset=[{"input_ids": x, "labels": x} for x in seen],
        processing_class=tokenizer, data_collator=default_data_collator,
        callbacks=[Depth(held_out, start), trainer_checkpoints.Tidy(folder)],
    )  # fmt: skip
    trainer.train(checkpoint and str(checkpoint))

    first, *_, last = log = [x for x in trainer.state.log_history if "held_out_loss" in x]
    print(f"perplexity after fine-tuning: {math.exp(last['held_out_loss']):.4f}")
    means = [sum(each["shares"]) / max(len(each["shares"]), 1) for each in (first, last)]
    print("mean share of attention on depth: {:.2g} before, {:.2g} after".format(*means))
    print(f"the model is in {folder / f'checkpoint-{args.steps}'}")
    curve = {each["step"]: each["held_out_loss"] for each in log}
    curves = {"no depth" if args.no_depth else "MoDA copy": curve}
    shares = {"before fine-tuning": first["shares"], "after": last["shares"]}
    report.save(args.out / "llama", curves, shares, original_loss=first["original_loss"])


if __name__ == "__main__":
    main()

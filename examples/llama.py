"""Converts a pretrained Llama to MoDA, compares their perplexities, and fine-tunes the copy."""

import math
from pathlib import Path
from typing import Any

import torch
from charset_normalizer import from_bytes
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import report, text
from moda_dispatch.hf import from_llama
from moda_dispatch.nn import record_depth_share

BATCH, CONTEXT, HELD_OUT_ROWS = 2, 128, 8
EVALUATE_EVERY = 20
PULL_HELP = "added to every depth bias in each step; a head that depth hurts can push back"


def decode(data: bytes, path: Path | None) -> str:
    try:
        if b"\0" not in data:  # UTF-16 can pass for UTF-8
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    guess = from_bytes(data).best()
    if guess is None:
        raise SystemExit(f"{path} is not text in any known encoding")
    print(f"reading {path} as {guess.encoding}")
    return str(guess)


@torch.no_grad()
def evaluate(model: Any, rows: Tensor) -> tuple[float, list[float]]:
    """Returns the loss, and each layer's share of attention on depth."""
    with record_depth_share(model) as shares:
        loss = float(model(rows, labels=rows, use_cache=False).loss)
    return loss, [float(share.mean()) for share in shares]


def optimizer_for(model: Any) -> torch.optim.Optimizer:
    biases = [x for name, x in model.named_parameters() if name.endswith("depth_bias")]
    weights = [x for name, x in model.named_parameters() if not name.endswith("depth_bias")]
    # The biases have far to go, on gradients that start as small as their share of attention.
    fast: dict[str, Any] = {"params": biases, "lr": 0.4, "eps": 1e-20, "betas": (0.8, 0.8)}
    return torch.optim.Adam([{"params": weights}, fast], lr=1e-4, fused=True)


def main() -> None:
    parser = report.parser(__doc__, steps=60)
    parser.add_argument("text", nargs="?", type=Path, help=text.TEXT_HELP)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or folder")
    parser.add_argument("--pull", type=float, default=0.25, help=PULL_HELP)
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # Tiny shares of attention are otherwise slow on a CPU.
    words = decode(text.read_bytes(args.text), args.text)
    report.make_folder(args.out)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        llama = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load the model {args.model}: {error}") from None
    tokens = torch.tensor(tokenizer(words, verbose=False).input_ids)
    text.require_length(args.text, len(tokens), (HELD_OUT_ROWS + BATCH) * CONTEXT, "tokens")
    torch.manual_seed(args.seed)
    rows = tokens.unfold(0, CONTEXT, CONTEXT).to(device)
    held_out, seen = rows[torch.randperm(len(rows))].tensor_split([HELD_OUT_ROWS])

    print("converting", flush=True)
    model: Any = from_llama(llama).train()
    original, (loss, before) = evaluate(llama, held_out)[0], evaluate(model, held_out)
    del llama
    print(f"perplexity: original {math.exp(original):.4f}, MoDA copy {math.exp(loss):.4f}")

    optimizer, curve = optimizer_for(model), {0: loss}
    for step in trange(1, args.steps + 1, desc="fine-tuning", mininterval=1):
        batch = seen[torch.randint(len(seen), (BATCH,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # With almost no attention on depth, the gradient alone says little about its use.
        for layer in model.model.layers[1:]:
            layer.attention.depth_bias.detach().add_(args.pull)
        if (args.steps - step) % EVALUATE_EVERY == 0:
            curve[step], after = evaluate(model, held_out)
    print(f"perplexity after fine-tuning: {math.exp(curve[args.steps]):.4f}")
    means = [sum(shares) / len(shares) for shares in (before, after)]
    print("mean share of attention on depth: {:.2g} before, {:.2g} after".format(*means))
    shares = {"before fine-tuning": before, "after": after}
    report.save(args.out / "llama", {"MoDA copy": curve}, shares, original_loss=original)


if __name__ == "__main__":
    main()

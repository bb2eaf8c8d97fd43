"""Runs torchtitan's trainer on one of our configs, with its own options. Run it again to resume."""

import sys

import torch

from examples import one_process
from examples.titan import cpu


def main() -> None:
    if not torch.cuda.is_available():
        cpu.use()
    from torchtitan import train

    one_process.start_unless_launched()
    torch.autograd.set_multithreading_enabled(False)  # as torchtitan does if it starts the group
    sys.argv[1:1] = ["--module", "examples.titan", "--config", "llama3_tiny"]  # The last one wins.
    train.main()


if __name__ == "__main__":
    main()

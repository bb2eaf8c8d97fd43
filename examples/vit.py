"""Trains a vision transformer with and without depth, on scikit-learn's handwritten digits.

The 1,797 images of 8 x 8 pixels are Alpaydin and Kaynak's, from the UCI repository.
"""

import torch
from einops import rearrange
from sklearn.datasets import load_digits
from torch import Tensor, nn

from examples import report, training
from examples.trunk import Trunk

# On a GPU, the layers, width and heads of the paper's ViT.
LAYERS, DIM, PATCH = (12, 256, 1) if training.ON_GPU else (4, 64, 2)
BATCH, STEPS = (256, 400) if training.ON_GPU else (48, 400)
SIDE, HELD_OUT = 8, 360


class ViT(nn.Module):
    def __init__(self, depth: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH**2, DIM)
        self.position = nn.Parameter(torch.randn((SIDE // PATCH) ** 2, DIM))
        self.trunk = Trunk(LAYERS, DIM, depth, heads=4, kv_heads=1, causal=False, rope_theta=None)
        self.classify = nn.Linear(DIM, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = rearrange(images, "b (h y) (w x) -> b (h w) (y x)", y=PATCH, x=PATCH)
        logits: Tensor = self.classify(self.trunk(self.embed(patches) + self.position).mean(1))
        return logits


def main() -> None:
    args = report.parser(__doc__, STEPS).parse_args()
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float() / 8 - 1, torch.tensor(digits.target)

    def draw_batch(generator: torch.Generator) -> training.Batch:
        chosen = torch.randint(len(images) - HELD_OUT, (BATCH,), generator=generator)
        return images[chosen], labels[chosen]

    held_out = images[-HELD_OUT:], labels[-HELD_OUT:]
    rate = 5e-4 if training.ON_GPU else 2e-3
    training.compare(training.Task("vit", ViT, draw_batch, held_out, rate), args)


if __name__ == "__main__":
    main()

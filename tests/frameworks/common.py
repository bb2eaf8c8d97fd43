"""What both frameworks' tests do."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from moda_backends.moda.pytorch import chunked
from tests import reference
from tests.ranks import whole

ROOT = Path(__file__).parents[2]


def command(example, *args):
    """Returns its exit status and all that it printed."""
    run = [sys.executable, "-m", f"examples.{example}", *map(str, args)]
    done = subprocess.run(
        run, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    return done.returncode, re.sub(r"\x1b\[[\d;]*m", "", done.stdout)


def named(parts, pick=lambda weight: weight.detach().clone()):
    """Whole tensors, by names with no wrappers in them."""
    weights = (each for part in parts for each in part.named_parameters())
    return whole({re.sub(r"\._\w+", "", name): pick(x) for name, x in weights})


def concatenating(slots, q, k, v, first_key, writes, **options):
    depth = [torch.stack(each, 2) for each in zip(*slots, strict=True)]
    slots += [(k, v)] * writes
    return reference.moda(q, k, v, *depth, first_key=first_key, **options)[0]


def counting_attentions():
    return mock.patch.object(chunked, "forward", wraps=chunked.forward)

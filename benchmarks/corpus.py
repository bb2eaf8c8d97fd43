"""Tokens to train on: a text file's, or those of the source code installed with this Python."""

import itertools
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from examples import text

_SOURCE = (".py", ".pyx", ".h", ".cuh", ".rst", ".md")
_LONGEST = 100_000  # characters of a file, or of a piece of a text
_PIECES_AT_ONCE = 1000
_LEARNT_FROM = 2 * 10**7  # characters, for the vocabulary


def _source_files() -> Iterator[str]:
    """Shuffled, and without licences and other paragraphs that repeat, or generated tables."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = sorted({x for root in roots for x in root.rglob("*") if x.suffix in _SOURCE})
    random.Random(0).shuffle(paths)
    seen: set[str] = set()
    for path in filter(Path.is_file, paths):
        paragraphs = path.read_text("utf-8", "ignore")[:_LONGEST].split("\n\n")
        fresh = "\n\n".join(dict.fromkeys(x for x in paragraphs if x not in seen))
        seen.update(paragraphs)
        if 500 < len(fresh) < 100 * fresh.count("\n"):
            yield fresh


def _pieces(path: Path) -> Iterator[str]:
    words = text.decode(text.read_bytes(path), path).replace("\r\n", "\n")
    return (words[start : start + _LONGEST] for start in range(0, len(words), _LONGEST))


def tokens(path: Path | None, count: int, vocabulary: int) -> Tensor:
    """The first `count` tokens, by a byte-pair encoding that is learnt from the text's start."""
    from tokenizers import ByteLevelBPETokenizer

    pieces, batch, size = _source_files() if path is None else _pieces(path), [], 0
    while size < min(_LEARNT_FROM, count) and (piece := next(pieces, None)):
        batch.append(piece)
        size += len(piece)
    ids: list[Tensor] = []
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(batch, vocab_size=vocabulary, show_progress=False)
    while batch and sum(x.numel() for x in ids) < count:
        ids += [torch.tensor(x.ids, dtype=torch.int32) for x in tokenizer.encode_batch(batch)]
        batch = list(itertools.islice(pieces, _PIECES_AT_ONCE))
    text.require_length(path, sum(map(len, ids)), count, "tokens")
    return torch.cat(ids)[:count]

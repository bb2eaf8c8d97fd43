"""Output files that are checked before any work, and then written whole or not at all."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path


def prepare(folder: Path, *names: str) -> None:
    """Makes the folder, and exits with a message unless these files can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Only a real write finds every cause, such as a read-only mount.
        with tempfile.TemporaryDirectory(dir=folder):
            taken = [folder / name for name in names if (folder / name).is_dir()]
    except OSError as error:
        raise SystemExit(f"cannot write in the folder {folder}: {error.strerror}") from None
    if taken:
        raise SystemExit(f"cannot write {taken[0]}: it is a folder")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            os.replace(draft, path)
    except OSError as error:
        raise SystemExit(f"cannot write {path}: {error.strerror}") from None


def numbered(folder: Path, prefix: str) -> list[tuple[int, Path]]:
    """What is named just the prefix and a number, lowest first. `step-1.bak` is someone else's."""
    paths = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}*")}
    return sorted((int(x), path) for x, path in paths.items() if re.fullmatch("[1-9][0-9]*", x))


def remove(folder: Path, names: Iterable[str]) -> None:
    """Deletes these files in order, and then the folder, unless someone has put more in it."""
    if folder.is_symlink():  # We make no links, so someone is keeping what it points to.
        return
    for name in names:
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (folder / name).parent.rmdir()
    with contextlib.suppress(OSError):
        folder.rmdir()

"""Reads the text to train on."""

from pathlib import Path
from pydoc_data.topics import topics

TEXT_HELP = "a text file in any encoding; Python's language reference by default"


def documents() -> list[str]:
    """The paragraphs of Python's language reference."""
    return [x for topic in topics.values() for x in topic.split("\n\n") if x]


def read_bytes(path: Path | None) -> bytes:
    if path is None:
        return "\n".join(topics.values()).encode()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise SystemExit(f"{path} is empty")
    return data


def decode(data: bytes, path: Path | None) -> str:
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data))["encoding"] or "utf-8"
    print(f"reading the text as {encoding}")  # For a legacy encoding it is a guess.
    try:
        return data.decode(encoding)
    except UnicodeError:
        raise SystemExit(f"{path} is not text in any known encoding") from None


def require_length(path: Path | None, length: int, least: int, unit: str) -> None:
    if length < least:
        name = path or "the default text"
        raise SystemExit(f"{name} is too short: it has {length} {unit}, and {least} are needed")

"""Reading the text files that people bring, and writing files that are whole or absent."""

import io
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from leyden.errors import LeydenError


def home() -> Path:
    """Where Leyden keeps what belongs to no one folder of the user's."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "leyden")
    return Path(os.environ.get("LEYDEN_HOME") or state).expanduser().absolute()


class NotTextError(LeydenError):
    """Its message can follow "it" or a file's name."""


def _refuse_damaged_utf8(data: bytes) -> None:
    """One stray byte makes the detector choose another encoding, in which every letter beyond ASCII is wrong."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        sound = data.decode(errors="ignore")
        stray_bytes = len(data) - len(sound.encode())
        sound_bytes = len(sound.encode()) - len(sound.encode("ascii", errors="ignore"))
        if sound_bytes >= 2 * stray_bytes:
            line = len(data[: error.start + 1].splitlines())
            raise NotTextError(f"is UTF-8 with bytes of another encoding, the first on line {line:,}") from None


def decoded(data: bytes, legacy_encoding: str | None = None) -> tuple[str, str]:
    """The text, with each line ended by one \\n, and its encoding. `legacy_encoding` is for what is not Unicode."""
    import chardet

    sample = data.replace(b"\x1b[", b" [")  # a terminal's colours would make a text look binary
    # Plain ASCII can look like these two.
    found = chardet.detect(sample, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=("hz", "utf-7"))
    encoding = found["encoding"]
    if encoding is None:
        raise NotTextError("is not text")
    if not encoding.lower().startswith("utf"):
        if not legacy_encoding:
            _refuse_damaged_utf8(data)
        encoding = legacy_encoding or encoding
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (UnicodeError, LookupError):
        raise NotTextError(f"is not text in {encoding}") from None
    return text.removeprefix("\ufeff"), "UTF-8" if text.isascii() else encoding


def read_text(path: Path, what: str, most_mib: int) -> str:
    """However it was saved. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            chunks = iter(lambda: file.read(1 << 20), b"")
            data = b"".join(islice(chunks, most_mib + 1))
        if len(data) > most_mib << 20:
            raise LeydenError(f"The {what} {path} is larger than the limit of {most_mib:,} MiB.")
        text, _ = decoded(data)
    except OSError as error:
        raise LeydenError(f"The {what} {path} cannot be read: {error.strerror}.") from None
    except NotTextError as error:
        raise LeydenError(f"The {what} {path} {error}.") from None
    return text


def read_lines(path: Path, what: str, most_mib: int) -> Iterator[str]:
    """Of JSON, which may be too long to hold at once, and is always Unicode. `what` names the file in errors."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file:
            room = most_mib << 20
            while line := file.readline(room + 1):
                if (room := room - len(line)) < 0:
                    raise LeydenError(f"The {what} {path} is larger than the limit of {most_mib:,} MiB.")
                yield line.removeprefix("\ufeff")  # files that were joined keep their BOMs
    except OSError as error:
        raise LeydenError(f"The {what} {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise LeydenError(f"The {what} {path} is not Unicode text; save it as UTF-8.") from None


@contextmanager
def writing_whole(path: Path) -> Iterator[TextIO]:
    """The file takes its name only if the block ends well."""
    special = path.exists() and not (path.is_file() or path.is_dir())  # a device or a pipe
    partial = path if special else path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield file
                file.flush()
                if not special:
                    os.fsync(file.fileno())
                    partial.replace(path)
        finally:
            if not special:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise LeydenError(f"{path} cannot be written: {error.strerror}.") from None


def write_whole(path: Path, text: str) -> None:
    with writing_whole(path) as file:
        file.write(text)


def spreadsheet_safe(cell: object) -> object:
    """A spreadsheet would take a text that starts like a formula for one."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-+=@]|[\t\r]", cell) else cell

"""Reading a checkpoint's files, with one clear sentence for each way in which that fails."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from leyden.errors import CheckpointError

MAX_TEXT_BYTES = 256 << 20
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """A file that exists, is not empty and holds content rather than a pointer to it."""
    try:
        if not path.exists():
            raise CheckpointError(f"{path} is missing.")
        if not path.is_file():
            raise CheckpointError(f"{path} is not a file.")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
            if not start:
                raise CheckpointError(f"{path} is empty; download it again.")
            if start == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there.")
            file.seek(0)
            yield file
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_text(path: Path) -> str:
    """Text as editors save it: UTF-8, -16 or -32, with or without a byte-order mark."""
    with opened(path) as file:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        data = file.read()
    try:
        return data.decode(json.detect_encoding(data)).removeprefix(codecs.BOM_UTF8.decode())
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not text: byte {error.start} is not valid {error.encoding}.") from None


def parse_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise CheckpointError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} does not hold a JSON object.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))

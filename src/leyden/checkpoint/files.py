"""Reading a checkpoint's files, with one clear sentence for each way in which that fails."""

import codecs
import hashlib
import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from leyden.errors import CheckpointError

MAX_TEXT_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 20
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
        raise _unreadable(path, error) from None


class KeptFile:
    """A file that is held open, so that it can be read later even if it has been moved, replaced or deleted by then.

    With `first_bytes`, only so much of it is of interest. Otherwise it must be no larger than a text may be.
    """

    def __init__(self, path: Path, first_bytes: int | None = None) -> None:
        self.path = path
        with opened(path) as file:
            self.size = os.fstat(file.fileno()).st_size
            if first_bytes is None:
                _require_text_size(path, self.size)
            self._length = self.size if first_bytes is None else first_bytes
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
            # A write can leave the file's time and size as they were, and a touch changes no content.
            digest = hashlib.sha256()
            for chunk in self._chunks():
                digest.update(chunk)
            self._digest = digest.digest()

    def content(self) -> bytes:
        """As it was when the file was opened. Any thread may ask."""
        try:
            data = b"".join(self._chunks())
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if hashlib.sha256(data).digest() != self._digest:
            raise CheckpointError(f"{self.path} has been overwritten since the model was loaded; load the model again.")
        return data

    def text(self) -> str:
        return _decode(self.content(), self.path)

    def _chunks(self) -> Iterator[bytes]:
        position = 0
        while chunk := os.pread(self._descriptor, min(_CHUNK_BYTES, self._length - position), position):
            yield chunk
            position += len(chunk)


def read_text(path: Path) -> str:
    with opened(path) as file:
        _require_text_size(path, os.fstat(file.fileno()).st_size)
        return _decode(file.read(), path)


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {error.strerror or error}.")


def _require_text_size(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")


def _decode(data: bytes, path: Path) -> str:
    """Text as editors save it: UTF-8, -16 or -32, with or without a byte-order mark."""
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

"""A folder of private, checksummed files under a size limit. Format version 1:

    "LEYDEN", the version (u16), the maker's digest (16 bytes), the name's digest (16 bytes),
    the payload, and the CRC-32 of all that (u32). Numbers are little-endian.

A file's modification time is that of its last use, and the oldest go first.
"""

import hashlib
import logging
import os
import re
import stat
import struct
import tempfile
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from leyden.errors import LeydenError

FORMAT_VERSION = 1
_HEADER, _CHECKSUM = struct.Struct("<6sH16s16s"), struct.Struct("<I")
OVERHEAD = _HEADER.size + _CHECKSUM.size
_NAME = re.compile(r"\d{1,10}-[0-9a-f]{32}\.(state|kv)")
_PARTIAL = ".leyden-partial"
log = logging.getLogger(__name__)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


@dataclass(slots=True)
class _File:
    size: int
    used: int  # nanoseconds since the epoch
    usable: bool = True  # the others only take up room, until they are the oldest


class StateFiles:
    """Only its own kinds of file are ever read or removed. After the start, no fault of the disk raises."""

    def __init__(self, folder: Path, limit: int, maker: str) -> None:
        self._folder, self.limit, self._maker = folder, limit, _digest(maker)
        self._files: dict[str, _File] = {}
        self._failing = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            paths = list(folder.iterdir())
        except OSError as error:
            raise LeydenError(f"{folder} cannot be the cache's folder: {error.strerror}.") from None
        for path in paths:
            with suppress(OSError):
                self._adopt(path)
        self._make_room(0, 1 << 63)
        if unusable := sum(not file.usable for file in self._files.values()):
            log.warning("%s: passing over %d files, damaged or from other weights or kernels", folder, unusable)

    def __contains__(self, name: str) -> bool:
        return name in self._files and self._files[name].usable

    def names(self) -> Iterable[str]:
        return self._files

    def read(self, name: str, size: int) -> memoryview | None:
        """The payload. A file that is not exactly right is removed."""
        try:
            with (self._folder / name).open("rb") as file:
                data = memoryview(file.read(size + OVERHEAD + 1))
            body = data[: -_CHECKSUM.size]
            if len(data) != size + OVERHEAD or data[len(body) :] != _CHECKSUM.pack(zlib.crc32(body)):
                fault = "is damaged"
            elif data[: _HEADER.size] != self._header(name):
                fault = "was made for something else"
            else:
                return body[_HEADER.size :]
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        log.warning("%s %s; its tokens will be computed again", self._folder / name, fault)
        self._remove(name)
        return None

    def write(self, name: str, payload: Sequence[memoryview], used: int) -> bool:
        """The file appears whole or not at all. There is no fsync: the checksum catches a power cut."""
        size = sum(map(len, payload)) + OVERHEAD
        if not self._make_room(size, used):
            return False
        partial = None
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self._folder)
            with os.fdopen(descriptor, "wb") as file:
                checksum = 0
                for part in (memoryview(self._header(name)), *payload):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(_CHECKSUM.pack(checksum))
            os.utime(partial, ns=(used, used))
            Path(partial).replace(self._folder / name)
        except OSError as error:
            if not self._failing:
                log.warning("State cannot be saved in %s: %s", self._folder, error.strerror)
            self._failing = True
            if partial:
                with suppress(OSError):
                    Path(partial).unlink()
            return False
        self._files[name] = _File(size, used)
        self._failing &= not name.endswith(".state")  # small files may still fit on a full disk
        return True

    def touch(self, name: str, used: int) -> None:
        if (file := self._files.get(name)) and file.used < used:
            file.used = used
            try:
                os.utime(self._folder / name, ns=(used, used))
            except OSError:
                self._remove(name)

    def _adopt(self, path: Path) -> None:
        status = path.lstat()
        if path.suffix == _PARTIAL:
            path.unlink()
        elif _NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid():
            entry = self._files[path.name] = _File(status.st_size, min(status.st_mtime_ns, time.time_ns()), False)
            with path.open("rb") as file:
                entry.usable = file.read(_HEADER.size) == self._header(path.name)

    def _header(self, name: str) -> bytes:
        return _HEADER.pack(b"LEYDEN", FORMAT_VERSION, self._maker, _digest(name))

    def _make_room(self, size: int, used: int) -> bool:
        """Only at the cost of files used before `used`."""
        excess = size + sum(file.size for file in self._files.values()) - self.limit
        if excess <= 0:
            return True
        victims = []
        for name, file in sorted(self._files.items(), key=lambda item: (item[1].used, item[0].endswith(".kv"))):
            if excess > 0 and file.used < used:
                victims.append(name)
                excess -= file.size
        for name in victims if excess <= 0 else []:
            self._remove(name)
        return excess <= 0

    def _remove(self, name: str) -> None:
        del self._files[name]
        with suppress(OSError):
            (self._folder / name).unlink()

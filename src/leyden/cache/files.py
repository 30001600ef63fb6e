"""A folder of private, checksummed files under a size limit. Format version 1:

    "LEYDEN", the version (u16), the maker's digest (16 bytes), the name's digest (16 bytes),
    the payload, and the CRC-32 of all that (u32). Numbers are little-endian.

A file's modification time is that of its last use, and the oldest go first. Servers may share a folder: whoever
adds a file holds a lock on the folder, and first looks at what the others have added.
"""

import fcntl
import hashlib
import logging
import os
import re
import stat
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from leyden.errors import LeydenError

FORMAT_VERSION = 1
_HEADER = struct.Struct("<6sH16s16s")
_CHECKSUM = struct.Struct("<I")
OVERHEAD = _HEADER.size + _CHECKSUM.size
_NAME = re.compile(r"\d{1,10}-[0-9a-f]{32}\.(state|kv)")
_PARTIAL = ".leyden-partial"
_LOCK_SECONDS = 10  # another server holds the lock for as long as it takes to write one snapshot
log = logging.getLogger(__name__)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


@dataclass(slots=True)
class _File:
    size: int
    used: int  # nanoseconds since the epoch
    usable: bool = True  # the others only take up room, until they are the oldest


class StateFiles:
    """Only its own kinds of file are ever read or removed.

    One thread may write while others read and look up: each change to the index is a single operation on a dict.
    """

    def __init__(self, folder: Path, limit: int, maker: str) -> None:
        self.folder = folder
        self.limit = limit
        self._maker = _digest(maker)
        self._files: dict[str, _File] = {}
        self.changes = 0  # counts changes to the set of names
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(TimeoutError), self.locked():  # on a timeout, the first save takes stock instead
                self._make_room(0, used=time.time_ns() + 1)
        except OSError as error:
            raise LeydenError(f"{folder} cannot be the cache's folder: {error.strerror}.") from None
        if unusable := sum(not file.usable for file in self._files.values()):
            log.warning("%s: passing over %d files, damaged or from other weights or kernels", folder, unusable)

    def __contains__(self, name: str) -> bool:
        file = self._files.get(name)
        return file is not None and file.usable

    def names(self) -> list[str]:
        return list(self._files)

    def read(self, name: str, size: int) -> memoryview | None:
        """The payload. A file that is not exactly right is removed."""
        try:
            with (self.folder / name).open("rb") as file:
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
        log.warning("%s %s; its tokens will be computed again", self.folder / name, fault)
        self._remove(name)
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other servers from adding files, and brings the index up to date with theirs."""
        self.folder.mkdir(mode=0o700, exist_ok=True)  # it may be deleted at any time
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock(descriptor)
            self._take_stock()
            yield
        finally:
            os.close(descriptor)

    def write(self, name: str, payload: Sequence[bytes | memoryview], used: int) -> bool:
        """For the holder of the lock. Returns False if the folder is full of files that were used later.

        The file appears whole or not at all. There is no fsync: the checksum catches a power cut.
        """
        size = sum(map(len, payload)) + OVERHEAD
        if not self._make_room(size, used):
            return False
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                checksum = 0
                for part in (self._header(name), *payload):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(_CHECKSUM.pack(checksum))
            os.utime(partial, ns=(used, used))
            Path(partial).replace(self.folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)
        self._files[name] = _File(size, used)
        self.changes += 1
        return True

    def touch(self, name: str, used: int) -> None:
        file = self._files.get(name)
        if file and file.used < used:
            file.used = used
            try:
                os.utime(self.folder / name, ns=(used, used))
            except OSError:
                self._remove(name)

    def _take_stock(self) -> None:
        present = set(os.listdir(self.folder))  # noqa: PTH208  (a Path for each of many thousand names is slow)
        known = set(self.names())
        for name in known - present:
            self._files.pop(name, None)
        for name in present - known:
            with suppress(OSError):
                self._adopt(self.folder / name)
        self.changes += 1

    def _adopt(self, path: Path) -> None:
        status = path.lstat()
        if path.suffix == _PARTIAL:  # its writer died, or it would still hold the lock
            path.unlink()
        elif _NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid():
            entry = _File(status.st_size, min(status.st_mtime_ns, time.time_ns()), usable=False)
            self._files[path.name] = entry
            with path.open("rb") as file:
                entry.usable = file.read(_HEADER.size) == self._header(path.name)

    def _header(self, name: str) -> bytes:
        return _HEADER.pack(b"LEYDEN", FORMAT_VERSION, self._maker, _digest(name))

    def _make_room(self, size: int, used: int) -> bool:
        """Only at the cost of files used before `used`. Among equals, a snapshot goes before the pages under it."""
        files = self._files.copy()
        excess = size + sum(file.size for file in files.values()) - self.limit
        if excess <= 0:
            return True
        victims = []
        for name, file in sorted(files.items(), key=lambda item: (item[1].used, item[0].endswith(".kv"))):
            if excess <= 0 or file.used >= used:
                break
            if not self._used_by_another(name, file):
                victims.append(name)
                excess -= file.size
        if excess > 0:
            return False
        for name in victims:
            self._remove(name)
        return True

    def _used_by_another(self, name: str, file: _File) -> bool:
        """Whether another server has used the file since this one last looked."""
        with suppress(OSError):
            modified = (self.folder / name).stat().st_mtime_ns
            if file.used < modified <= time.time_ns():
                file.used = modified
                return True
        return False

    def _remove(self, name: str) -> None:
        self._files.pop(name, None)
        self.changes += 1
        with suppress(OSError):
            (self.folder / name).unlink()


def _lock(folder: int) -> None:
    """The lock ends with its descriptor, and so with a server that is killed."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(0, "another process keeps the folder locked") from None
            time.sleep(0.01)
        except OSError:  # a file system without locks: servers may then pass the limit by a snapshot each
            return
        else:
            return

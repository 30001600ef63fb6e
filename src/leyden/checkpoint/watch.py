"""Notices when files that are mapped are written to. To move, replace or delete one changes no mapping."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from leyden.checkpoint.files import opened

_SAMPLES, _SAMPLE_BYTES = 4, 4096


class Change(NamedTuple):
    file: Path
    certain: bool  # otherwise only its status has changed, for no reason that shows


class _WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self._content = self._samples()
        self._circumstances = self._circumstances_of(self._status)

    def change(self) -> Change | None:
        old, new = self._status, os.fstat(self._descriptor)
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            return Change(self.path, certain=True)
        if new.st_ctime_ns == old.st_ctime_ns:
            return None
        # A writer can put the modification time back, but not this one. A rename or a chmod changes it too.
        if self._samples() != self._content:
            return Change(self.path, certain=True)
        circumstances = self._circumstances_of(new)
        if circumstances == self._circumstances:
            return Change(self.path, certain=False)
        self._status = new
        self._circumstances = circumstances
        return None

    def is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._status)
        except OSError:
            return False

    def _samples(self) -> list[bytes]:
        size = self._status.st_size
        middles = [size * (2 * part + 1) // (2 * _SAMPLES) for part in range(_SAMPLES)]
        return [os.pread(self._descriptor, _SAMPLE_BYTES, offset) for offset in middles]

    def _circumstances_of(self, status: os.stat_result) -> tuple[object, ...]:
        """All but its content that moves a file's change time. To move its folder does not."""
        place: object = self.is_at_its_path()
        with suppress(OSError):  # Linux tells an open file's present name
            now = Path(f"/proc/self/fd/{self._descriptor}").readlink()
            place = now.name, now.parent.stat().st_ino
        return place, status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class FileWatch:
    """A write sets a file's times before it changes any byte, so a check after a read covers that read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [_WatchedFile(path) for path in paths]

    def change(self) -> Change | None:
        """The worst since the watch began."""
        changes = filter(None, (file.change() for file in self._files))
        return max(changes, key=lambda change: change.certain, default=None)

    def all_at_their_paths(self) -> bool:
        return all(file.is_at_its_path() for file in self._files)

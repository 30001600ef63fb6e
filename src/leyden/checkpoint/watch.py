"""Notices when files that are mapped are written to. They may be moved, renamed, replaced or deleted freely."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from leyden.checkpoint.files import opened


class _Watched:
    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self._at_path = True

    def may_have_changed(self) -> bool:
        old, new = self._status, os.fstat(self._descriptor)
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            return True
        if new.st_ctime_ns == old.st_ctime_ns:
            return False
        # A writer can put the modification time back, but not this one. Only a harmless cause that shows excuses it.
        at_path = self._is_at_path()
        if at_path == self._at_path and _attributes(new) == _attributes(old):
            return True
        self._status = new
        self._at_path = at_path
        return False

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._status)
        except OSError:
            return False


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class FileWatch:
    """A write sets a file's times before it changes any byte, so a check after a read covers that read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [_Watched(path) for path in paths]

    def changed(self) -> Path | None:
        """A file that may have been written to since the watch began."""
        return next((file.path for file in self._files if file.may_have_changed()), None)

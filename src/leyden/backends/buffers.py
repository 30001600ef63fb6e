"""Memory for the outputs of ops. A fresh mapping for each large one would cost a fault for every page."""

import mmap
from contextlib import suppress

import numpy as np

from leyden.backends.arena import Arena
from leyden.checkpoint.formats import Floats

_FLOAT = np.dtype(np.float32)
_LEAST_BYTES = 32 << 10  # the system's allocator does well with smaller blocks
_ARENA_BYTES = 1 << 30
_ALIGNMENT = 64


def anonymous(size: int, huge: bool) -> mmap.mmap:
    """The system commits it as it is first written."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class Buffers:
    """One mapping, which commits what the largest step needs, whatever came before."""

    def __init__(self) -> None:
        self._mapping = anonymous(_ARENA_BYTES, huge=True)
        self._arena = Arena(_ARENA_BYTES)

    def floats(self, rows: int, columns: int) -> Floats:
        """Uninitialised. Its memory is used again once the array and all views of it are gone."""

        def array_at(offset: int) -> Floats:
            return np.ndarray((rows, columns), _FLOAT, self._mapping, offset)

        size = -(-4 * rows * columns // _ALIGNMENT) * _ALIGNMENT
        array = self._arena.lease(size, array_at) if size >= _LEAST_BYTES else None
        return np.empty((rows, columns), _FLOAT) if array is None else array

"""Memory for the outputs of ops. A fresh mapping for each large one would cost a fault for every page."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np

from leyden.checkpoint.formats import Floats

_FLOAT = np.dtype(np.float32)
_LEAST, _MOST = 1 << 15, 1 << 24  # floats: the allocator reuses smaller blocks by itself, and larger ones are rare


def anonymous(size: int, huge: bool) -> mmap.mmap:
    """The system commits it as it is first written."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class Buffers:
    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def floats(self, rows: int, columns: int) -> Floats:
        """Uninitialised. Its memory is used again once the array and all views of it are gone."""
        if not _LEAST <= (count := rows * columns) <= _MOST:
            return np.empty((rows, columns), _FLOAT)
        size = 4 << (count - 1).bit_length()
        # A larger one will do, or steps of each size would keep their own.
        size = min((held for held, free in self._free.items() if free and held >= size), default=size)
        mapping = free.pop() if (free := self._free[size]) else anonymous(size, huge=True)
        array: Floats = np.ndarray((rows, columns), _FLOAT, mapping)
        weakref.finalize(array, free.append, mapping)
        return array

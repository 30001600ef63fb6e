"""Memory for the outputs of ops. A fresh mapping for each large one would cost a fault for every page."""

import mmap
import weakref
from bisect import bisect
from contextlib import suppress

import numpy as np

from leyden.checkpoint.formats import Floats

_FLOAT = np.dtype(np.float32)
_LEAST_BYTES = 32 << 10  # the system's allocator does well with smaller blocks
_ARENA_BYTES = 1 << 30


def anonymous(size: int, huge: bool) -> mmap.mmap:
    """The system commits it as it is first written."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class Buffers:
    """One arena, handed out from its lowest gap: it commits what the largest step needs, whatever came before."""

    def __init__(self) -> None:
        self._arena = anonymous(_ARENA_BYTES, huge=True)
        self._gaps = [(0, _ARENA_BYTES)]  # in order, and never touching
        self._returned: list[tuple[int, int]] = []

    def floats(self, rows: int, columns: int) -> Floats:
        """Uninitialised. Its memory is used again once the array and all views of it are gone."""
        if (size := 4 * rows * columns + 63 & ~63) >= _LEAST_BYTES:
            while self._returned:
                self._release(*self._returned.pop())
            for n, (begin, end) in enumerate(self._gaps):
                if begin + size <= end:
                    self._gaps[n : n + 1] = [(begin + size, end)] * (begin + size < end)
                    array: Floats = np.ndarray((rows, columns), _FLOAT, self._arena, begin)
                    weakref.finalize(array, self._returned.append, (begin, begin + size))
                    return array
        return np.empty((rows, columns), _FLOAT)

    def _release(self, begin: int, end: int) -> None:
        gaps = self._gaps
        first = last = bisect(gaps, (begin, end))
        if first and gaps[first - 1][1] == begin:
            begin = gaps[first := first - 1][0]
        if last < len(gaps) and gaps[last][0] == end:
            end, last = gaps[last][1], last + 1
        gaps[first:last] = [(begin, end)]

"""Memory for the outputs of ops. A fresh mapping for each large one would cost a fault for every page."""

import mmap
import weakref
from bisect import bisect
from contextlib import suppress
from typing import Any

import numpy as np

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


class _Lease(weakref.ref[Floats]):
    """A weak reference to an array, with the part of the arena that it lies in."""

    extent: tuple[int, int] | None = None


class Buffers:
    """One arena, handed out from its lowest gap: it commits what the largest step needs, whatever came before.

    An interrupt at any line may lose a part of the arena, but never hands one out twice.
    """

    def __init__(self) -> None:
        self._arena = anonymous(_ARENA_BYTES, huge=True)
        self._gaps = [(0, _ARENA_BYTES)]  # in order, and never touching
        self._leases: dict[int, _Lease] = {}  # by where they begin
        self._ended: list[Any] = []

    def floats(self, rows: int, columns: int) -> Floats:
        """Uninitialised. Its memory is used again once the array and all views of it are gone."""
        size = -(-4 * rows * columns // _ALIGNMENT) * _ALIGNMENT
        if size >= _LEAST_BYTES:
            while self._ended:
                if extent := self._ended.pop().extent:
                    self._release(*extent)
            for index, (begin, end) in enumerate(self._gaps):
                if begin + size <= end:
                    self._gaps[index : index + 1] = [(begin + size, end)] if begin + size < end else []
                    return self._lease(begin, begin + size, rows, columns)
        return np.empty((rows, columns), _FLOAT)

    def _lease(self, begin: int, end: int, rows: int, columns: int) -> Floats:
        array: Floats = np.ndarray((rows, columns), _FLOAT, self._arena, begin)
        # The callback runs no Python, in which a KeyboardInterrupt would be swallowed.
        lease = _Lease(array, self._ended.append)
        lease.extent = (begin, end)
        self._leases[begin] = lease
        return array

    def _release(self, begin: int, end: int) -> None:
        self._leases.pop(begin, None)
        gaps = self._gaps
        first = last = bisect(gaps, (begin, end))
        if first and gaps[first - 1][1] == begin:
            first -= 1
            begin = gaps[first][0]
        if last < len(gaps) and gaps[last][0] == end:
            end = gaps[last][1]
            last += 1
        gaps[first:last] = [(begin, end)]

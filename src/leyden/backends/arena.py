"""Sharing out one range of memory among outputs that come and go."""

import weakref
from bisect import bisect
from collections.abc import Callable
from typing import Any, TypeVar

_Tenant = TypeVar("_Tenant")


class _Lease(weakref.ref[Any]):
    """A weak reference to a tenant, with the part of the arena that it has."""

    extent: tuple[int, int] | None = None


class Arena:
    """Hands out the lowest gap that is large enough, and takes it back when its tenant is collected.

    An interrupt at any line may lose a part of the arena, but never hands one out twice.
    """

    def __init__(self, size: int) -> None:
        self.high_water = 0  # the furthest that any lease has reached
        self._gaps = [(0, size)]  # in order, and never touching
        self._leases: dict[int, _Lease] = {}  # by where they begin
        self._ended: list[Any] = []

    def lease(self, size: int, tenant_at: Callable[[int], _Tenant]) -> _Tenant | None:
        """None if no gap is large enough."""
        while self._ended:
            if extent := self._ended.pop().extent:
                self._release(*extent)
        for index, (begin, gap_end) in enumerate(self._gaps):
            end = begin + size
            if end <= gap_end:
                self._gaps[index : index + 1] = [(end, gap_end)] if end < gap_end else []
                self.high_water = max(self.high_water, end)
                tenant = tenant_at(begin)
                # The callback runs no Python, in which a KeyboardInterrupt would be swallowed.
                lease = _Lease(tenant, self._ended.append)
                lease.extent = (begin, end)
                self._leases[begin] = lease
                return tenant
        return None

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

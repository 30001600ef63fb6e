"""Which state is written to the disk or read from it, and when. The executor's threads do the work."""

import time

from leyden.cache.blocks import Memory
from leyden.cache.disk import DiskStore, Restore, Save
from leyden.cache.prefix import PrefixCache
from leyden.cache.tree import Node
from leyden.engine.plan import Result, Transfer
from leyden.engine.sequences import TokenSequence

FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 10  # the wait doubles after each failed write, up to this


class DiskSchedule:
    """A transfer has holds of its own on its blocks, so that they outlast an eviction or a cancellation."""

    def __init__(self, disk: DiskStore, memory: Memory, cache: PrefixCache) -> None:
        self._disk = disk
        self._memory = memory
        self._cache = cache
        self._saving: tuple[Node, Save] | None = None  # one at a time, so that the newest point is always next
        self._restores: list[Restore] = []
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._retry_at = 0.0

    @property
    def under_way(self) -> list[Transfer]:
        saves = [self._saving[1]] if self._saving else []
        return [*self._restores, *saves]

    @property
    def busy(self) -> bool:
        return bool(self._saving or self._restores) or self._save_is_due()

    def retry_now(self) -> None:
        self._retry_at = 0.0

    def restore(self, sequence: TokenSequence) -> Restore | None:
        """If the disk has a later state than the one that a sequence has just been given."""
        points = self._disk.find(sequence.query(), sequence.computed)
        if not points:
            return None
        restore = Restore(sequence.salt, sequence.key, sequence.computed, points, list(sequence.pages), sequence.slot)
        self._hold(restore)
        self._restores.append(restore)
        return restore

    def apply(self, result: Result) -> None:
        """The next save is chosen here, when every point's content has been made and its weights found unchanged."""
        for restore in result.restored:
            self._restores.remove(restore)
            self._release(restore)
        if self._saving and self._saving[1] in result.saved:
            point, save = self._saving
            self._saving = None
            self._release(save)
            if result.saved[save]:
                self._retry_seconds = FIRST_RETRY_SECONDS
            else:
                self._cache.save_again(point, save.used)
                self._retry_at = time.monotonic() + self._retry_seconds
                self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
        if not self._saving and self._save_is_due():
            self._saving = self._cache.next_save()
            self._hold(self._saving[1])

    def _save_is_due(self) -> bool:
        return self._cache.unsaved and time.monotonic() >= self._retry_at

    def _hold(self, transfer: Transfer) -> None:
        self._memory.pages.share(transfer.pages)
        self._memory.slots.share([transfer.slot])

    def _release(self, transfer: Transfer) -> None:
        self._memory.pages.release(transfer.pages)
        self._memory.slots.release([transfer.slot])

"""Writes state to the disk and reads it back, beside the step loop."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from leyden.cache.disk import DiskStore, Restore, Save
from leyden.engine.plan import Transfer

log = logging.getLogger(__name__)
_Outcome = TypeVar("_Outcome")


class Transfers:
    """Reads have a thread of their own, so that no request waits for a long write."""

    def __init__(self, disk: DiskStore | None) -> None:
        self._disk = disk
        self._writer = ThreadPoolExecutor(1, "leyden-save")
        self._reader = ThreadPoolExecutor(1, "leyden-restore")
        self._saves: dict[Save, Future[bool]] = {}
        self._restores: dict[Restore, Future[int]] = {}

    def update(self, wanted: Sequence[Transfer]) -> None:
        """Starts those that are new. One that has ended is reported for as long as it is listed."""
        if self._disk is None:
            return
        saves = {}
        restores = {}
        for transfer in wanted:
            if isinstance(transfer, Save):
                saves[transfer] = self._saves.get(transfer) or self._writer.submit(self._disk.save, transfer)
            else:
                restores[transfer] = self._restores.get(transfer) or self._reader.submit(self._disk.restore, transfer)
        self._saves = saves
        self._restores = restores

    def finished(self) -> tuple[dict[Save, bool], dict[Restore, int]]:
        saved = {save: _outcome(future, False) for save, future in self._saves.items() if future.done()}
        restored = {
            restore: _outcome(future, restore.position) for restore, future in self._restores.items() if future.done()
        }
        return saved, restored

    def stop(self) -> None:
        """Returns once no thread can touch any state."""
        self._writer.shutdown(cancel_futures=True)
        self._reader.shutdown(cancel_futures=True)


def _outcome(future: Future[_Outcome], on_failure: _Outcome) -> _Outcome:
    if error := future.exception():
        log.error("State could not be moved to or from the disk: %r", error)
        return on_failure
    return future.result()

"""Resume points on disk.

A point after N tokens is a file `N-DIGEST.state`, with its slot and its last pages, and one file
`END-DIGEST.kv` for each earlier run of RUN_PAGES pages, which points share. A digest covers the
weights, the arithmetic, the salt and the tokens up to there, so the tokens themselves are not stored.
That of a guarded point covers its guard too, so that only a prompt which holds the guard finds it.
"""

import hashlib
import json
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from leyden.cache.blocks import Memory
from leyden.cache.files import OVERHEAD, StateFiles
from leyden.cache.keys import ID_BYTES, length_of
from leyden.cache.matching import BLOCK_TOKENS, Query

RUN_PAGES = 4
log = logging.getLogger(__name__)


class BlockContent(Protocol):
    def read(self, block: int) -> memoryview: ...

    def write(self, block: int, data: memoryview) -> None: ...


@dataclass(frozen=True, eq=False)
class Save:
    salt: str
    key: bytes  # the point's tokens, and then its guard
    length: int
    pages: Sequence[int]
    slot: int
    used: int  # nanoseconds since the epoch


class StoredPoint(NamedTuple):
    length: int
    guarded_length: int  # with its guard
    name: str


@dataclass(frozen=True, eq=False)
class Restore:
    """Moves the state in some pages and a slot on from `position`, to the first of the points that can be read."""

    salt: str
    key: bytes
    position: int
    points: Sequence[StoredPoint]  # longest first
    pages: Sequence[int]
    slot: int

    def guard_at(self, length: int) -> bytes:
        """That of the stored point of that length, if there is one."""
        end = min((point.guarded_length for point in self.points if point.length == length), default=length)
        return self.key[length * ID_BYTES : end * ID_BYTES]


def _key_lengths(length: int) -> set[int]:
    """How many tokens a point's digest may cover: its own, one more, or the rest of their block."""
    return {length, length + 1, -(-length // BLOCK_TOKENS) * BLOCK_TOKENS}


class DiskStore:
    """`find` looks only at an index in memory. `save` and `restore` do the work, each on a thread of its own."""

    def __init__(
        self, files: StateFiles, fingerprint: str, memory: Memory, pages: BlockContent, slots: BlockContent
    ) -> None:
        self._files = files
        self._fingerprint = fingerprint
        self._memory = memory  # only for the sizes of blocks
        self._pages = pages
        self._slots = slots
        self._failing = False
        self._lengths: set[int] = set()  # of the points on disk
        self._lengths_at = -1  # as of this count of changes

    def find(self, query: Query, position: int) -> list[StoredPoint]:
        """The points within a prompt that lie past `position`, as `Restore` takes them."""
        if self._lengths_at != self._files.changes:
            self._lengths_at = self._files.changes
            self._lengths = {int(name.partition("-")[0]) for name in self._files.names() if name.endswith(".state")}
        candidates = [
            (length, covered)
            for length in self._lengths
            if position < length <= query.limit
            for covered in _key_lengths(length)
            if covered <= length_of(query.key)
        ]
        digests = self._digests(query.salt, query.key, {covered for _, covered in candidates})
        points = [StoredPoint(length, covered, f"{length}-{digests[covered]}.state") for length, covered in candidates]
        return sorted((point for point in points if point.name in self._files), reverse=True)

    def save(self, save: Save) -> bool:
        """Writes the files that a point lacks. Returns False if that failed, and is worth another try."""
        try:
            self._write(save)
        except OSError as error:
            if not self._failing:
                log.warning("State cannot be saved in %s for now: %s", self._files.folder, error.strerror)
            self._failing = True
            return False
        self._failing = False
        return True

    def restore(self, restore: Restore) -> int:
        """Returns where the state now stands.

        A failure part-way leaves the old state good: only checked pages of these same tokens are written.
        """
        for length, _, name in restore.points:
            if self._read(restore, length, [*self._runs(restore.salt, restore.key, length), name]):
                return length
        return restore.position

    def _write(self, save: Save) -> None:
        covered = length_of(save.key)
        if covered not in _key_lengths(save.length):  # nothing would ever look for it
            return
        runs = self._runs(save.salt, save.key, save.length)
        if self._memory.size(len(save.pages), 1) + (len(runs) + 1) * OVERHEAD > self._files.limit:
            return
        point = f"{save.length}-{self._digests(save.salt, save.key, [covered])[covered]}.state"
        names = [*runs, point]
        with self._files.locked():
            self._touch(names, save.used)
            for index, name in enumerate(names):
                if name in self._files:
                    continue
                # Copied first: a sequence may be writing later positions of the last page, which would spoil the sum.
                run = save.pages[index * RUN_PAGES : (index + 1) * RUN_PAGES]
                payload: list[bytes | memoryview] = [bytes(self._pages.read(page)) for page in run]
                if name == point:
                    payload.append(self._slots.read(save.slot))
                if not self._files.write(name, payload, save.used):
                    return

    def _read(self, restore: Restore, length: int, names: Sequence[str]) -> bool:
        memory = self._memory
        page_bytes = memory.pages.block_bytes
        first_own = restore.position // memory.page_tokens  # the pages before it are shared, and already right
        needed = range(first_own // RUN_PAGES, len(names))
        if not all(names[index] in self._files for index in needed):
            return False
        for index in needed:
            pages = range(index * RUN_PAGES, min((index + 1) * RUN_PAGES, memory.pages_for(length)))
            has_slot = index == len(names) - 1
            data = self._files.read(names[index], memory.size(len(pages), int(has_slot)))
            if data is None:
                return False
            for page in pages:
                if page >= first_own:
                    self._pages.write(restore.pages[page], data[:page_bytes])
                data = data[page_bytes:]
            if has_slot:
                self._slots.write(restore.slot, data)
        self._touch(names, time.time_ns())
        return True

    def _touch(self, names: Iterable[str], used: int) -> None:
        for name in names:
            self._files.touch(name, used)

    def _runs(self, salt: str, key: bytes, length: int) -> list[str]:
        step = RUN_PAGES * self._memory.page_tokens
        digests = self._digests(salt, key, range(step, length + 1, step))
        return [f"{end}-{digest}.kv" for end, digest in digests.items()]

    def _digests(self, salt: str, key: bytes, lengths: Iterable[int]) -> dict[int, str]:
        """For those starts of `key`, shortest first."""
        digest = hashlib.sha256(json.dumps([self._fingerprint, salt]).encode())
        digests = {}
        done = 0
        for length in sorted(lengths):
            digest.update(key[done * ID_BYTES : length * ID_BYTES])
            digests[length] = digest.hexdigest()[:32]
            done = length
        return digests

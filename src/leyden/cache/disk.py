"""Resume points on disk.

A point after N tokens is a file `N-DIGEST.state`, with its slot and its last pages, and one file
`END-DIGEST.kv` for each earlier run of RUN_PAGES pages, which points share. A digest covers the
weights, the arithmetic, the salt and the tokens up to there, so the tokens themselves are not stored.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from leyden.cache.blocks import Memory
from leyden.cache.files import OVERHEAD, StateFiles
from leyden.cache.keys import ID_BYTES

RUN_PAGES = 4


class DiskStore:
    def __init__(self, folder: Path, limit: int, fingerprint: str, memory: Memory) -> None:
        self._files, self._fingerprint, self._memory = StateFiles(folder, limit, fingerprint), fingerprint, memory

    def save_some(self, salt: str, key: bytes, pages: Sequence[int], slot: int, used: int) -> bool:
        """Writes the next file that a point lacks. Returns whether there is no more to do for it."""
        length, read_page = len(key) // ID_BYTES, self._memory.pages.store.read
        runs, (point,) = self._runs(salt, key, length), self._names(salt, key, [length], "state")
        if self._memory.size(len(pages), 1) + (len(runs) + 1) * OVERHEAD > self._files.limit:
            return True
        self._touch([*runs, point], used)
        for n, name in enumerate(runs):
            if name not in self._files:
                run = pages[n * RUN_PAGES : (n + 1) * RUN_PAGES]
                return not self._files.write(name, [read_page(page) for page in run], used)
        if point not in self._files:
            tail = [read_page(page) for page in pages[len(runs) * RUN_PAGES :]]
            self._files.write(point, [*tail, self._memory.slots.store.read(slot)], used)
        return True

    def restore(self, salt: str, key: bytes, position: int, pages: Sequence[int], slot: int) -> int:
        """Loads the last whole point within `key` that lies past `position`, and returns where the state now stands.

        A failure part-way leaves the state at `position` good: only checked pages of these same tokens are written.
        """
        stored = {int(name.partition("-")[0]) for name in self._files.names() if name.endswith(".state")}
        lengths = sorted(length for length in stored if position < length <= len(key) // ID_BYTES)
        for length, point in reversed(list(zip(lengths, self._names(salt, key, lengths, "state"), strict=True))):
            if point in self._files and self._load(
                [*self._runs(salt, key, length), point], position, length, pages, slot
            ):
                return length
        return position

    def _load(self, names: Sequence[str], position: int, length: int, pages: Sequence[int], slot: int) -> bool:
        memory, page_bytes = self._memory, self._memory.pages.block_bytes
        own = position // memory.page_tokens  # the pages before it are shared, and already right
        needed = list(enumerate(names))[own // RUN_PAGES :]
        if not all(name in self._files for _, name in needed):
            return False
        for n, name in needed:
            indices = range(n * RUN_PAGES, min((n + 1) * RUN_PAGES, memory.pages_for(length)))
            has_slot = n == len(names) - 1
            if (data := self._files.read(name, memory.size(len(indices), has_slot))) is None:
                return False
            for index in indices:
                if index >= own:
                    memory.pages.store.write(pages[index], data[:page_bytes])
                data = data[page_bytes:]
            if has_slot:
                memory.slots.store.write(slot, data)
        self._touch(names, time.time_ns())
        return True

    def _touch(self, names: Iterable[str], used: int) -> None:
        for name in names:
            self._files.touch(name, used)

    def _runs(self, salt: str, key: bytes, length: int) -> list[str]:
        step = RUN_PAGES * self._memory.page_tokens
        return self._names(salt, key, range(step, length + 1, step), "kv")

    def _names(self, salt: str, key: bytes, lengths: Iterable[int], kind: str) -> list[str]:
        digest, done, names = hashlib.sha256(json.dumps([self._fingerprint, salt]).encode()), 0, []
        for length in lengths:
            digest.update(key[done * ID_BYTES : length * ID_BYTES])
            names.append(f"{length}-{digest.hexdigest()[:32]}.{kind}")
            done = length
        return names

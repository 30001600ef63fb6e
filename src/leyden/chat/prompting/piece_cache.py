"""The ids of the pieces that were tokenised most recently."""

from __future__ import annotations

import threading
from array import array
from typing import NamedTuple, TypeAlias

from cachetools import LRUCache

Key: TypeAlias = tuple[str, str, str]  # the salt, the control token and the text
_OVERHEAD_CHARACTERS = 32  # that an entry counts for, besides its key


class _Entry(NamedTuple):
    ids: array[int]
    characters: int


class PieceCache:
    """Bounded by the characters in its keys. Any thread may use it.

    An `LRUCache` keeps its order, its entries and its size in step only if every call runs to its end, and Ctrl-C can
    stop one anywhere. So each use sets a flag for as long as it lasts, and one that finds the flag set starts afresh.
    """

    def __init__(self, most_characters: int) -> None:
        self._most_characters = most_characters
        self._entries = self._empty()
        self._in_use = False
        self._lock = threading.Lock()

    def get(self, key: Key) -> array[int] | None:
        with self._lock:
            self._begin_use()
            entry = self._entries.get(key)
            self._in_use = False
        return entry.ids if entry else None

    def put(self, key: Key, ids: array[int]) -> None:
        characters = sum(map(len, key)) + _OVERHEAD_CHARACTERS
        if characters > self._most_characters:
            return
        with self._lock:
            self._begin_use()
            self._entries[key] = _Entry(ids, characters)
            self._in_use = False

    def _begin_use(self) -> None:
        if self._in_use:
            self._entries = self._empty()
        self._in_use = True

    def _empty(self) -> LRUCache[Key, _Entry]:
        return LRUCache(self._most_characters, getsizeof=lambda entry: entry.characters)

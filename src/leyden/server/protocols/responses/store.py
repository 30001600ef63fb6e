"""What the server remembers of its responses, for `item_reference` and `previous_response_id`. It is only in memory."""

import threading
from collections import Counter, OrderedDict

_ITEMS_BYTES = 16 << 20
_HISTORIES_BYTES = 48 << 20  # apart from the items, which a few long histories would otherwise push out
_ENTRY_BYTES = 400  # besides its scope and its value


class Store:
    """JSON by scope and id. When it is full, the API key that holds most loses what it has used least recently."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._entries: dict[str, OrderedDict[tuple[str, str], bytes]] = {}  # by the key
        self._bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, key: str, salt: str, id: str, value: bytes) -> None:
        """For an id that is new."""
        if _size(salt, value) > self._most_bytes:
            return
        with self._lock:
            self._entries.setdefault(key, OrderedDict())[salt, id] = value
            self._bytes[key] += _size(salt, value)
            while self._bytes.total() > self._most_bytes:
                ((largest, _),) = self._bytes.most_common(1)
                (its_salt, _), its_value = self._entries[largest].popitem(last=False)
                self._bytes[largest] -= _size(its_salt, its_value)

    def get(self, key: str, salt: str, id: str) -> bytes | None:
        with self._lock:
            entries = self._entries.get(key)
            if entries is None or (salt, id) not in entries:
                return None
            entries.move_to_end((salt, id))
            return entries[salt, id]


def _size(salt: str, value: bytes) -> int:
    return _ENTRY_BYTES + len(salt) + len(value)


class ResponseStore:
    def __init__(self) -> None:
        self.items = Store(_ITEMS_BYTES)  # each item of an output
        self.histories = Store(_HISTORIES_BYTES)  # each response's whole input and output, as one list

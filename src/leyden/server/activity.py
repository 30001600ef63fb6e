"""The replies that are under way and the last that have ended, for those who asked for them. It holds no text."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from leyden.server.transport import Json

RECENT_REPLIES = 100  # for each key
Describe: TypeAlias = Callable[[], Json]


class Activity:
    """Used only on the event loop."""

    def __init__(self) -> None:
        self._running: dict[Describe, tuple[str, str]] = {}  # each with its key and salt
        self._recent: defaultdict[str, deque[tuple[str, Json]]] = defaultdict(lambda: deque(maxlen=RECENT_REPLIES))

    @contextmanager
    def tracking(self, key: str, salt: str, describe: Describe) -> Iterator[None]:
        self._running[describe] = key, salt
        try:
            yield
        finally:
            del self._running[describe]
            self._recent[key].appendleft((salt, describe()))

    def running(self, key: str, salt: str) -> list[Json]:
        return [describe() for describe, scope in self._running.items() if scope == (key, salt)]

    def recent(self, key: str, salt: str) -> list[Json]:
        """Newest first."""
        return [reply for its_salt, reply in self._recent[key] if its_salt == salt]

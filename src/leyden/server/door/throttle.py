"""Keeps any client from flooding the log."""

import logging
import time
from collections import Counter
from collections.abc import Hashable

_LINES = 10  # of one kind
_SECONDS = 60


class Throttle(logging.Filter):
    """Lines are of one kind if they differ only in their last argument. The last to be let through says so."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[Hashable] = Counter()
        self._since = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() - self._since > _SECONDS:
            self._counts.clear()
            self._since = time.monotonic()
        arguments = record.args if isinstance(record.args, tuple) else ()
        kind = (str(record.msg), *map(str, arguments[:-1]))
        self._counts[kind] += 1
        if self._counts[kind] == _LINES:
            record.msg = f"{record.msg}. More like it are left out for up to {_SECONDS} seconds"
        return self._counts[kind] <= _LINES

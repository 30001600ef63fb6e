"""The bound on how many replies may run or wait at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from leyden.errors import OverloadedError, RequestError


class Admission:
    """Used only on the event loop, so it needs no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.admitted = 0  # replies that are running or waiting now
        self.rejected = 0  # requests that have found the queue full

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds places for `count` replies, or refuses them all."""
        if count > self.capacity:
            raise RequestError(f"{count} replies are more than the {self.capacity} that the queue holds.", "prompt")
        if self.admitted + count > self.capacity:
            self.rejected += 1
            raise OverloadedError(f"The queue is full: {self.admitted} requests are running or waiting.")
        self.admitted += count
        try:
            yield
        finally:
            self.admitted -= count

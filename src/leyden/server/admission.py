"""The bound on how many replies may run or wait at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from leyden.errors import OverloadedError, RequestError


class Admission:
    """Used only on the event loop, so it needs no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.rejected = 0  # requests that have found the queue full
        self._held: Counter[str] = Counter()  # by the key

    @property
    def admitted(self) -> int:
        """Replies that are running or waiting now."""
        return self._held.total()

    @contextmanager
    def places(self, count: int, key: str) -> Iterator[Callable[[], None]]:
        """Holds places for `count` replies, or refuses them all. What it gives frees one of them early.

        A key that holds none always gets one, so that no other key can shut it out.
        """
        if count > self.capacity:
            raise RequestError(f"{count} replies are more than the {self.capacity} that the queue holds.", "prompt")
        if self.admitted + count > self.capacity and self._held[key] + count > 1:
            self.rejected += 1
            raise OverloadedError(f"The queue is full: {self.admitted} requests are running or waiting.")
        self._held[key] += count

        def free_one() -> None:
            nonlocal count
            if count:
                count -= 1
                self._held[key] -= 1

        try:
            yield free_one
        finally:
            self._held[key] -= count
            count = 0

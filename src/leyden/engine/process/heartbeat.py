"""Tells the server that the engine is alive, however long its step takes."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from leyden.child_process import ChannelClosedError

_BEAT_SECONDS = 1.0


class Heartbeat:
    """It beats only while the thread that made it moves on: a thread of its own would also beat beside a deadlock.

    No single call into a kernel, a compiler or a driver takes long, so a busy engine is soon found at another place.
    """

    def __init__(self, beat: Callable[[], None]) -> None:
        self.turns = 0  # of the engine's loop, which is at the same place whenever it is idle
        self._beat = beat
        self._thread = threading.get_ident()
        threading.Thread(target=self._watch, name="leyden-heartbeat", daemon=True).start()

    def _watch(self) -> None:
        last = None
        with suppress(ChannelClosedError):
            while True:
                time.sleep(_BEAT_SECONDS)
                now = (self.turns, self._place())
                if now != last:
                    self._beat()
                last = now

    def _place(self) -> list[tuple[int, int]]:
        """Each call on the thread's stack, and the instruction that it has reached."""
        place = []
        frame = sys._current_frames().get(self._thread)
        while frame:
            place.append((id(frame), frame.f_lasti))
            frame = frame.f_back
        return place

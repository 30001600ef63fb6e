"""Likely next prompts, which are computed one at a time while there is no request."""

from collections import deque

from leyden.cache.keys import pack
from leyden.cache.matching import WORTHWHILE
from leyden.engine.scheduling.states import StateManager
from leyden.engine.sequences import LookAheadSequence, RequestSequence
from leyden.engine.types import LookAhead

MOST_LOOK_AHEADS = 32


class LookAheads:
    def __init__(self, states: StateManager) -> None:
        self._states = states
        self._waiting: deque[LookAheadSequence] = deque(maxlen=MOST_LOOK_AHEADS)  # the newest first
        self._running: LookAheadSequence | None = None

    def __len__(self) -> int:
        return len(self._waiting) + (self._running is not None)

    def add(self, guess: LookAhead) -> None:
        alternatives = [pack(prompt) for prompt in guess.prompts]
        for prompt in reversed(guess.prompts):
            if self._states.cache.can_hold(len(prompt)):
                self._waiting.appendleft(LookAheadSequence(prompt, guess.salt, alternatives))

    def give_way_to(self, request: RequestSequence) -> None:
        """The one that is running keeps its progress. Those that guessed at this very request are dropped."""
        if suspended := self._running:
            self.end(keep=True)
            self._waiting.appendleft(suspended)
        for ahead in list(self._waiting):
            if ahead.salt == request.salt and any(map(request.key.startswith, ahead.alternatives)):
                self._waiting.remove(ahead)

    def current(self) -> LookAheadSequence | None:
        """The one to compute next, with its state in place."""
        if self._running and not self._running.wanted:
            self.end(keep=True)
        while self._waiting and not self._running:
            ahead = self._waiting.popleft()
            match = self._states.cache.match(ahead.query())
            end = len(ahead.tokens)
            # The next turn has already come, and has left a snapshot nearby.
            overtaken = match.known == end and match.position > end - WORTHWHILE and match.continued
            if match.position < end and not overtaken and self._states.place(ahead, match):
                self._running = ahead
        return self._running

    def end(self, keep: bool) -> None:
        """The one that is running, if any."""
        if ahead := self._running:
            self._running = None
            finished = not ahead.wanted
            self._states.release(ahead, keep)
            if keep and finished:
                self._states.cache.observe_text(ahead.salt, ahead.key)

    def clear(self) -> None:
        self.end(keep=True)
        self._waiting.clear()

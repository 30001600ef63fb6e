"""Drafts by look-up: what followed the last time that the latest tokens were seen, in the prompt or the reply."""

from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice
from operator import mul
from weakref import WeakKeyDictionary

import numpy as np

from leyden.engine.drafting.drafters import FreeDrafter, HitRate
from leyden.engine.sequences import RequestSequence

_LONGEST_MATCH = 16
_MOST_DRAFTS = 15
_GUESSES = (0.1, 0.35, 0.6, 0.8, 0.92)  # for matches of 1, 2, 4, 8 and 16 tokens or more


@dataclass
class _Match:
    """The `length` tokens before `end` also stand before `source`."""

    end: int
    source: int = 0
    length: int = 0
    rates: list[HitRate] = field(default_factory=lambda: [HitRate(guess) for guess in _GUESSES])

    def rate(self, further: int = 0) -> HitRate:
        """Of matches as long as this one will be after `further` more hits."""
        length = min(self.length + further, _LONGEST_MATCH)
        return self.rates[length.bit_length() - 1]


class LookupDrafter(FreeDrafter):
    """It keeps score for each reply, even when it does not draft."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[RequestSequence, _Match] = WeakKeyDictionary()

    def chances(self, reply: RequestSequence) -> list[float]:
        match = self._follow(reply)
        if not match.length:
            return []
        return list(accumulate((match.rate(further).value for further in range(_MOST_DRAFTS)), mul))

    def draft(self, reply: RequestSequence, count: int) -> list[int]:
        match = self._follow(reply)
        if not match.length:
            return []
        following = reply.tokens[match.source : match.source + count]
        return list(islice(cycle(following), count))  # a copy that catches up with itself goes round again

    def _follow(self, reply: RequestSequence) -> _Match:
        """Brings a reply's match up to its last token."""
        tokens = reply.tokens
        if reply not in self._matches:
            self._matches[reply] = _Match(len(tokens) - 1)
        match = self._matches[reply]
        while match.end < len(tokens):
            if match.length:
                hit = tokens[match.source] == tokens[match.end]
                match.rate().add(hit)
                match.source += 1
                match.length = match.length + 1 if hit else 0
            match.end += 1
            if not match.length:
                match.source, match.length = longest_match(reply.key, match.end)
        return match


def longest_match(key: bytes, end: int) -> tuple[int, int]:
    """Where the longest run of ids that ends at `end` last ended before, and its length."""
    ids = np.frombuffer(key, "<i4", end)
    ends = np.flatnonzero(ids[:-1] == ids[-1]) + 1  # of the earlier runs that match in `length` + 1 tokens
    source = length = 0
    while len(ends) and length < _LONGEST_MATCH:
        source = int(ends[-1])
        length += 1
        has_room = ends > length
        ends = ends[has_room & (ids[ends - length - 1] == ids[-length - 1])]
    return source, length

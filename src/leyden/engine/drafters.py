"""Sources of draft tokens. A draft is only ever compared with the token that the model picks, so it may be anything."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice
from operator import mul
from weakref import WeakKeyDictionary

import numpy as np

from leyden.backends.base import Segment, Tensor
from leyden.engine.job import Job
from leyden.engine.loading import LoadedModel
from leyden.engine.scheduler import Sequence
from leyden.models.base import Predictor


class Drafter(ABC):
    """One with a model of its own declares its state in the main model's layout, and so is cached with it."""

    costly = False  # drafting takes a noticeable time, in proportion to the longest draft

    def observe(self, hidden: Tensor, rows: Mapping[Sequence, range]) -> None:  # noqa: B027
        """Sees the hidden rows by which each sequence is about to advance, prompts included."""

    def settle(self, *sequences: Sequence) -> None:  # noqa: B027
        """Brings its state up to date with what it has seen, before that is cached or given up."""

    @abstractmethod
    def chances(self, job: Job) -> list[float]:
        """For each draft that it could give: how likely that one and all before it are to be accepted."""

    @abstractmethod
    def draft(self, wishes: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Up to that many tokens for each, all at once."""

    def learn(self, drafted: int, accepted: int) -> None:  # noqa: B027
        """How one of its drafts fared."""


@dataclass
class Rate:
    """A share of hits, mostly recent ones, which starts from a guess."""

    guess: float
    hits: float = 0
    trials: float = 0

    @property
    def value(self) -> float:
        return (self.hits + 3 * self.guess) / (self.trials + 3)

    def fade(self, factor: float) -> None:
        self.hits, self.trials = self.hits * factor, self.trials * factor

    def add(self, hit: bool) -> None:
        self.fade(0.97)
        self.hits, self.trials = self.hits + hit, self.trials + 1


class Forced(Drafter):
    """What a grammar leaves no choice about."""

    def chances(self, job: Job) -> list[float]:
        return [1.0] * len(job.constraint.forced())

    def draft(self, wishes: Mapping[Job, int]) -> dict[Job, list[int]]:
        return {job: job.constraint.forced()[:count] for job, count in wishes.items()}


_LONGEST_MATCH = 16
_GUESSES = (0.1, 0.35, 0.6, 0.8, 0.92)  # for matches of 1, 2, 4, 8 and 16 tokens or more


@dataclass
class _Match:
    """The `length` tokens before `end` also stand before `source`."""

    end: int
    source: int = 0
    length: int = 0
    rates: list[Rate] = field(default_factory=lambda: [Rate(guess) for guess in _GUESSES])

    def rate(self, further: int = 0) -> Rate:
        return self.rates[min(self.length + further, _LONGEST_MATCH).bit_length() - 1]


class Lookup(Drafter):
    """What followed the last time that the latest tokens were seen. It keeps score even when it does not draft."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Job, _Match] = WeakKeyDictionary()

    def chances(self, job: Job) -> list[float]:
        match = self._follow(job)
        return list(accumulate((match.rate(n).value for n in range(15)), mul)) if match.length else []

    def draft(self, wishes: Mapping[Job, int]) -> dict[Job, list[int]]:
        drafts = {}
        for job, count in wishes.items():
            if (match := self._follow(job)).length:  # a copy that catches up with itself goes round again
                drafts[job] = list(islice(cycle(job.sequence.tokens[match.source : match.source + count]), count))
        return drafts

    def _follow(self, job: Job) -> _Match:
        tokens = job.sequence.tokens
        match = self._matches.get(job) or self._matches.setdefault(job, _Match(len(tokens) - 1))
        while match.end < len(tokens):
            if match.length:
                match.rate().add(hit := tokens[match.source] == tokens[match.end])
                match.source, match.length = match.source + 1, (match.length + 1) * hit
            match.end += 1
            if not match.length:
                match.source, match.length = longest_match(job.sequence.key, match.end)
        return match


def longest_match(key: bytes, end: int) -> tuple[int, int]:
    """Where the longest run of ids that ends at `end` last ended before, and its length."""
    ids = np.frombuffer(key, "<i4", end)
    ends, source, length = np.flatnonzero(ids[:-1] == ids[-1]) + 1, 0, 0
    while len(ends) and length < _LONGEST_MATCH:
        source, length = int(ends[-1]), length + 1
        ends = ends[(ends > length) & (ids[ends - length - 1] == ids[-length - 1])]
    return source, length


class MultiToken(Drafter):
    """The checkpoint's own predictor, fed its own guesses."""

    costly = True
    _LAG = 32  # rows that may wait, so that while it does not draft its weights are seldom read
    _RECENT = 2048  # tokens, whose rare ids stay on the head's shortlist

    def __init__(self, runner: LoadedModel, predictor: Predictor) -> None:
        self._runner, self._predictor, self._rate = runner, predictor, Rate(0.75)
        self._pending: dict[Sequence, list[tuple[range, Tensor]]] = {}  # positions, and their hidden rows

    def observe(self, hidden: Tensor, rows: Mapping[Sequence, range]) -> None:
        for sequence, own in rows.items():
            positions = range(sequence.computed, sequence.computed + len(own))
            self._pending.setdefault(sequence, []).append((positions, self._runner.ops.take(hidden, own)))
        self.settle(*(s for s in rows if self._pending[s][-1][0].stop - self._pending[s][0][0].start >= self._LAG))
        self._rate.fade(0.995)  # so that after a bad run it is tried again

    def settle(self, *sequences: Sequence) -> None:
        ops, segments, tokens, hidden = self._runner.ops, [], [], []
        for sequence in sequences:
            if parts := self._pending.pop(sequence, None):
                start, stop = parts[0][0].start, parts[-1][0].stop
                segments.append(Segment(stop - start, start, sequence.slot, sequence.pages))
                tokens += sequence.tokens[start:stop]
                hidden += [rows for _, rows in parts]
        if segments:
            self._predictor.remember(tokens, ops.stack(hidden), self._runner.state, ops.batch(segments))

    def chances(self, job: Job) -> list[float]:
        return [self._rate.value**depth for depth in range(1, 8)]

    def draft(self, wishes: Mapping[Job, int]) -> dict[Job, list[int]]:
        ops, jobs, hidden = self._runner.ops, list(wishes), None
        drafts: dict[Job, list[int]] = {job: [] for job in jobs}
        self.settle(*(job.sequence for job in jobs))
        seen = set[int]().union(*(job.sequence.tokens[-self._RECENT :] for job in jobs))
        while jobs:
            tokens = [(drafts[job] or job.sequence.tokens)[-1] for job in jobs]
            places = [job.sequence.computed + len(drafts[job]) for job in jobs]
            segments = [Segment(1, at, j.sequence.slot, j.sequence.pages) for j, at in zip(jobs, places, strict=True)]
            hidden = self._predictor.forward(tokens, hidden, self._runner.state, ops.batch(segments))
            logits = self._predictor.logits(hidden, seen)
            for row, job in enumerate(jobs):
                drafts[job].append(job.sampler.guess(ops, logits, row, places[row] + 1))
            rows = [row for row, job in enumerate(jobs) if len(drafts[job]) < wishes[job] and drafts[job][-1] >= 0]
            jobs, hidden = [jobs[row] for row in rows], ops.take(hidden, rows)
        return drafts

    def learn(self, drafted: int, accepted: int) -> None:
        for n in range(min(drafted, accepted + 1)):
            self._rate.add(n < accepted)

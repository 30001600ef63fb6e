"""Which drafter drafts how much for each reply. Its choices rest on timings, and never change a token."""

import time
from collections import Counter
from collections.abc import Mapping
from collections.abc import Sequence as Listing
from functools import partial
from itertools import accumulate

from leyden.backends.base import Tensor
from leyden.engine.costs import StepCosts, best_count
from leyden.engine.drafters import Drafter, Forced, Lookup, MultiToken
from leyden.engine.job import Job
from leyden.engine.loading import LoadedModel
from leyden.engine.scheduler import Scheduler, Sequence

_LEAST_CHANCE = 0.08


def _settle(drafters: list[Drafter], sequence: Sequence) -> None:
    for drafter in drafters:
        drafter.settle(sequence)


class Speculation:
    """A step calls `propose`, `learn` and `observe` in turn. `length` is None if it is to be chosen."""

    def __init__(self, runner: LoadedModel, scheduler: Scheduler, length: int | None) -> None:
        self._scheduler, self._length = scheduler, length
        self.drafters: list[Drafter] = [Forced(), Lookup()]  # a fixed length uses the last
        if runner.predictor:
            self.drafters.append(MultiToken(runner, runner.predictor))
        scheduler.settle = partial(_settle, self.drafters)  # not a method: a cycle would keep the model alive
        self._costs: dict[int, StepCosts] = {}
        self._timed: StepCosts | None = None
        self._company: set[int] = set()
        self._depth_cost = 0.1  # of a costly drafter's every token, in plain steps
        self._open: dict[Sequence, tuple[Drafter, list[int]]] = {}
        self.drafts = self.draft_tokens = self.accepted_tokens = 0

    def propose(self, replies: Listing[Job], alone: bool) -> dict[Sequence, list[int]]:
        """`alone` says that the step holds no prompt."""
        self._open, self._timed = {}, None
        if self._length:
            wishes = dict.fromkeys(replies, (self.drafters[-1], self._length))
        elif self._length is None and alone:
            self._timed = self._costs.setdefault(len(replies), StepCosts(len(replies)))
            if (company := {job.id for job in replies}) != self._company:
                self._company = company
                self._timed.restart()
            wishes = self._choose(replies, self._timed)
        else:
            return {}
        for drafter in self.drafters:
            mine = {job: min(count, job.room) for job, (chosen, count) in wishes.items() if chosen is drafter}
            mine = {job: fit for job, count in mine.items() if (fit := self._scheduler.reserve(job.sequence, count))}
            drafts = self._draft(drafter, mine)
            for job, count in mine.items():
                tokens = max(job.constraint.plausible(drafts.get(job, [])), job.constraint.forced()[:count], key=len)
                if tokens:
                    self._open[job.sequence] = drafter, tokens
                elif drafts.get(job):
                    drafter.learn(1, 0)
        return {sequence: tokens for sequence, (_, tokens) in self._open.items()}

    def observe(self, hidden: Tensor, rows: Mapping[Sequence, range]) -> None:
        for drafter in self.drafters:
            drafter.observe(hidden, rows)

    def learn(self, accepted: Mapping[Sequence, int], seconds: float) -> None:
        drafted = sum(len(tokens) for _, tokens in self._open.values())
        if self._timed:
            self._timed.add(drafted, seconds)
        for sequence, (drafter, tokens) in self._open.items():
            drafter.learn(len(tokens), accepted[sequence])
            self.accepted_tokens += accepted[sequence]
        self.drafts += len(self._open)
        self.draft_tokens += drafted

    def _draft(self, drafter: Drafter, wishes: Mapping[Job, int]) -> dict[Job, list[int]]:
        if not wishes:
            return {}
        began = time.monotonic()
        drafts = drafter.draft(wishes)
        if drafter.costly and self._timed and (plain := self._timed.plain_seconds):
            share = (time.monotonic() - began) / plain / max(wishes.values())
            self._depth_cost += 0.2 * (min(share, 2 * self._depth_cost) - self._depth_cost)
        return drafts

    def _choose(self, replies: Listing[Job], costs: StepCosts) -> dict[Job, tuple[Drafter, int]]:
        """The better of two plans: with only the drafters that are free, and with all."""
        if costs.plain_seconds is None:
            return {}
        offers = {job: {drafter: drafter.chances(job)[: job.room] for drafter in self.drafters} for job in replies}
        best_gain, best = 0.0, dict[Job, tuple[Drafter, int]]()
        for costly in sorted({drafter.costly for drafter in self.drafters}):
            usable = [drafter for drafter in self.drafters if costly or not drafter.costly]
            chosen = {job: max(usable, key=lambda drafter: offer[drafter][:1]) for job, offer in offers.items()}
            rows = [(p, depth, j) for j, d in chosen.items() for depth, p in enumerate(offers[j][d], 1)]
            rows = sorted((row for row in rows if row[0] >= _LEAST_CHANCE), key=lambda row: -row[0])
            depths = accumulate((depth * chosen[job].costly for _, depth, job in rows), max, initial=0)
            curve = [
                cost + depth * self._depth_cost for cost, depth in zip(costs.curve(len(rows)), depths, strict=True)
            ]
            gain, count = best_count(len(replies), [row[0] for row in rows], curve)
            if gain > best_gain:
                lengths = Counter(job for _, _, job in rows[:count])
                best_gain, best = gain, {job: (chosen[job], length) for job, length in lengths.items()}
        return best

"""Which drafter drafts how much for each reply. Its choices rest on timings, and never change a token."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from leyden.engine.drafting.costs import StepCosts, best_count
from leyden.engine.drafting.drafters import (
    Drafter,
    ForcedDrafter,
    FreeDrafter,
    ModelDrafter,
    MtpDrafter,
    WholeBlockDrafter,
)
from leyden.engine.drafting.lookup import LookupDrafter
from leyden.engine.sequences import RequestSequence

MOST_DRAFT_ROWS = 256  # in one step, over all its replies
_MOST_ADDED_SECONDS = 0.5  # by drafts to a step, or if that is more, as much again as a plain step takes
_LEAST_CHANCE = 0.08
_SECOND_BEST_EVERY = 16  # steps in which both draft models would pay; or the one that is behind could never catch up


class Wish(NamedTuple):
    drafter: Drafter
    length: int


class _Candidate(NamedTuple):
    """One draft token that could be had."""

    chance: float
    depth: int
    reply: RequestSequence


_Offers: TypeAlias = Mapping[RequestSequence, Mapping[Drafter, list[float]]]  # each drafter's chances for each reply


def default_drafters(has_mtp: bool, block_drafts: int | None = None) -> list[Drafter]:
    """`block_drafts` is the most that a block drafter was trained to give, if there is one."""
    drafters: list[Drafter] = [ForcedDrafter(), LookupDrafter()]
    if has_mtp:
        drafters.append(MtpDrafter())
    if block_drafts is not None:
        drafters.append(WholeBlockDrafter(block_drafts))
    return drafters


def _chances(drafter: Drafter, reply: RequestSequence) -> list[float]:
    room = reply.room_for_drafts
    return drafter.chances(reply)[:room] if room else []


class Speculation:
    """With a `length`, the last of the drafters always drafts that many. With None, both are chosen in each step."""

    def __init__(self, drafters: Sequence[Drafter], length: int | None) -> None:
        self._drafters = drafters
        self._length = length
        self._costs: dict[int, StepCosts] = {}  # by number of replies
        self._timed: StepCosts | None = None  # those to which the step under way is to be added
        self._last_replies: set[int] = set()
        self._close_calls = 0

    def wishes(self, replies: Sequence[RequestSequence], beside_prompts: bool) -> dict[RequestSequence, Wish]:
        """For the next step. Its time says nothing of the drafts' cost if it also holds prompts."""
        self._timed = None
        if self._length:
            length = min(self._length, max(1, MOST_DRAFT_ROWS // len(replies)))
            return {reply: Wish(self._drafters[-1], min(length, reply.room_for_drafts)) for reply in replies}
        if self._length == 0 or beside_prompts:
            return {}
        self._timed = self._costs.setdefault(len(replies), StepCosts(len(replies)))
        numbers = {reply.number for reply in replies}
        if numbers != self._last_replies:
            self._last_replies = numbers
            self._timed.restart()
        return self._choose(replies, self._timed)

    def time_drafting(self, drafter: ModelDrafter, depth: int, seconds: float) -> None:
        if self._timed and (plain := self._timed.plain_seconds):
            drafter.learn_cost(depth, seconds / plain)

    def time_step(self, drafts: int, seconds: float) -> None:
        """The step that the last wishes were for has run, with that many drafts in all."""
        if self._timed:
            self._timed.add(drafts, seconds)
            self._timed = None
        for drafter in self._drafters:
            if isinstance(drafter, ModelDrafter):
                drafter.forget_a_little()

    def _choose(self, replies: Sequence[RequestSequence], costs: StepCosts) -> dict[RequestSequence, Wish]:
        """The best of these choices: among the drafters that are free, and among them and one draft model."""
        if costs.plain_seconds is None:
            return {}
        offers = {reply: {drafter: _chances(drafter, reply) for drafter in self._drafters} for reply in replies}
        free: list[Drafter] = [drafter for drafter in self._drafters if isinstance(drafter, FreeDrafter)]
        free_gain, free_wishes = self._choose_among(free, offers, costs) if free else (0, {})
        models = [drafter for drafter in self._drafters if isinstance(drafter, ModelDrafter)]
        choices = [self._choose_among([*free, model], offers, costs) for model in models]
        better = sorted((choice for choice in choices if choice[0] > free_gain), key=lambda choice: -choice[0])
        if len(better) > 1:
            self._close_calls += 1
            if self._close_calls % _SECOND_BEST_EVERY == 0:
                return better[1][1]
        return better[0][1] if better else free_wishes

    def _choose_among(
        self, drafters: Sequence[Drafter], offers: _Offers, costs: StepCosts
    ) -> tuple[float, dict[RequestSequence, Wish]]:
        """The gain over a plain step, and the wishes that give it."""
        # Each reply takes the drafter whose first token is likeliest.
        chosen = {reply: max(drafters, key=lambda drafter: offer[drafter][:1]) for reply, offer in offers.items()}
        candidates = [
            _Candidate(chance, depth, reply)
            for reply, drafter in chosen.items()
            for depth, chance in enumerate(offers[reply][drafter], 1)
            if chance >= _LEAST_CHANCE
        ]
        candidates.sort(key=lambda candidate: (-candidate.chance, candidate.depth))
        del candidates[MOST_DRAFT_ROWS:]

        curve = costs.curve(len(candidates))
        most_cost = 1 + max(1.0, _MOST_ADDED_SECONDS / (costs.plain_seconds or math.inf))
        drafting_cost = 0.0  # a model drafts for all replies at once, so it costs by its longest draft
        for count, candidate in enumerate(candidates, 1):
            if isinstance(drafter := chosen[candidate.reply], ModelDrafter):
                drafting_cost = max(drafting_cost, drafter.cost(candidate.depth))
            curve[count] += drafting_cost
            if curve[count] > most_cost:  # others are waiting for the step to end
                curve[count] = math.inf

        gain, count = best_count(len(offers), [candidate.chance for candidate in candidates], curve)
        lengths = Counter(candidate.reply for candidate in candidates[:count])
        return gain, {reply: Wish(chosen[reply], length) for reply, length in lengths.items()}

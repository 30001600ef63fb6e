"""The drafts of a step of replies, from the wish for them to how they fared."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from leyden.engine.drafting.drafters import Drafter, FreeDrafter, ModelDrafter
from leyden.engine.drafting.speculation import Speculation, Wish
from leyden.engine.plan import Result
from leyden.engine.scheduling.states import StateManager
from leyden.engine.sequences import RequestSequence, TokenSequence
from leyden.engine.types import DraftModelKind, Totals

log = logging.getLogger(__name__)


class _Offer(NamedTuple):
    drafter: Drafter
    length: int  # that was wished for, and has room
    guesses: Sequence[int] = ()  # a draft model's, once it has run


class DraftSchedule:
    """For each step of replies: `prepare`, perhaps a step of a draft model and `apply_guesses`, `take`, and `learn`."""

    def __init__(self, speculation: Speculation, states: StateManager, totals: Totals) -> None:
        self._speculation = speculation
        self._states = states
        self._totals = totals
        self._offers: dict[RequestSequence, _Offer] = {}
        self._drafters: dict[TokenSequence, Drafter] = {}  # of the drafts that were taken
        self.guessed = False  # a draft model has run, and the step that verifies its guesses comes next

    def prepare(self, replies: Sequence[RequestSequence], beside_prompts: bool) -> dict[RequestSequence, int]:
        """Returns the guesses that a draft model must make first. No step has more than one such model."""
        if self.guessed:
            self.guessed = False
            # A reply may have been preempted and have started again since, so its pages are reserved once more.
            self._offers = {
                reply: offer._replace(length=self._states.reserve_drafts(reply, offer.length))
                for reply, offer in self._offers.items()
                if reply in replies
            }
            return {}
        self._offers = {}
        for reply, wish in self._wishes(replies, beside_prompts).items():
            if length := self._states.reserve_drafts(reply, wish.length):
                self._offers[reply] = _Offer(wish.drafter, length)
        return {reply: offer.length for reply, offer in self._offers.items() if isinstance(offer.drafter, ModelDrafter)}

    @property
    def draft_model(self) -> DraftModelKind:
        """If `prepare` has returned any guesses."""
        return self._model_drafter().model

    def apply_guesses(self, lengths: Mapping[RequestSequence, int], result: Result) -> None:
        assert result.segments is not None
        for reply in lengths:
            self._offers[reply] = self._offers[reply]._replace(guesses=result.segments[reply.number].tokens)
        self._speculation.time_drafting(self._model_drafter(), max(lengths.values()), result.seconds)
        self.guessed = True

    def take(self, reply: RequestSequence) -> list[int]:
        """The drafts that are worth a row. Tokens that a grammar forces are better than any fewer guesses."""
        offer = self._offers.pop(reply, None)
        if offer is None:
            return []
        drafter = offer.drafter
        guesses = drafter.draft(reply, offer.length) if isinstance(drafter, FreeDrafter) else offer.guesses
        constraint = reply.constraint
        drafts = max(constraint.plausible(guesses[: offer.length]), constraint.forced(offer.length), key=len)
        if drafts:
            self._drafters[reply] = drafter
        elif guesses:
            drafter.learn(1, 0)
        return drafts

    def learn(self, outcomes: Mapping[TokenSequence, tuple[int, int]], seconds: float) -> None:
        """Each reply's drafts, and how many of them were accepted."""
        drafters, self._drafters = self._drafters, {}
        for reply, (drafted, accepted) in outcomes.items():
            drafters[reply].learn(drafted, accepted)
            self._totals.drafts += 1
            self._totals.draft_tokens += drafted
            self._totals.accepted_tokens += accepted
        self._speculation.time_step(sum(drafted for drafted, _ in outcomes.values()), seconds)

    def _model_drafter(self) -> ModelDrafter:
        return next(offer.drafter for offer in self._offers.values() if isinstance(offer.drafter, ModelDrafter))

    def _wishes(self, replies: Sequence[RequestSequence], beside_prompts: bool) -> dict[RequestSequence, Wish]:
        if not replies:
            return {}
        try:
            return self._speculation.wishes(replies, beside_prompts)
        except Exception:  # no answer depends on them
            log.exception("Drafts could not be chosen, so this step has none")
            return {}

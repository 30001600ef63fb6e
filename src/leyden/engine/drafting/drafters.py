"""Sources of draft tokens. A draft is only ever compared with the token that the model picks, so it may be anything."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from leyden.engine.sequences import RequestSequence
from leyden.engine.types import MAX_DRAFTS, DraftModelKind

_DEPTH_FOR_A_HIT = 2
_FORGETTING = 0.01  # of its record, in a step
_MOST_FAILURES = 4


class Drafter(ABC):
    @abstractmethod
    def chances(self, reply: RequestSequence) -> list[float]:
        """For each draft that it could give: how likely that one and all before it are to be accepted."""

    def learn(self, drafted: int, accepted: int) -> None:  # noqa: B027
        """How one of its drafts fared."""


class FreeDrafter(Drafter):
    """One that needs no model, and so drafts while the step is being planned."""

    @abstractmethod
    def draft(self, reply: RequestSequence, count: int) -> list[int]:
        """Up to that many tokens."""


@dataclass
class HitRate:
    """A share of hits, mostly recent ones, which starts from a guess."""

    guess: float
    weight_of_guess: float = 3  # in tries
    hits: float = 0
    tries: float = 0

    @property
    def value(self) -> float:
        return (self.hits + self.weight_of_guess * self.guess) / (self.tries + self.weight_of_guess)

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.tries *= factor

    def add(self, hit: bool) -> None:
        self.fade(0.97)
        self.hits += hit
        self.tries += 1


class ForcedDrafter(FreeDrafter):
    """What a grammar leaves no choice about."""

    def chances(self, reply: RequestSequence) -> list[float]:
        return [1.0] * len(reply.constraint.forced(MAX_DRAFTS))

    def draft(self, reply: RequestSequence, count: int) -> list[int]:
        return reply.constraint.forced(count)


class ModelDrafter(Drafter):
    """Keeps the record of a draft model, whose drafts take a step of their own in the executor."""

    model: DraftModelKind

    def __init__(self, most_drafts: int, pass_cost: float) -> None:
        self._most_drafts = most_drafts
        self._pass_cost = pass_cost  # in plain steps: a guess, until it has been measured
        self._rate = HitRate(0.75, weight_of_guess=2)
        self._failures = 0  # in a row, with no draft accepted

    @abstractmethod
    def passes(self, depth: int) -> int:
        """Through its weights, to draft that deep. A pass serves all replies at once."""

    def cost(self, depth: int) -> float:
        """In plain steps."""
        return self.passes(depth) * self._pass_cost

    def learn_cost(self, depth: int, cost: float) -> None:
        pass_cost = min(cost / self.passes(depth), 2 * self._pass_cost)  # one hold-up must not put it out of use
        self._pass_cost += 0.2 * (pass_cost - self._pass_cost)

    def chances(self, reply: RequestSequence) -> list[float]:
        """Depth is earned, since every rejected draft costs a row of the model."""
        earned = 1 + int(_DEPTH_FOR_A_HIT * self._rate.hits + 0.5)
        return [self._rate.value**depth for depth in range(1, min(earned, self._most_drafts) + 1)]

    def learn(self, drafted: int, accepted: int) -> None:
        for _ in range(accepted):
            self._rate.add(hit=True)
        if accepted < drafted:  # what follows the first miss says nothing
            self._rate.add(hit=False)
        self._failures = 0 if accepted else min(self._failures + 1, _MOST_FAILURES)

    def forget_a_little(self) -> None:
        """Once a step, so that after a bad run it is tried again: the later, the longer that run was."""
        self._rate.fade(1 - _FORGETTING / (1 + self._failures))


class MtpDrafter(ModelDrafter):
    model = "mtp"

    def __init__(self) -> None:
        super().__init__(most_drafts=7, pass_cost=0.1)

    def passes(self, depth: int) -> int:
        return depth


class WholeBlockDrafter(ModelDrafter):
    model = "block"

    def __init__(self, most_drafts: int) -> None:
        super().__init__(most_drafts, pass_cost=0.3)

    def passes(self, depth: int) -> int:
        return min(depth, 1)

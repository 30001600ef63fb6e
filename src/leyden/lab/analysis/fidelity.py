"""How far two arms' greedy replies to the same prompts lie apart.

Two replies have the same context up to their first differing token, that one included. Only those places are compared.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from leyden.lab.analysis.evidence import Evidence
from leyden.lab.records.schema import Wording

_LEAST_PROBABILITY = 1e-6  # below which the rest of a distribution is lost in the rounding of logprobs


def _divergence(reference: Sequence[tuple[str, float]], other: Sequence[tuple[str, float]]) -> float:
    """KL(reference || other), with the tokens that either leaves out counted as one. So it is a lower bound."""
    theirs = dict(other)
    pairs = [
        (math.exp(logprob), math.exp(theirs[token])) for token, logprob in dict(reference).items() if token in theirs
    ]
    rests = (max(_LEAST_PROBABILITY, 1 - sum(pair[side] for pair in pairs)) for side in (0, 1))
    pairs.append((next(rests), next(rests)))
    return max(0, sum(p * math.log(p / q) for p, q in pairs if p and q))


@dataclass(frozen=True)
class Difference:
    """Of the two replies to one prompt."""

    first: int | None  # the number, from 1, of the first token or word that differs
    compared: int
    divergence: float | None  # the mean over those

    @classmethod
    def of(cls, reference: Wording, other: Wording, by_token: bool) -> "Difference":
        ours, theirs = (reference.tokens, other.tokens) if by_token else (reference.words, other.words)
        pairs = list(zip(ours, theirs, strict=False))
        first = next((number for number, (a, b) in enumerate(pairs, 1) if a != b), None)
        compared = first or len(pairs)
        places = list(zip(reference.likeliest, other.likeliest, strict=False))[:compared] if by_token else []
        divergences = [_divergence(a, b) for a, b in places if a and b]
        return cls(first, compared, fmean(divergences) if divergences else None)


@dataclass(frozen=True)
class Fidelity:
    """Of one arm against the reference."""

    by_token: bool  # or by word, where an arm gives no logprobs
    differences: list[Difference]

    @classmethod
    def of(cls, reference: Sequence[Wording], other: Sequence[Wording]) -> "Fidelity":
        by_token = all(wording.tokens for wording in (*reference, *other))
        return cls(by_token, [Difference.of(a, b, by_token) for a, b in zip(reference, other, strict=True)])

    @property
    def unit(self) -> str:
        return "token" if self.by_token else "word"

    @property
    def same_replies(self) -> int:
        return sum(one.first is None for one in self.differences)

    @property
    def first_difference(self) -> float | None:
        """The median, over the replies that differ."""
        firsts = [one.first for one in self.differences if one.first]
        return median(firsts) if firsts else None

    @property
    def agreement(self) -> float:
        return 1 - (len(self.differences) - self.same_replies) / max(1, sum(one.compared for one in self.differences))

    @property
    def divergence(self) -> float | None:
        values = [one.divergence for one in self.differences if one.divergence is not None]
        return fmean(values) if values else None

    def in_words(self) -> str:
        count = len(self.differences)
        if self.same_replies == count and not self.divergence:
            return f"the same {count} replies" + (", with the same logprobs" if self.divergence == 0 else "")
        kl = "" if self.divergence is None else f", and a KL divergence of {self.divergence:.2g} nats"
        return f"{self.same_replies} of {count} replies the same, {self.agreement:.1%} of {self.unit}s agreeing{kl}"


def fidelities(evidence: Evidence, name: str) -> tuple[str, dict[str, Fidelity]]:
    """The reference, which is the first arm, and each arm against it. Its own entry is for its second start."""
    reference = evidence.arms[0]
    replies = {arm: [cell.wordings for cell in cells.values()] for arm, cells in evidence.measured(name).items()}
    if reference not in replies:
        return reference, {}
    first = replies[reference].pop(0)
    comparable = {arm: starts[0] for arm, starts in replies.items() if starts and len(starts[0]) == len(first) > 0}
    return reference, {arm: Fidelity.of(first, wordings) for arm, wordings in comparable.items()}

"""From the sequences that are chosen for a step to the arrays of its plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from leyden.backends.base import Segment
from leyden.backends.sampling import Ragged
from leyden.engine.plan import NONE, Drafting, Draws, Forward, Segments, ints
from leyden.engine.sampling.constraint import Rule
from leyden.engine.sampling.sampler import SamplingRow, sampling_batch
from leyden.engine.sequences import RequestSequence, TokenSequence
from leyden.engine.types import DraftModelKind

_RECENT_TOKENS = 2048  # whose rare ids stay on the shortlist of a draft model's head


@dataclass(frozen=True)
class Part:
    """One sequence's part of a step."""

    sequence: TokenSequence
    count: int  # of its own tokens
    drafts: Sequence[int] = ()  # that follow them
    # For each token that is to be drawn: after its last own token, and after each draft.
    rules: Sequence[Rule] = ()
    settings: Sequence[SamplingRow] = ()
    targets: Sequence[int] = ()  # for its first rows: NONE, or the token to be scored there
    alternatives: int = NONE


def request_part(sequence: RequestSequence, count: int, drafts: Sequence[int] = (), deadline: float = 0) -> Part:
    """It may have fewer drafts than were offered; see `Constraint.rules`."""
    alternatives = sequence.request.sampling.logprobs
    targets = []
    if sequence.scoring:
        alternatives = alternatives or 0
        targets = sequence.tokens[sequence.computed + 1 : sequence.computed + count + 1]
        already_scored = min(len(targets), len(sequence.scores) - sequence.computed)
        targets[:already_scored] = [NONE] * already_scored

    rules = sequence.constraint.rules(drafts, deadline) if count == sequence.wanted else []
    drafts = drafts[: max(0, len(rules) - 1)]
    position = len(sequence.tokens)
    settings = [sequence.sampler.row(position + depth, rule.mask, drafts[:depth]) for depth, rule in enumerate(rules)]
    return Part(sequence, count, drafts, rules, settings, targets, NONE if alternatives is None else alternatives)


def forward_of(parts: Sequence[Part], pause_key: int | None = None) -> Forward:
    tokens: list[int] = []
    targets: list[int] = []
    segments = {}
    for part in parts:
        sequence = part.sequence
        rows = part.count + len(part.drafts)
        segments[sequence.number] = Segment(rows, sequence.computed, sequence.slot, sequence.pages, len(part.drafts))
        tokens += sequence.tokens[sequence.computed : sequence.computed + part.count]
        tokens += part.drafts
        targets += part.targets
        targets += [NONE] * (rows - len(part.targets))
    return Forward(
        tokens=ints(tokens),
        segments=Segments.of(segments),
        draws=_draws(parts),
        targets=ints(targets) if any(part.targets for part in parts) else None,
        alternatives=ints([part.alternatives for part in parts]),
        pause_key=pause_key,
    )


def _draws(parts: Sequence[Part]) -> Draws | None:
    rules = [rule for part in parts for rule in part.rules]
    if not rules:
        return None
    return Draws(
        counts=ints([len(part.rules) for part in parts]),
        settings=sampling_batch([row for part in parts for row in part.settings]),
        substitutes=ints([NONE if rule.substitute is None else rule.substitute for rule in rules]),
        replaced=Ragged.of([ints(list(rule.replaced)) if rule.replaced else None for rule in rules]),
    )


def drafting_of(model: DraftModelKind, lengths: Mapping[RequestSequence, int]) -> Drafting:
    """That many guesses for each reply."""
    segments = {
        reply.number: Segment(length, reply.computed, reply.slot, reply.pages) for reply, length in lengths.items()
    }
    rows = [
        reply.sampler.guess_row(len(reply.tokens) + depth)
        for reply, length in lengths.items()
        for depth in range(length)
    ]
    recent = np.unique(np.concatenate([ints(reply.tokens[-_RECENT_TOKENS:]) for reply in lengths]))
    last_tokens = ints([reply.tokens[-1] for reply in lengths])
    return Drafting(model, last_tokens, Segments.of(segments), sampling_batch(rows), recent)

"""A step as a value: the plan that the scheduler makes, and the result that the executor gives.

What is computed is in arrays, which a device can read from fixed buffers. A sequence is known only by a number.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import numpy as np

from leyden.backends.base import Segment
from leyden.backends.sampling import Ints, Ragged, SamplingBatch
from leyden.cache.disk import Restore, Save
from leyden.engine.types import DraftModelKind, Logprobs

NONE = -1  # in an array of token ids or of counts
Transfer: TypeAlias = Save | Restore


def ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int32)


@dataclass(frozen=True)
class Segments:
    """The runs of a step's rows, one for each sequence. The fields are those of `Segment`."""

    sequences: Ints
    counts: Ints
    positions: Ints
    slots: Ints
    tentative: Ints
    page_tables: Ints  # [segments, most pages], padded with zeros

    @classmethod
    def of(cls, segments: Mapping[int, Segment]) -> Self:
        """From each sequence's number and its segment."""
        listed = list(segments.values())
        page_tables = np.zeros((len(listed), max(len(segment.pages) for segment in listed)), np.int32)
        for table, segment in zip(page_tables, listed, strict=True):
            table[: len(segment.pages)] = segment.pages
        return cls(
            sequences=ints(list(segments)),
            counts=ints([segment.count for segment in listed]),
            positions=ints([segment.position for segment in listed]),
            slots=ints([segment.slot for segment in listed]),
            tentative=ints([segment.tentative for segment in listed]),
            page_tables=page_tables,
        )

    def by_sequence(self) -> dict[int, Segment]:
        columns = (self.counts, self.positions, self.slots, self.page_tables, self.tentative)
        segments = map(Segment, *(column.tolist() for column in columns))
        return dict(zip(self.sequences.tolist(), segments, strict=True))


@dataclass(frozen=True)
class Draws:
    """The rows from which tokens are drawn: the last `counts` of each segment. The rest has one entry a row."""

    counts: Ints  # for each segment: 0, or 1 and its drafts
    settings: SamplingBatch
    substitutes: Ints  # NONE, or a token that is written in place of some that may be drawn
    replaced: Ragged | None = None  # the ids that the substitute replaces; if none are listed, all


@dataclass(frozen=True)
class Forward:
    """Rows to take through the model."""

    tokens: Ints
    segments: Segments
    draws: Draws | None = None
    targets: Ints | None = None  # for each row: NONE, or the token whose logprob is wanted there
    alternatives: Ints | None = None  # for each segment: NONE for no logprobs, or how many of the likeliest to give
    # With a key, the step may pause. It goes on when it is planned again, with all of its segments or only some.
    pause_key: int | None = None
    # Each segment is one token of a reply and has a page for the next, which is likely to be the next step.
    steady: bool = False


@dataclass(frozen=True)
class Drafting:
    """Guesses by a draft model. A segment's count is the number of guesses that are wanted."""

    model: DraftModelKind
    last_tokens: Ints  # for each segment: the one at its position, which is not yet computed
    segments: Segments
    settings: SamplingBatch  # a row for each guess, segment by segment
    recent: Ints  # ids that stay on the head's shortlist


@dataclass(frozen=True)
class Upkeep:
    """What is done to state before anything is computed, in this order."""

    catch_up: Sequence[int] = ()  # sequences whose state is about to be kept, and so must include the drafters'
    ended: Sequence[int] = ()  # sequences that have given up their state
    page_moves: Sequence[tuple[int, int]] = ()  # as `Blocks` notes them
    slot_moves: Sequence[tuple[int, int]] = ()
    transfers: Sequence[Transfer] = ()  # all that are under way; those that are new are started
    paused: Sequence[int] = ()  # the keys of all paused steps that are still wanted


@dataclass(frozen=True)
class Plan:
    work: Forward | Drafting | None = None
    upkeep: Upkeep = field(default_factory=Upkeep)
    replies_wait: bool = False  # for this work's next pause


@dataclass
class SegmentResult:
    tokens: list[int] = field(default_factory=list)  # accepted drafts and one more, or guesses; NONE if none could be
    logprobs: list[Logprobs] = field(default_factory=list)  # of those tokens
    scores: list[Logprobs] = field(default_factory=list)  # of the targets


@dataclass(frozen=True)
class Result:
    seconds: float = 0.0  # that the work took, without the upkeep
    segments: Mapping[int, SegmentResult] | None = None  # by sequence; None if the step paused, or had no work
    saved: Mapping[Save, bool] = field(default_factory=dict)  # those that have ended, and whether they ended well
    restored: Mapping[Restore, int] = field(default_factory=dict)  # and where the state now stands

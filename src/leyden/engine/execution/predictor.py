"""Runs the checkpoint's multi-token predictor: it reads the rows that are kept, and guesses from its own guesses."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from leyden.backends.base import Segment, Tensor
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import NONE, Drafting, SegmentResult
from leyden.models.base import Predictor

_MOST_UNREAD = 32  # rows that may wait, so that while the predictor does not draft its weights are seldom read


@dataclass
class _Unread:
    """Rows of one sequence that the model has computed and the predictor has not yet read."""

    position: int
    latest: Segment  # for its slot and its pages
    tokens: list[int] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)


class PredictorRunner:
    """The predictor's state lies in the model's own pages and slots, and so is cached and saved with the model's."""

    def __init__(self, loaded: LoadedModel, predictor: Predictor) -> None:
        self._ops = loaded.ops
        self._state = loaded.state
        self._predictor = predictor
        self._unread: dict[int, _Unread] = {}

    def observe(self, sequence: int, segment: Segment, tokens: list[int], hidden: Tensor) -> None:
        unread = self._unread.setdefault(sequence, _Unread(segment.position, segment))
        unread.latest = segment
        unread.tokens += tokens
        unread.hidden.append(hidden)

    def catch_up_if_behind(self, sequences: Iterable[int]) -> None:
        self.catch_up([sequence for sequence in sequences if len(self._unread[sequence].tokens) >= _MOST_UNREAD])

    def catch_up(self, sequences: Iterable[int]) -> None:
        behind = [self._unread.pop(sequence) for sequence in sequences if sequence in self._unread]
        if not behind:
            return
        segments = [Segment(len(own.tokens), own.position, own.latest.slot, own.latest.pages) for own in behind]
        tokens = [token for own in behind for token in own.tokens]
        hidden = self._ops.stack([rows for own in behind for rows in own.hidden])
        self._predictor.remember(tokens, hidden, self._state, self._ops.batch(segments))

    def forget(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._unread.pop(sequence, None)

    def draft(self, work: Drafting) -> dict[int, SegmentResult]:
        segments = work.segments.by_sequence()
        self.catch_up(segments)
        listed = list(segments.values())
        guesses = []
        at_once = self._ops.logit_rows
        for first in range(0, len(listed), at_once):
            guesses += self._guess(work, listed, range(first, min(first + at_once, len(listed))))
        return {sequence: SegmentResult(tokens) for sequence, tokens in zip(segments, guesses, strict=True)}

    def _guess(self, work: Drafting, segments: list[Segment], group: range) -> list[list[int]]:
        """For the segments in `group`, one depth at a time."""
        ops = self._ops
        first_setting = [0, *accumulate(segment.count for segment in segments)]
        recent = work.recent.tolist()
        chains = {index: [int(work.last_tokens[index])] for index in group}
        active = list(group)
        hidden = None
        depth = 0
        while active:
            places = [Segment(1, segments[i].position + depth, segments[i].slot, segments[i].pages) for i in active]
            tokens = [chains[index][-1] for index in active]
            hidden = self._predictor.forward(tokens, hidden, self._state, ops.batch(places))
            settings = work.settings.select([first_setting[index] + depth for index in active])
            drawn = ops.sample(self._predictor.logits(hidden, recent), settings).tolist()
            depth += 1

            going_on = []
            for row, (index, token) in enumerate(zip(active, drawn, strict=True)):
                chains[index].append(token)
                if token != NONE and depth < segments[index].count:
                    going_on.append(row)
            active = [active[row] for row in going_on]
            hidden = ops.take(hidden, going_on)
        return [chain[1:] for chain in chains.values()]

"""The rows that the model has computed and a draft model has yet to read. It reads only those that are kept."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from leyden.backends.base import Segment, Tensor
from leyden.engine.loading import LoadedModel
from leyden.models.base import DraftModel

# Rows wait, so that the weights of a draft model which is not drafting are seldom read.
_MOST_UNREAD = 32  # of one sequence
_MOST_UNREAD_IN_ALL = 256


@dataclass
class _Unread:
    position: int
    latest: Segment  # for its slot and its pages
    tokens: list[int] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)


class Backlog:
    def __init__(self, loaded: LoadedModel, reader: DraftModel) -> None:
        self._ops = loaded.ops
        self._state = loaded.state
        self._reader = reader
        self._unread: dict[int, _Unread] = {}

    def add(self, sequence: int, segment: Segment, tokens: list[int], hidden: Tensor) -> None:
        unread = self._unread.setdefault(sequence, _Unread(segment.position, segment))
        unread.latest = segment
        unread.tokens += tokens
        unread.hidden.append(hidden)

    def catch_up_if_behind(self, sequences: Collection[int]) -> None:
        rows = {sequence: len(self._unread[sequence].tokens) for sequence in sequences}
        too_many = sum(rows.values()) >= _MOST_UNREAD_IN_ALL
        self.catch_up([sequence for sequence in sequences if too_many or rows[sequence] >= _MOST_UNREAD])

    def catch_up(self, sequences: Iterable[int]) -> None:
        behind = [self._unread.pop(sequence) for sequence in sequences if sequence in self._unread]
        if not behind:
            return
        segments = [Segment(len(own.tokens), own.position, own.latest.slot, own.latest.pages) for own in behind]
        tokens = [token for own in behind for token in own.tokens]
        hidden = self._ops.stack([rows for own in behind for rows in own.hidden])
        del behind  # which frees the rows that were stacked
        self._reader.remember(tokens, hidden, self._state, self._ops.batch(segments))

    def forget(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._unread.pop(sequence, None)

"""A step's segments as the tables that kernels read."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol, TypeAlias

import numpy as np

from leyden.backends.base import PAGE_TOKENS, Segment
from leyden.backends.gpu import rowwise
from leyden.backends.gpu.devices.base import Pointer
from leyden.backends.gpu.layout import COUNT, FIRST_ROW, KEPT, POSITION, SEGMENT_FIELDS
from leyden.backends.gpu.store import DeviceStore, StatePart
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.sampling import Ints


class Tables(Protocol):
    """What an op needs of a step, whether it is launched now or recorded for a graph."""

    @property
    def segment_count(self) -> int: ...

    @property
    def segments(self) -> Pointer: ...

    @property
    def row_segments(self) -> Pointer:
        """Each row's segment, or -1 for a row that belongs to none."""

    def slots(self, state: StatePart) -> Pointer: ...

    def pages(self, cache: StatePart) -> Pointer: ...

    def defer(self, op: "RecurrentOp", inputs: Sequence[Rows]) -> None:
        """Keeps what is needed to run a recurrent op again for the tentative rows that are accepted."""


RecurrentOp: TypeAlias = Callable[[Sequence[Rows], Tables], Rows]


class SegmentArrays:
    """The tables in host memory. Segments need not cover all the rows."""

    def __init__(self, segments: Sequence[Segment], first_rows: Sequence[int] | None = None) -> None:
        self.listed = segments
        self.table = np.empty((len(segments), SEGMENT_FIELDS), np.int32)
        counts = self.table[:, COUNT]
        counts[:] = [segment.count for segment in segments]
        self.table[:, FIRST_ROW] = counts.cumsum() - counts if first_rows is None else first_rows
        self.table[:, POSITION] = [segment.position for segment in segments]
        self.table[:, KEPT] = [segment.count - segment.tentative for segment in segments]
        self.slot_blocks = np.array([segment.slot for segment in segments], np.int32)
        self.rows = int(counts.sum())
        self.tentative = any(segment.tentative for segment in segments)

    def row_segments(self, rows: int) -> Ints:
        counts = self.table[:, COUNT]
        owners = np.full(rows, -1, np.int32)
        gaps_before = self.table[:, FIRST_ROW] - (counts.cumsum() - counts)
        owners[np.arange(self.rows) + gaps_before.repeat(counts)] = np.arange(len(counts)).repeat(counts)
        return owners

    def slot_frames(self, store: DeviceStore, targets: Ints | None = None) -> Ints:
        """[segments, 2]: where each state is read, and where it is written. That is the same unless `targets` say."""
        blocks = np.stack([self.slot_blocks, self.slot_blocks if targets is None else targets], axis=1)
        return store.frames_of(blocks)

    def page_frames(self, store: DeviceStore, room: int) -> Ints:
        """First, in `room` entries, where each segment's list begins."""
        lengths = (self.table[:, POSITION] + self.table[:, COUNT] + PAGE_TOKENS - 1) // PAGE_TOKENS
        lists = [own.pages[:length] for own, length in zip(self.listed, lengths.tolist(), strict=True)]
        assert sum(map(len, lists)) == lengths.sum(), "a kernel would go on into another sequence's pages"
        begins = np.zeros(room, np.int32)
        begins[: len(lists)] = room + lengths.cumsum() - lengths
        return np.concatenate([begins, store.frames_of(np.concatenate(lists, dtype=np.int32))])

    def accepted(self, counts: Sequence[int], compacted: bool) -> "SegmentArrays":
        """That many of each segment's tentative rows. If `compacted`, only the tentative rows have been kept."""
        tentative = self.table[:, COUNT] - self.table[:, KEPT]
        firsts = tentative.cumsum() - tentative if compacted else self.table[:, FIRST_ROW] + self.table[:, KEPT]
        segments = [
            Segment(count, own.position + own.count - own.tentative, own.slot, own.pages)
            for own, count in zip(self.listed, counts, strict=True)
        ]
        return SegmentArrays(segments, firsts.tolist())


class Batch:
    """Its tables are uploaded when an op first wants them."""

    def __init__(self, stream: Stream, arrays: SegmentArrays, rows: int | None = None) -> None:
        self._stream = stream
        self.arrays = arrays
        self._rows = arrays.rows if rows is None else rows
        self._frame_tables: dict[DeviceStore, tuple[int, Pointer]] = {}  # with the store's generation
        self._deferred: list[tuple[RecurrentOp, list[Rows]]] = []
        self.commit: Callable[[Sequence[int]], None] | None = None  # a graph's own way, if one computed this batch

    @property
    def segment_count(self) -> int:
        return len(self.arrays.listed)

    @cached_property
    def segments(self) -> Pointer:
        return self._stream.put(self.arrays.table)

    @cached_property
    def row_segments(self) -> Pointer:
        return self._stream.put(self.arrays.row_segments(self._rows))

    def slots(self, state: StatePart) -> Pointer:
        return self._frame_table(state.store, self.arrays.slot_frames)

    def pages(self, cache: StatePart) -> Pointer:
        return self._frame_table(cache.store, lambda store: self.arrays.page_frames(store, self.segment_count))

    def _frame_table(self, store: DeviceStore, make: Callable[[DeviceStore], Ints]) -> Pointer:
        """Made again if any block has moved, as may happen while a step is paused."""
        known = self._frame_tables.get(store)
        if known is None or known[0] != store.generation:
            table = self._stream.put(make(store))
            known = self._frame_tables[store] = store.generation, table
        return known[1]

    def defer(self, op: RecurrentOp, inputs: Sequence[Rows]) -> None:
        if self.arrays.tentative:
            self._deferred.append((op, [rowwise.take(self._stream, x, self._tentative_rows) for x in inputs]))

    @cached_property
    def _tentative_rows(self) -> list[int]:
        entries = self.arrays.table[:, [FIRST_ROW, KEPT, COUNT]].tolist()
        return [row for first, kept, count in entries for row in range(first + kept, first + count)]

    def run_deferred(self, counts: Sequence[int]) -> None:
        replay = Batch(self._stream, self.arrays.accepted(counts, compacted=True), len(self._tentative_rows))
        for op, inputs in self._deferred:
            op(inputs, replay)

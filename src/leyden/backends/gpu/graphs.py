"""Small steps are recorded once for each bucket of rows, and replayed: Python could not launch them fast enough.

A graph's arguments are fixed, so all that varies lies in one table in device memory. Rows beyond the step's own
belong to no segment, and what they compute is never read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from leyden.backends.base import Layers
from leyden.backends.gpu.batch import RecurrentOp, SegmentArrays
from leyden.backends.gpu.devices.base import Buffer, Launch, Pointer
from leyden.backends.gpu.layout import SEGMENT_FIELDS, blocks_of, power_of_two
from leyden.backends.gpu.memory import Heap
from leyden.backends.gpu.store import DeviceStore, StatePart
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.sampling import Ints

MOST_GRAPH_ROWS = 256
TABLE_ENTRIES = 1 << 20  # nearly all are for pages; a step with more is launched op by op
_BUCKET_SPACING = 64  # from there on; below it each is twice the last
_ALIGNED_ENTRIES = 4


def bucket_of(rows: int) -> int:
    return min(power_of_two(rows), blocks_of(rows, _BUCKET_SPACING) * _BUCKET_SPACING)


def buckets_up_to(rows: int) -> list[int]:
    return sorted({bucket_of(count) for count in range(1, rows + 1)})


@dataclass(frozen=True)
class DeviceTokens:
    """Stands in for a step's tokens while it is recorded."""

    pointer: Pointer
    count: int


class GraphTables:
    """Stands in for a batch while it is recorded, and later fills the table in for each real one."""

    def __init__(self, table: Pointer, rows: int) -> None:
        self._table = table
        self.segment_count = rows
        sizes = {"tokens": rows, "live": 1, "segments": SEGMENT_FIELDS * rows, "owners": rows, "slots": 2 * rows}
        begins = accumulate(
            (blocks_of(size, _ALIGNED_ENTRIES) * _ALIGNED_ENTRIES for size in sizes.values()), initial=0
        )
        self._begins = dict(zip([*sizes, "pages"], begins, strict=True))
        self.tokens = DeviceTokens(table, rows)
        self.live_rows = table + self._begins["live"]
        self.segments = table + self._begins["segments"]
        self.row_segments = table + self._begins["owners"]

        self.slot_store: DeviceStore | None = None
        self.written_parts: set[int] = set()  # of a slot
        self._page_store: DeviceStore | None = None
        self.deferred: list[tuple[RecurrentOp, Sequence[Rows]]] | None = None  # None if nothing will be tentative

    def slots(self, state: StatePart) -> Pointer:
        self.slot_store = state.store
        self.written_parts.add(state.index)
        return self._table + self._begins["slots"]

    def pages(self, cache: StatePart) -> Pointer:
        self._page_store = cache.store
        return self._table + self._begins["pages"]

    def defer(self, op: RecurrentOp, inputs: Sequence[Rows]) -> None:
        if self.deferred is not None:
            self.deferred.append((op, inputs))

    def entries(
        self, arrays: SegmentArrays, tokens: Sequence[int] = (), targets: Ints | None = None, with_pages: bool = True
    ) -> Ints:
        """`targets` are blocks that the new states go to, in place of the segments' own slots."""
        fields: dict[str, Any] = {
            "tokens": tokens,
            "live": arrays.rows,
            "segments": arrays.table,
            "owners": arrays.row_segments(self.segment_count),
        }
        if self.slot_store:
            fields["slots"] = arrays.slot_frames(self.slot_store, targets)
        fixed = np.zeros(self._begins["pages"], np.int32)
        for name, field in fields.items():
            values = np.ravel(field)
            fixed[self._begins[name] :][: len(values)] = values
        if self._page_store and with_pages:
            return np.concatenate([fixed, arrays.page_frames(self._page_store, self.segment_count)])
        return fixed


@dataclass(frozen=True)
class Graph:
    tables: GraphTables
    outputs: Sequence[Rows]
    forward: Callable[[], None]
    commit: Callable[[], None] | None
    launches: Sequence[Launch]  # which keep alive whatever did not fit in the graphs' region


class Graphs:
    """All share one region, so a graph's outputs and deferred inputs last only until the next is replayed."""

    def __init__(self, stream: Stream, record: Callable[[Layers, GraphTables], Sequence[Rows]]) -> None:
        self._stream = stream
        self._record = record
        self._table = Pointer(stream.device.allocate(4 * TABLE_ENTRIES), "int32")
        self._graphs: dict[tuple[Layers, int, bool], Graph] = {}
        self.region: Buffer | None = None
        self.high_water = 0

    def graph(self, layers: Layers, rows: int, tentative: bool) -> Graph:
        key = (layers, bucket_of(rows), tentative)
        if key not in self._graphs:
            self._graphs[key] = self._make(*key)
        return self._graphs[key]

    def compile_kernels(self, layers: Layers, rows: int, scratch: Buffer) -> None:
        """For a step of that many rows that will be launched op by op. `scratch` is never touched."""
        device = self._stream.device
        with self._stream.recording(Heap(device, scratch)) as launches:
            self._record(layers, GraphTables(self._table, rows))
        for launch in launches:
            device.prepare(launch)

    def replay(self, graph: Graph, entries: Ints, drawn: Pointer | None = None) -> list[Rows]:
        """Returns copies of its outputs, padding included. `drawn` are tokens that are still on the device."""
        stream = self._stream
        stream.device.upload(self._table, entries)
        if drawn:
            stream.device.copy(drawn, graph.tables.tokens.pointer, drawn.buffer.size)
        graph.forward()
        copies = [stream.rows(output.count, output.width) for output in graph.outputs]
        for output, copy in zip(graph.outputs, copies, strict=True):
            assert output.stride == copy.stride
            stream.device.copy(output.pointer, copy.pointer, output.span_bytes)
        return copies

    def commit(self, graph: Graph, arrays: SegmentArrays, counts: Sequence[int]) -> None:
        if graph.commit:
            accepted = arrays.accepted(counts, compacted=False)
            self._stream.device.upload(self._table, graph.tables.entries(accepted, with_pages=False))
            graph.commit()

    def _make(self, layers: Layers, rows: int, tentative: bool) -> Graph:
        stream = self._stream
        heap = Heap(stream.device, self.region)
        tables = GraphTables(self._table, rows)
        tables.deferred = [] if tentative else None
        with stream.recording(heap) as forward:
            outputs = self._record(layers, tables)
        with stream.recording(heap) as commit:
            for op, inputs in tables.deferred or ():
                op(inputs, tables)
        self.high_water = max(self.high_water, heap.high_water)
        device = stream.device
        return Graph(tables, outputs, device.graph(forward), device.graph(commit) if commit else None, forward + commit)

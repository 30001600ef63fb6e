"""A step of replies that the device begins before the host has seen the tokens that it starts from.

It writes its recurrent states to spare blocks, which are swapped in if the step is adopted. Its keys and values go
beyond the end of each sequence, where a draft's do, and so harm nothing if it is dropped.
"""

from collections.abc import Sequence

import numpy as np

from leyden.backends.gpu import rowwise
from leyden.backends.gpu.batch import SegmentArrays
from leyden.backends.gpu.devices.base import Pointer
from leyden.backends.gpu.graphs import TABLE_ENTRIES, Graph, Graphs
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.gpu.tensors import Tensor


class GpuStepAhead:
    def __init__(self, stream: Stream, graph: Graph, arrays: SegmentArrays) -> None:
        self._stream = stream
        self._graph = graph
        self._arrays = arrays
        self._store = graph.tables.slot_store
        self._spares = np.array(self._store.spare_blocks[: arrays.rows] if self._store else [], np.int32)
        self._outputs: list[Rows] = []

    def begin(self, graphs: Graphs, drawn: Pointer) -> bool:
        """Returns whether there was room."""
        if self._store and 2 * self._arrays.rows > self._store.frames:
            return False
        entries = self._graph.tables.entries(self._arrays, targets=self._spares)
        if len(entries) > TABLE_ENTRIES:
            return False
        self._outputs = graphs.replay(self._graph, entries, drawn)
        return True

    def adopt(self, rows: Sequence[int]) -> list[Tensor]:
        if self._store:
            slots, spares = self._arrays.slot_blocks[list(rows)], self._spares[list(rows)]
            # The predictor keeps a part of the slot too, which this step has not written.
            frames = self._store.frames_of(np.stack([slots, spares]))
            for index in set(range(self._store.part_count)) - self._graph.tables.written_parts:
                part = self._store.part(index).frames()
                old, new = part.addresses(frames[0]), part.addresses(frames[1])
                rowwise.copy_rows(self._stream, old, new, part.width, [part.pointer.buffer])
            self._store.exchange(slots, spares)
        self.drop()
        if list(rows) == list(range(len(rows))):
            return [Tensor.of(output.rows(0, len(rows))) for output in self._outputs]
        return [Tensor.of(rowwise.take(self._stream, output, rows)) for output in self._outputs]

    def drop(self) -> None:
        if self._store:
            for block in self._spares.tolist():
                self._store.discard(block)

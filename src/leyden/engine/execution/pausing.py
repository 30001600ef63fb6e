"""A step of prompts that is computed a slice of time at a time.

On a CPU a prompt needs large steps, so that each expert gets many rows, and such a step takes many seconds. It pauses
between two blocks, or between two runs of rows within a slow one, and keeps its hidden rows until it goes on.
"""

import time

import numpy as np

from leyden.backends.base import Batch, Tensor
from leyden.backends.sampling import Ints
from leyden.engine.execution.head import score_rows
from leyden.engine.execution.pacing import Pacer
from leyden.engine.execution.rows import row_ranges, segments_within
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import Forward, SegmentResult


class PausableStep:
    def __init__(self, loaded: LoadedModel, pacer: Pacer, work: Forward) -> None:
        self._loaded = loaded
        self._pacer = pacer
        self._work = work
        self.segments = work.segments.by_sequence()
        self._positions = self._row_positions()
        self._batch: tuple[range, Batch] | None = None  # the last that was used, with its rows

        self._block = 0  # the next, or the one that is under way
        self.hidden = loaded.model.embed(work.tokens.tolist())  # that block's input; in the end, the head's
        self._outputs: list[Tensor] = []  # of the block that is under way, for its first `_rows_done` rows
        self._rows_done = 0
        self._taps: dict[int, Tensor] = {}  # by block
        self.results = {sequence: SegmentResult() for sequence in self.segments}

    @property
    def share_done(self) -> float:
        return (self._block + self._rows_done / len(self._positions)) / len(self._loaded.model.block_kinds)

    def narrow_to(self, work: Forward) -> None:
        """Drops the rows of the sequences that have left the step since it paused."""
        self._work = work
        if len(work.segments.sequences) == len(self.segments):
            return
        ops = self._loaded.ops
        ranges = row_ranges(self.segments)
        self.segments = work.segments.by_sequence()
        kept = [row for sequence in self.segments for row in ranges[sequence]]
        kept_done = [row for row in kept if row < self._rows_done]

        self.hidden = ops.take(self.hidden, kept)
        self._outputs = [ops.take(ops.stack(self._outputs), kept_done)] if kept_done else []
        self._rows_done = len(kept_done)
        self._taps = {block: ops.take(rows, kept) for block, rows in self._taps.items()}
        self.results = {sequence: self.results[sequence] for sequence in self.segments}
        self._positions = self._row_positions()
        self._batch = None
        self._end_block_if_done()

    def advance(self) -> bool:
        """Computes for about one slice. Returns whether the step is ready for its tokens to be drawn."""
        pacer = self._pacer
        kinds = self._loaded.model.block_kinds
        deadline = time.monotonic() + pacer.slice_seconds
        begun = False
        while self._block < len(kinds):
            kind = kinds[self._block]
            count = pacer.rows_at_once(kind, self._positions, self._rows_done)
            rows = range(self._rows_done, self._rows_done + count)
            positions = self._positions[rows.start : rows.stop]
            now = time.monotonic()
            if begun and now + pacer.predict(kind, positions) > deadline:
                return False
            self._run_block(rows)
            self._loaded.ops.finish()
            pacer.record(kind, positions, time.monotonic() - now)
            begun = True
        while not begun or time.monotonic() < deadline:
            if not score_rows(self._loaded, self.hidden, self._work, self.results):
                return True
            begun = True
        return False

    def give_up_taps(self) -> list[Tensor]:
        """Once it is ready: the outputs of the tapped blocks, in the drafter's order."""
        taps, self._taps = self._taps, {}
        return [taps[block] for block in self._loaded.taps]

    def _run_block(self, rows: range) -> None:
        loaded = self._loaded
        if self._batch is None or self._batch[0] != rows:
            self._batch = rows, loaded.ops.batch(segments_within(self.segments, rows))
        x = self.hidden if len(rows) == len(self._positions) else loaded.ops.take(self.hidden, rows)
        self._outputs.append(loaded.model.run_block(self._block, x, loaded.state, self._batch[1]))
        self._rows_done = rows.stop
        self._end_block_if_done()

    def _end_block_if_done(self) -> None:
        if self._rows_done < len(self._positions):
            return
        model = self._loaded.model
        self.hidden = self._outputs[0] if len(self._outputs) == 1 else self._loaded.ops.stack(self._outputs)
        if self._block in self._loaded.taps:
            self._taps[self._block] = self.hidden
        self._outputs = []
        self._rows_done = 0
        self._block += 1
        if self._block == len(model.block_kinds):
            self.hidden = model.final_norm(self.hidden)

    def _row_positions(self) -> Ints:
        runs = [np.arange(s.position, s.position + s.count, dtype=np.int32) for s in self.segments.values()]
        return np.concatenate(runs)

"""What the back ends that work in host memory share: moving values, and blocks of state."""

import mmap
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leyden.backends.base import LOGIT_ROWS, SMALL_STEP_TOKENS, Layers, Rotary, Segment
from leyden.backends.buffers import Buffers, anonymous
from leyden.backends.host_sampling import edited, likeliest
from leyden.backends.sampling import LEAST_LOGPROB, Ints, SamplingBatch, TopLogprobs
from leyden.checkpoint.formats import Floats, Weight
from leyden.errors import LeydenError

_HUGE_PAGES_FROM = 32 << 20  # a smaller block would share much of its huge pages with its neighbours
_DECODED_ROWS = 16  # at a time, since NumPy takes its temporaries from malloc, which keeps large ones


class HostStore:
    """One anonymous mapping: the system commits a block's memory when it is first written."""

    def __init__(self, blocks: int, part_bytes: Sequence[int]) -> None:
        self._size = sum(part_bytes)
        try:
            self._mapping = anonymous(max(1, blocks * self._size), huge=self._size >= _HUGE_PAGES_FROM)
        except OSError as error:
            wanted = f"{blocks * self._size >> 20:,} MiB of address space"
            raise LeydenError(f"Cannot reserve {wanted} for the model's state: {error.strerror}.") from None
        whole = np.ndarray((blocks, self._size), np.uint8, self._mapping)
        self._parts = [whole[:, begin:end] for begin, end in pairwise([0, *accumulate(part_bytes)])]

    def part(self, index: int) -> NDArray[np.uint8]:
        return self._parts[index]

    def copy(self, source: int, target: int) -> None:
        self.write(target, self.read(source))

    def read(self, block: int) -> memoryview:
        return memoryview(self._mapping)[block * self._size : (block + 1) * self._size]

    def write(self, block: int, data: memoryview) -> None:
        self.read(block)[:] = data

    def discard(self, block: int) -> None:
        begin = -(-block * self._size // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (block + 1) * self._size // mmap.PAGESIZE * mmap.PAGESIZE
        if begin < end:
            self._mapping.madvise(mmap.MADV_DONTNEED, begin, end - begin)

    def clear(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


class HostBatch:
    def __init__(self, segments: Sequence[Segment], ops: "HostOps") -> None:
        self.segments = segments
        self._ops = weakref.proxy(ops)  # which may keep this batch, in a recorded step
        self.small = sum(segment.count for segment in segments) <= SMALL_STEP_TOKENS
        self._tentative = [row for s, rows in self.spans() for row in range(rows.stop - s.tentative, rows.stop)]
        self.deferred: list[tuple[str, list[Floats], tuple[Any, ...]]] = []  # by the op's name
        self.rotations: dict[Rotary, tuple[Floats, Floats]] = {}

    def rotation(self, rotary: Rotary) -> tuple[Floats, Floats]:
        """Cosines and sines, [rows, frequencies]. The angle is a float32 product, as it was in training."""
        if rotary not in self.rotations:
            positions = [np.arange(s.position, s.position + s.count, dtype=np.float32) for s in self.segments]
            angles = np.outer(np.concatenate(positions), np.asarray(rotary.frequencies, np.float32)).astype(np.float64)
            cosines, sines = rotary.magnitude * np.cos(angles), rotary.magnitude * np.sin(angles)
            self.rotations[rotary] = cosines.astype(np.float32), sines.astype(np.float32)
        return self.rotations[rotary]

    def spans(self) -> Iterator[tuple[Segment, slice]]:
        row = 0
        for segment in self.segments:
            yield segment, slice(row, row + segment.count)
            row += segment.count

    def defer(self, op: Callable[..., object], inputs: list[Floats], *settings: Any) -> None:
        """Keeps the tentative rows of a recurrent op's inputs, to call `op(*inputs, *settings, batch)` again."""
        if self._tentative:
            kept = inputs if self.small else [self._ops.take(x, self._tentative) for x in inputs]
            self.deferred.append((op.__name__, kept, settings))

    def deferred_rows(self, indices: list[int]) -> list[int]:
        """Where some of the tentative rows lie in the inputs that were kept."""
        return [self._tentative[index] for index in indices] if self.small else indices


class HostOps(ABC):
    logit_rows = LOGIT_ROWS

    def __init__(self) -> None:
        self._buffers = Buffers()

    def _output(self, rows: int, columns: int) -> Floats:
        return self._buffers.floats(rows, columns)

    @abstractmethod
    def matrix(self, weight: Weight, exact: bool = False) -> Any: ...

    @abstractmethod
    def linear(self, x: Floats, w: Any) -> Floats: ...

    @abstractmethod
    def log_softmax(self, logits: Floats) -> Floats: ...

    @abstractmethod
    def draw(self, logits: Floats, temperature: float, top_k: int, top_p: float, key: int) -> int:
        """The last part of `sample`, for one row of logits that has been edited."""

    def sample(self, logits: Floats, settings: SamplingBatch) -> Ints:
        draws = zip(
            settings.temperature.tolist(), settings.top_k.tolist(), settings.top_p.tolist(), settings.keys.tolist(),
            strict=True,
        )  # fmt: skip
        tokens = [self.draw(edited(logits[row], settings, row), *draw) for row, draw in enumerate(draws)]
        return np.array(tokens, np.int32)

    def logprobs(self, logits: Floats, tokens: Sequence[int], count: int) -> TopLogprobs:
        count = min(count, logits.shape[1])
        rows = len(logits)
        found = TopLogprobs(
            np.empty(rows, np.float32), np.empty((rows, count), np.int32), np.empty((rows, count), np.float32)
        )
        for row, token in enumerate(tokens):
            values = np.fmax(self.log_softmax(logits[row : row + 1])[0], np.float32(LEAST_LOGPROB))
            found.chosen[row] = values[token]
            found.top_ids[row] = likeliest(values, count)
            found.top_values[row] = values[found.top_ids[row]]
        return found

    def batch(self, segments: Sequence[Segment]) -> HostBatch:
        return HostBatch(segments, self)

    def queued(self, layers: Layers, tokens: Sequence[int], batch: HostBatch) -> Sequence[Floats]:
        return layers(tokens, batch)

    def finish(self) -> None:
        return None  # each op has ended by the time that it, or `queued`, returns

    def commit(self, batch: HostBatch, counts: Sequence[int]) -> None:
        segments = []
        accepted: list[int] = []  # counted among the tentative rows
        first = 0
        for segment, count in zip(batch.segments, counts, strict=True):
            if count:
                position = segment.position + segment.count - segment.tentative
                segments.append(Segment(count, position, segment.slot, segment.pages))
                accepted += range(first, first + count)
            first += segment.tentative
        if not accepted:
            return
        replay = self.batch(segments)
        rows = batch.deferred_rows(accepted)
        for name, inputs, settings in batch.deferred:
            getattr(self, name)(*(self.take(x, rows) for x in inputs), *settings, replay)

    def constant(self, values: Floats | Sequence[float]) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def store(self, blocks: int, part_bytes: Sequence[int], frames: int | None = None) -> HostStore:
        return HostStore(blocks, part_bytes)

    def embed(self, table: Weight, ids: Sequence[int]) -> Floats:
        rows = np.asarray(ids, np.intp)
        first = table.decode(rows[:_DECODED_ROWS])
        if len(rows) <= _DECODED_ROWS:
            return first
        y = self._output(len(rows), first.shape[1])
        y[:_DECODED_ROWS] = first
        for at in range(_DECODED_ROWS, len(rows), _DECODED_ROWS):
            y[at : at + _DECODED_ROWS] = table.decode(rows[at : at + _DECODED_ROWS])
        return y

    def split(self, x: Floats, *widths: int) -> list[Floats]:
        return [x[:, begin:end] for begin, end in pairwise([0, *accumulate(widths)])]

    def join(self, *parts: Floats) -> Floats:
        return np.concatenate(parts, axis=1, out=self._output(len(parts[0]), sum(part.shape[1] for part in parts)))

    def stack(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts, out=self._output(sum(map(len, parts)), parts[0].shape[1]))

    def take(self, x: Floats, rows: Sequence[int]) -> Floats:
        y = self._output(len(rows), x.shape[1])
        if isinstance(rows, range) and rows.step == 1:
            y[:] = x[rows.start : rows.stop]
            return y
        for to, row in enumerate(rows):  # np.take would first copy all of an x whose rows lie apart
            y[to] = x[row]
        return y

    def fetch(self, x: Floats) -> Floats:
        return x

    def previous(self, x: Floats, state: NDArray[np.uint8], batch: HostBatch) -> Floats:
        batch.defer(self.previous, [x], state)
        y = self._output(*x.shape)
        y[1:] = x[:-1]
        for (segment, rows), last in zip(batch.spans(), self.last(state, batch), strict=True):
            y[rows.start] = last
            if segment.tentative < segment.count:
                state[segment.slot].view(np.float32)[:] = x[rows.stop - segment.tentative - 1]
        return y

    def last(self, state: NDArray[np.uint8], batch: HostBatch) -> Floats:
        rows: Floats = state[[segment.slot for segment in batch.segments]].view(np.float32)
        rows[[segment.position == 0 for segment in batch.segments]] = 0
        return rows

    def shortlist(self, x: Floats, w: Weight, leading: int, others: Sequence[int]) -> Floats:
        y = self._output(len(x), len(w.data))
        y.fill(-np.inf)
        listed: list[slice | NDArray[np.intp]] = [slice(leading)]
        if others:
            listed.append(np.asarray(others, np.intp))
        for rows in listed:
            y[:, rows] = self.linear(x, self.matrix(w.rows(rows), exact=True))
        return y

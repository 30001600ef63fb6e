"""Whole steps of a model: the same bits op by op or from a graph, alone or batched, drafted or run ahead."""

from collections.abc import Sequence

import numpy as np

from leyden.backends.base import PAGE_TOKENS, Batch, Segment, Tensor
from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.layout import blocks_of
from leyden.backends.sampling import SamplingBatch
from leyden.checkpoint.formats import Floats
from leyden.models.base import Model, ModelState
from leyden.selftest.results import MismatchError, expect_same


def greedy(rows: int) -> SamplingBatch:
    ones = np.ones(rows)
    return SamplingBatch(0 * ones, np.zeros(rows, np.int32), ones, 0 * ones, ones, np.zeros(rows, np.uint64))


class Sequences:
    """A model with room for so many sequences, of which number n has slot n and pages of its own."""

    def __init__(self, model: Model, ops: GpuBackend, count: int, length: int) -> None:
        self.model = model
        self.ops = ops
        self._pages_each = blocks_of(length, PAGE_TOKENS)
        pages = ops.store(count * self._pages_each, model.layout.page_parts)
        self.state = ModelState(pages, ops.store(count, model.layout.slot_parts, frames=2 * count))

    def segment(self, sequence: int, position: int, count: int, tentative: int = 0) -> Segment:
        pages = range(sequence * self._pages_each, (sequence + 1) * self._pages_each)
        return Segment(count, position, sequence, list(pages), tentative)

    def layers(self, tokens: Sequence[int], batch: Batch) -> list[Tensor]:
        return [self.model.forward(tokens, self.state, batch)]

    def eager(self, tokens: Sequence[int], *segments: Segment) -> Floats:
        (hidden,) = self.layers(tokens, self.ops.batch(segments))
        return self.ops.fetch(hidden)

    def replayed(self, tokens: Sequence[int], *segments: Segment, accepted: Sequence[int] = ()) -> Floats:
        batch = self.ops.batch(segments)
        (hidden,) = self.ops.queued(self.layers, tokens, batch)
        self.ops.commit(batch, accepted or [0] * len(segments))
        return self.ops.fetch(hidden)


def steps(model: Model, ops: GpuBackend, prompt_tokens: int, streams: int) -> None:
    rng = np.random.default_rng(0)
    length = prompt_tokens + 9
    tokens = rng.integers(0, model.vocab_size, length).tolist()
    run = Sequences(model, ops, streams + 1, length)
    whole = run.eager(tokens, run.segment(0, 0, length))

    def check(what: str, found: Floats, position: int) -> None:
        expect_same(f"{what}, against one whole prompt", found, whole[position : position + len(found)])

    cut = prompt_tokens // 3
    check("the start of a prompt", run.eager(tokens[:cut], run.segment(1, 0, cut)), 0)
    at = prompt_tokens
    check("the rest of it", run.eager(tokens[cut:at], run.segment(1, cut, at - cut)), cut)
    for position in (at, at + 1):  # the second is a graph that was recorded for another step
        check(
            "a token from a graph", run.replayed(tokens[position : position + 1], run.segment(1, position, 1)), position
        )

    at += 2
    beginners = [run.segment(sequence, 0, 1) for sequence in range(2, streams + 1)]
    batched = run.replayed([tokens[0]] * len(beginners) + [tokens[at]], *beginners, run.segment(1, at, 1))
    check(f"a token among {streams}", batched[-1:], at)
    for row in range(len(beginners)):
        check("the first token of another", batched[row : row + 1], 0)

    at += 1
    wrong = (tokens[at + 3] + 1) % model.vocab_size
    drafted = run.replayed([*tokens[at : at + 3], wrong, wrong], run.segment(1, at, 5, tentative=4), accepted=[2])
    check("drafts", drafted[:3], at)

    at += 3
    certain = np.zeros((1, model.vocab_size), np.float32)
    for position, adopted in ((at, False), (at, True), (at + 1, True)):
        certain[0] = np.arange(model.vocab_size) == (tokens[position] if adopted else wrong)
        batch = ops.batch([run.segment(1, position, 1)])
        _, ahead = ops.sample_and_go_on(ops.constant(certain), greedy(1), run.layers, batch)
        if ahead is None:
            raise MismatchError("the step ahead found no room")
        if adopted:
            check("a step ahead", ops.fetch(ahead.adopt([0])[0]), position)
        else:
            ahead.drop()
    check("a token after those", run.eager(tokens[at + 2 :], run.segment(1, at + 2, 1)), at + 2)

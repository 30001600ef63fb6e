"""Carries out plans on one model."""

import time
from collections.abc import Mapping, Sequence

from leyden.backends.base import Segment, StateStore, Tensor
from leyden.cache.blocks import DISCARD
from leyden.cache.disk import DiskStore
from leyden.engine.execution.ahead import Ahead
from leyden.engine.execution.head import draw_tokens, score_rows
from leyden.engine.execution.pacing import Pacer
from leyden.engine.execution.pausing import PausableStep
from leyden.engine.execution.predictor import PredictorRunner
from leyden.engine.execution.rows import row_ranges
from leyden.engine.execution.transfers import Transfers
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import Drafting, Forward, Plan, Result, SegmentResult, Upkeep


class Executor:
    """Between plans it holds only hidden rows: of paused steps, of a step ahead, and for the predictor."""

    def __init__(self, loaded: LoadedModel, slice_seconds: float, disk: DiskStore | None = None) -> None:
        self._loaded = loaded
        self._pacer = Pacer(slice_seconds)
        self._predictor = PredictorRunner(loaded, loaded.predictor) if loaded.predictor else None
        self._ahead = Ahead(loaded.ops)
        self._paused: dict[int, PausableStep] = {}
        self.transfers = Transfers(disk)
        # Once a plan's upkeep is done, a failure can have spoilt only the sequences in its work.
        self.upkeep_done: Plan | None = None

    def run(self, plan: Plan) -> Result:
        self._do_upkeep(plan.upkeep)
        self.upkeep_done = plan

        began = time.monotonic()
        work = plan.work
        segments: Mapping[int, SegmentResult] | None = None
        taps: dict[int, Tensor] = {}
        if isinstance(work, Drafting):
            self._ahead.drop()
            assert self._predictor
            segments = self._predictor.draft(work)
        elif work and work.pause_key is None:
            segments, taps = self._run_whole(work)
        elif work:
            self._ahead.drop()
            self._pacer.replies_wait = plan.replies_wait
            segments, taps = self._run_slice(work)
        seconds = time.monotonic() - began
        saved, restored = self.transfers.finished()
        return Result(seconds, segments, taps, saved, restored)

    def _do_upkeep(self, upkeep: Upkeep) -> None:
        self._ahead.forget(upkeep.ended)
        if self._predictor:
            self._predictor.catch_up(upkeep.catch_up)
            self._predictor.forget(upkeep.ended)
        _move_blocks(self._loaded.state.pages, upkeep.page_moves)
        _move_blocks(self._loaded.state.slots, upkeep.slot_moves)
        self.transfers.update(upkeep.transfers)
        self._paused = {key: step for key, step in self._paused.items() if key in upkeep.paused}

    def _run_whole(self, work: Forward) -> tuple[dict[int, SegmentResult], dict[int, Tensor]]:
        loaded = self._loaded
        ops = loaded.ops
        segments = work.segments.by_sequence()
        batch = ops.batch(list(segments.values()))
        layers = loaded.whole_pass(work.taps)
        outputs = self._ahead.outputs_for(layers, work, segments)
        hidden, *tapped = outputs or ops.queued(layers, work.tokens.tolist(), batch)

        results = {sequence: SegmentResult() for sequence in segments}
        while score_rows(loaded, hidden, work, results):
            pass
        sample = self._ahead.sampler(layers, segments) if work.steady else None
        draw_tokens(loaded, hidden, work, results, sample)
        accepted = [max(0, len(result.tokens) - 1) for result in results.values()]
        ops.commit(batch, accepted)
        self._show_predictor(work, segments, hidden, accepted)
        return results, dict(zip(work.taps, tapped, strict=True))

    def _run_slice(self, work: Forward) -> tuple[dict[int, SegmentResult] | None, dict[int, Tensor]]:
        assert work.pause_key is not None
        step = self._paused.pop(work.pause_key, None) or PausableStep(self._loaded, self._pacer, work)
        step.narrow_to(work)
        if not step.advance():
            self._paused[work.pause_key] = step
            return None, {}
        draw_tokens(self._loaded, step.hidden, work, step.results)
        self._show_predictor(work, step.segments, step.hidden, [0] * len(step.segments))
        return step.results, step.taps

    def _show_predictor(
        self, work: Forward, segments: Mapping[int, Segment], hidden: Tensor, accepted: Sequence[int]
    ) -> None:
        """It reads every row that is kept, and so none of the drafts that were rejected."""
        if not self._predictor:
            return
        for (sequence, rows), drafts in zip(row_ranges(segments).items(), accepted, strict=True):
            segment = segments[sequence]
            kept = range(rows.start, rows.stop - segment.tentative + drafts)
            tokens = work.tokens[kept.start : kept.stop].tolist()
            self._predictor.observe(sequence, segment, tokens, self._loaded.ops.take(hidden, kept))
        self._predictor.catch_up_if_behind(segments)


def _move_blocks(store: StateStore, moves: Sequence[tuple[int, int]]) -> None:
    for source, target in moves:
        if target == DISCARD:
            store.discard(source)
        else:
            store.copy(source, target)

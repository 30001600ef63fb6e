"""Carries out plans on one model."""

import time
from collections.abc import Mapping, Sequence

from leyden.backends.base import Segment, StateStore, Tensor
from leyden.cache.blocks import DISCARD
from leyden.cache.disk import DiskStore
from leyden.engine.execution.ahead import Ahead
from leyden.engine.execution.backlog import Backlog
from leyden.engine.execution.guessing import guess
from leyden.engine.execution.head import draw_tokens, score_rows
from leyden.engine.execution.pacing import Pacer
from leyden.engine.execution.pausing import PausableStep
from leyden.engine.execution.rows import row_ranges
from leyden.engine.execution.transfers import Transfers
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import Drafting, Forward, Plan, Result, SegmentResult, Upkeep


class Executor:
    """Between plans it holds only hidden rows: of paused steps, of a step ahead, and for the draft models."""

    def __init__(self, loaded: LoadedModel, slice_seconds: float, disk: DiskStore | None = None) -> None:
        self._loaded = loaded
        self._pacer = Pacer(slice_seconds)
        self._backlogs = {kind: Backlog(loaded, reader) for kind, reader in loaded.draft_models.items()}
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
        if isinstance(work, Drafting):
            self._ahead.drop()
            segments = self._draft(work)
        elif work:
            self._pacer.replies_wait = plan.replies_wait
            segments = self._run_whole(work) if work.pause_key is None else self._run_slice(work)
            for backlog in self._backlogs.values():  # only now, when the step's own tensors have been freed
                backlog.catch_up_if_behind(segments or ())
        seconds = time.monotonic() - began
        saved, restored = self.transfers.finished()
        return Result(seconds, segments, saved, restored)

    def share_done(self, sequence: int) -> float:
        """Of the paused step that holds it."""
        return next((step.share_done for step in self._paused.values() if sequence in step.segments), 0)

    def _do_upkeep(self, upkeep: Upkeep) -> None:
        self._ahead.forget(upkeep.ended)
        for backlog in self._backlogs.values():
            backlog.catch_up(upkeep.catch_up)
            backlog.forget(upkeep.ended)
        _move_blocks(self._loaded.state.pages, upkeep.page_moves)
        _move_blocks(self._loaded.state.slots, upkeep.slot_moves)
        self.transfers.update(upkeep.transfers)
        self._paused = {key: step for key, step in self._paused.items() if key in upkeep.paused}

    def _draft(self, work: Drafting) -> dict[int, SegmentResult]:
        sequences = work.segments.sequences.tolist()
        self._backlogs[work.model].catch_up(sequences)
        return dict(zip(sequences, map(SegmentResult, guess(self._loaded, work)), strict=True))

    def _run_whole(self, work: Forward) -> dict[int, SegmentResult]:
        loaded = self._loaded
        ops = loaded.ops
        segments = work.segments.by_sequence()
        batch = ops.batch(list(segments.values()))
        layers = loaded.whole_pass()
        tokens = work.tokens.tolist()
        hidden, *taps = self._ahead.outputs_for(layers, work, segments) or ops.queued(layers, tokens, batch)

        results = {sequence: SegmentResult() for sequence in segments}
        while score_rows(loaded, hidden, work, results):
            pass
        sample = self._ahead.sampler(layers, segments) if work.steady else None
        draw_tokens(loaded, hidden, work, results, sample)
        accepted = [max(0, len(result.tokens) - 1) for result in results.values()]
        ops.commit(batch, accepted)
        self._add_to_backlogs(work, segments, hidden, taps, accepted)
        return results

    def _run_slice(self, work: Forward) -> dict[int, SegmentResult] | None:
        assert work.pause_key is not None
        self._ahead.drop()
        step = self._paused.pop(work.pause_key, None) or PausableStep(self._loaded, self._pacer, work)
        step.narrow_to(work)
        if not step.advance():
            self._paused[work.pause_key] = step
            return None
        draw_tokens(self._loaded, step.hidden, work, step.results)
        self._add_to_backlogs(work, step.segments, step.hidden, step.give_up_taps(), [0] * len(step.segments))
        return step.results

    def _add_to_backlogs(
        self, work: Forward, segments: Mapping[int, Segment], hidden: Tensor, taps: list[Tensor],
        accepted: Sequence[int],
    ) -> None:  # fmt: skip
        """Every row that is kept, and so none of the drafts that were rejected. `taps` is emptied, to free them."""
        ops = self._loaded.ops
        read = {"mtp": hidden, "block": ops.join(*taps) if taps else None}
        taps.clear()
        for (sequence, rows), drafts in zip(row_ranges(segments).items(), accepted, strict=True):
            segment = segments[sequence]
            kept = range(rows.start, rows.stop - segment.tentative + drafts)
            for kind, backlog in self._backlogs.items():
                backlog.add(sequence, segment, work.tokens[kept.start : kept.stop].tolist(), ops.take(read[kind], kept))


def _move_blocks(store: StateStore, moves: Sequence[tuple[int, int]]) -> None:
    for source, target in moves:
        if target == DISCARD:
            store.discard(source)
        else:
            store.copy(source, target)

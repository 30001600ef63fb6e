"""The scheduler on a stand-in executor, whose model checks every state it is handed and whose clock is made up."""

import dataclasses
import itertools
import math
from collections import Counter

from leyden.cache.disk import Save
from leyden.cache.prefix import PrefixCache
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.drafting.speculation import Speculation
from leyden.engine.plan import NONE, Result, SegmentResult
from leyden.engine.scheduling.scheduler import Scheduler
from leyden.engine.scheduling.states import StateManager
from leyden.engine.scheduling.transfers import DiskSchedule
from leyden.engine.sequences import RequestSequence
from leyden.engine.types import EngineInfo, LookAhead, Request, Sampling, Totals
from tests.cache import fakes

INFO = EngineInfo("none", 1, 1 << 20, 1 << 20, 0)
REPLY_TOKEN = 7
# About those of Lightning on two cores.
STEP_SECONDS, ROW_SECONDS, SLICE_SECONDS = 0.07, 0.022, 0.45


class Simulation:
    def __init__(
        self, budget=10**9, capacity=10**8, slot_bytes=128, max_running=8, step_tokens=64, folder=None, checked=True,
        device_pages=None,
    ):  # fmt: skip
        """Unless it is `checked`, no state is computed, and pages have their real size.

        With `device_pages` it is a GPU, which holds only so many, and runs a step ahead.
        """
        self.model = fakes.Model(budget, slot_bytes, fakes.PAGE if checked else 64)
        self.model.memory = dataclasses.replace(self.model.memory, most_held_pages=device_pages or math.inf)
        self.memory, self.totals, self.checked, self.steady_steps = self.model.memory, Totals(), checked, 0
        self.cache = PrefixCache(self.memory, capacity, saving=bool(folder))
        self.disk = folder and self.model.disk(folder, limit=5000 if checked else 10**9)
        states = StateManager(self.memory, self.cache, folder and DiskSchedule(self.disk, self.memory, self.cache))
        self.scheduler = Scheduler(
            states, Speculation([], 0), self.totals, max_running, step_tokens, bool(device_pages)
        )
        self.now, self.token_times, self.transfer_is_done = 0.0, {}, lambda: True
        self._ids, self._spent, self._transferred = itertools.count(), Counter(), {}

    def add(self, tokens, reply=1, **options):
        request = Request(next(self._ids), list(tokens), Sampling(seed=0, max_tokens=reply), **options)
        sequence = RequestSequence(request, GenerationDefaults(), INFO)
        self.token_times[request.id] = []
        self.scheduler.add(sequence)
        return sequence

    def look_ahead(self, *prompts, salt=""):
        self.scheduler.look_aheads.add(LookAhead(prompts, salt))

    def cancel(self, sequence):
        self.scheduler.cancel(sequence.request.id)

    def times(self, sequence):
        return self.token_times[sequence.request.id]

    def step(self, fail=False):
        """Returns the rows of each sequence in the step, whether it ended or paused."""
        plan = self.scheduler.plan()
        upkeep, work = plan.upkeep, plan.work
        self.model.move(upkeep.page_moves, upkeep.slot_moves)
        self._transfer(upkeep.transfers)
        everyone = [*self.scheduler.admission.running, self.scheduler.look_aheads._running]
        by_number = {sequence.number: sequence for sequence in everyone if sequence}
        segments = {by_number[n]: segment for n, segment in work.segments.by_sequence().items()} if work else {}
        self._check_pages(work, segments)
        if fail:
            self._spoil(segments)
            outputs = self.scheduler.abort(None)
        else:
            outputs = self.scheduler.apply(self._run(work, segments))
        for output in outputs:
            self.token_times[output.request].append(self.now)
        assert self.memory.free >= 0
        assert self.cache.tree.used_bytes <= self.cache.capacity
        return {sequence: segment.count for sequence, segment in segments.items()}

    def finish_step(self):
        """Runs slices until one step has ended."""
        computed = self.totals.computed_tokens
        while (rows := self.step()) and self.totals.computed_tokens == computed:
            pass
        return rows

    def finish(self):
        """Returns the tokens computed on the way."""
        before = self.totals.computed_tokens
        for _ in range(20_000):
            if not self.scheduler.busy:
                return self.totals.computed_tokens - before
            self.step()
        raise AssertionError("it never ends")

    def cached(self, tokens, **options):
        sequence = self.add(tokens, **options)
        self.finish()
        return sequence.cached

    def _check_pages(self, work, segments):
        held = {page for sequence in segments for page in sequence.pages}
        assert len(held) <= self.memory.most_held_pages
        if work and work.steady:
            self.steady_steps += 1
            for sequence, segment in segments.items():  # the step ahead writes through this step's table
                following = (segment.position + 1) // self.memory.page_tokens
                assert segment.pages[following] == sequence.pages[following]

    def _transfer(self, transfers):
        self._transferred = {job: outcome for job, outcome in self._transferred.items() if job in transfers}
        for job in transfers:
            if job not in self._transferred and self.transfer_is_done():
                self._transferred[job] = self.disk.save(job) if isinstance(job, Save) else self.disk.restore(job)

    def _run(self, work, segments):
        saved = {job: outcome for job, outcome in self._transferred.items() if isinstance(job, Save)}
        restored = {job: outcome for job, outcome in self._transferred.items() if job not in saved}
        if work is None:
            return Result(saved=saved, restored=restored)
        seconds = STEP_SECONDS + ROW_SECONDS * len(work.tokens)
        if (key := work.pause_key) is not None:
            if key not in self._spent:  # the state is read and spoilt now, and is whole again only at the end
                self._spent[key] = 0
                for sequence, segment in segments.items():
                    self._compute(sequence, segment)
                    self._spent[key, sequence] = bytes(self.model.slots.read(segment.slot))
                self._spoil(segments, pages=False)
            seconds = max(0, seconds - self._spent[key])
            if seconds > SLICE_SECONDS:
                self._spent[key] += SLICE_SECONDS
                self.now += SLICE_SECONDS
                return Result(SLICE_SECONDS, saved=saved, restored=restored)
        results, row = {}, 0
        for index, (sequence, segment) in enumerate(segments.items()):
            assert segment.count > 0
            own = slice(row, row + segment.count)
            assert work.tokens[own].tolist() == sequence.tokens[segment.position : segment.position + segment.count]
            if key is None:
                self._compute(sequence, segment)
            else:
                self.model.slots.write(segment.slot, self._spent[key, sequence])
            drawn = work.draws.counts[index] if work.draws else 0
            scores = [] if work.targets is None else [target for target in work.targets[own] if target != NONE]
            results[sequence.number] = SegmentResult([REPLY_TOKEN] * drawn, scores=scores)
            row += segment.count
        self.now += seconds
        return Result(seconds, results, saved=saved, restored=restored)

    def _compute(self, sequence, segment):
        if self.checked:
            end = segment.position + segment.count
            self.model.compute(sequence.salt, sequence.tokens, segment.position, end, segment.pages, segment.slot)

    def _spoil(self, segments, pages=True):
        for segment in segments.values():
            self.model.slots.write(segment.slot, b"\xbb" * self.model.slots.size)
            for position in range(segment.position, segment.position + segment.count) if pages else ():
                self.model.pages.read(segment.pages[position // fakes.PAGE])[position % fakes.PAGE * 4] ^= 0xFF

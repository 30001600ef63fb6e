"""The step loop: plan a flat batch of tokens, run the model, sample where a sequence has caught up."""

import time
from pathlib import Path

from leyden.backends.base import PAGE_TOKENS, Backend, Segment
from leyden.cache.blocks import Blocks, Memory
from leyden.cache.disk import DiskStore
from leyden.cache.prefix import PrefixCache
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.grammars import Grammars
from leyden.engine.job import Job
from leyden.engine.loading import LoadedModel
from leyden.engine.scheduler import Scheduler, Sequence
from leyden.engine.speculation import Speculation
from leyden.engine.types import EngineOptions, Failure, Load, LookAhead, Output, Request

# What a prompt may add to a step of running replies, and a look-ahead's step: (seconds, least tokens).
# Timing decides only how tokens are grouped into steps, which never changes a result.
BESIDE_REPLIES = (0.5, 16)
LOOK_AHEAD = (0.25, 8)


class Engine:
    """For one thread at a time."""

    def __init__(self, folder: Path, options: EngineOptions, ops: Backend | None = None) -> None:
        self._defaults = GenerationDefaults.read(folder)
        self._runner = runner = LoadedModel(folder, options, ops)
        self.info = runner.info
        pages = Blocks(runner.model.layout.page_bytes, runner.state.pages)
        slots = Blocks(runner.model.layout.slot_bytes, runner.state.slots)
        self.memory = memory = Memory(pages, slots, runner.state_bytes, PAGE_TOKENS)
        disk = None
        if options.cache_dir:
            disk = DiskStore(options.cache_dir, options.cache_dir_bytes, runner.fingerprint(), memory)
        self.cache = PrefixCache(memory, runner.cache_bytes, disk)
        self._scheduler = Scheduler(memory, self.cache, options.max_num_seqs)
        self.speculation = Speculation(runner, self._scheduler, options.drafts)
        self._step_tokens = options.step_tokens
        self._jobs: dict[Sequence, Job] = {}
        self._grammars = Grammars(folder, self.info.vocab_size)
        self._seconds_a_token = 1.0
        self._computed_tokens = self._look_ahead_tokens = 0

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do: for a request, the disk or a look-ahead."""
        return bool(self._jobs or self.cache.unsaved or self._scheduler.running or self._scheduler.look_aheads)

    def load(self) -> Load:
        scheduler = self._scheduler
        running = sum(sequence in self._jobs for sequence in scheduler.running)
        return Load(
            running=running,
            looking_ahead=len(scheduler.look_aheads) + len(scheduler.running) - running,
            running_share=scheduler.held_bytes() / self.memory.budget,
            cache_bytes=self.cache.tree.used_bytes,
            preemptions=scheduler.preemptions,
            computed_tokens=self._computed_tokens,
            look_ahead_tokens=self._look_ahead_tokens,
            drafts=self.speculation.drafts,
            draft_tokens=self.speculation.draft_tokens,
            accepted_tokens=self.speculation.accepted_tokens,
            kernel_seconds=self._runner.ops.kernel_seconds(),
        )

    def submit(self, request: Request) -> None:
        self.info.check(request.prompt, request.sampling)
        job = Job(request, self._defaults, self.info, self._grammars)
        self._jobs[sequence := job.sequence] = job
        self._scheduler.add(sequence)

    def look_ahead(self, guess: LookAhead) -> None:
        self._scheduler.look_ahead(guess.salt, [p for p in guess.prompts if 0 < len(p) < self.info.max_model_len])

    def cancel(self, request: int) -> None:
        """Harmless if the request has already ended."""
        for sequence in [sequence for sequence, job in self._jobs.items() if job.id == request]:
            self._end(sequence)

    def close(self) -> None:
        """Ends all work, and saves what is not yet on disk."""
        for sequence in list(self._scheduler.running):
            self._scheduler.remove(sequence)
        while self.cache.unsaved:
            self.cache.save_some()

    def step(self) -> list[Output]:
        """One bounded piece of work. Requests come first, then saving, then looking ahead."""
        if self._jobs:
            return self._run(self._scheduler.plan(self._step_tokens, self._tokens_within(*BESIDE_REPLIES)))
        if self.cache.unsaved:
            self.cache.save_some()
        elif plan := self._scheduler.plan_look_ahead(self._tokens_within(*LOOK_AHEAD)):
            self._look_ahead_tokens += plan[0][1]
            self._run(plan)
        return []

    def warm(self) -> bool:
        """Maps a little more of the weights in, for an engine with nothing to do. Returns whether there was any."""
        return next(self._runner.warming, False)

    def _tokens_within(self, seconds: float, least: int) -> int:
        return min(self._step_tokens, max(least, int(seconds / self._seconds_a_token)))

    def _run(self, plan: list[tuple[Sequence, int]]) -> list[Output]:
        runner, jobs = self._runner, self._jobs
        replies = [jobs[sequence] for sequence, _ in plan if sequence.wanted == 1]
        drafts = self.speculation.propose(replies, alone=len(replies) == len(plan))
        began = time.monotonic()
        tokens: list[int] = []
        segments, spans, rows = [], {}, dict[Sequence, range]()
        for sequence, count in plan:
            guessed = drafts.get(sequence, [])
            segments.append(
                Segment(count + len(guessed), sequence.computed, sequence.slot, sequence.pages, len(guessed))
            )
            spans[sequence] = span = range(len(tokens), len(tokens) + count)
            if count == sequence.wanted:
                rows[sequence] = range(span[-1], span.stop + len(guessed))
            tokens += sequence.tokens[sequence.computed : sequence.computed + count] + guessed
        batch = runner.ops.batch(segments)
        hidden = runner.forward(tokens, batch)
        logits = runner.logits(hidden, [row for some in rows.values() for row in some])
        if len(tokens) >= LOOK_AHEAD[1]:
            self._seconds_a_token = max(time.monotonic() - began, 1e-6) / len(tokens)
        for sequence, span in spans.items():
            if job := jobs.get(sequence):
                job.started = job.started or began
                job.score(runner, hidden, span)

        outputs, row = dict[Sequence, list[Output]](), 0
        for sequence, some in rows.items():
            outputs[sequence] = jobs[sequence].verify(runner.ops, logits, row, drafts.get(sequence, []))
            row += len(some)
        # The last token that was drawn has not been computed; those before it were drafts.
        accepted = {sequence: len(some) - 1 for sequence, some in outputs.items()}
        runner.ops.commit(batch, [accepted.get(sequence, 0) for sequence, _ in plan])
        self.speculation.learn(accepted, time.monotonic() - began)
        kept = {sequence: range(span.start, span.stop + accepted.get(sequence, 0)) for sequence, span in spans.items()}
        self.speculation.observe(hidden, kept)
        for sequence, span in kept.items():
            self._computed_tokens += len(span)
            self._scheduler.advance(sequence, len(span))
        for sequence, (*_, last) in outputs.items():
            if isinstance(last, Failure) or last.finish:
                self._end(sequence, keep=not isinstance(last, Failure) or last.requests_fault)
        return [output for some in outputs.values() for output in some]

    def _end(self, sequence: Sequence, keep: bool = True) -> None:
        del self._jobs[sequence]
        self._scheduler.remove(sequence, keep)

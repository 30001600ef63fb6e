"""The step loop: plan a flat batch of tokens, run the model, sample where a sequence has caught up."""

from dataclasses import dataclass
from pathlib import Path

from leyden.cache.blocks import Blocks
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.runner import Runner
from leyden.engine.sampler import Sampler
from leyden.engine.scheduler import Scheduler, Sequence
from leyden.engine.types import EngineOptions, Failure, Finish, Output, Request, Token
from leyden.ops.backend import Segment, Tensor


@dataclass
class _Job:
    sequence: Sequence
    sampler: Sampler
    stop_ids: frozenset[int]


class Engine:
    """For one thread at a time."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self._defaults = GenerationDefaults.read(folder)
        self._runner = runner = Runner(folder, options)
        self.info = runner.info
        pages = Blocks(runner.model.layout.page_bytes, runner.state.pages)
        slots = Blocks(runner.model.layout.slot_bytes, runner.state.slots)
        self._scheduler = Scheduler(pages, slots, runner.state_bytes, options.max_num_seqs)
        self._step_tokens = options.step_tokens
        self._jobs: dict[int, _Job] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, request: Request) -> None:
        self.info.check(request.prompt)
        sampling, longest = request.sampling, self.info.max_model_len
        limit = min(longest, len(request.prompt) + (sampling.max_tokens or longest))
        stop_ids = frozenset() if sampling.ignore_eos else request.stop_ids | self._defaults.stop_ids
        job = _Job(Sequence(request.id, list(request.prompt), limit), Sampler(sampling, self._defaults), stop_ids)
        self._jobs[request.id] = job
        self._scheduler.add(job.sequence)

    def cancel(self, request: int) -> None:
        """Harmless if the request has already ended."""
        if job := self._jobs.pop(request, None):
            self._scheduler.remove(job.sequence)

    def step(self) -> list[Output]:
        tokens: list[int] = []
        segments, rows, sampled = [], [], []
        for sequence, count in self._scheduler.plan(self._step_tokens):
            segments.append(Segment(count, sequence.computed, sequence.slot, sequence.pages))
            tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            sequence.computed += count
            if not sequence.wanted:
                rows.append(len(tokens) - 1)
                sampled.append(self._jobs[sequence.id])
        if not tokens:
            return []
        logits = self._runner.step(tokens, segments, rows)
        return [self._sample(job, logits, row) for row, job in enumerate(sampled)]

    def _sample(self, job: _Job, logits: Tensor, row: int) -> Output:
        ops, sequence = self._runner.ops, job.sequence
        token = job.sampler.draw(ops, logits, row, len(sequence.tokens))
        if token < 0:
            self.cancel(sequence.id)
            return Failure(sequence.id, "The model's logits are not numbers; its weights may be damaged.")
        sequence.tokens.append(token)
        finish: Finish | None = None
        if token in job.stop_ids or len(sequence.tokens) == sequence.limit:
            finish = "stop" if token in job.stop_ids else "length"
            self.cancel(sequence.id)
        return Token(sequence.id, token, job.sampler.logprobs(ops, logits, row, token), finish)

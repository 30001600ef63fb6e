"""One request inside the engine: from rows of logits to its outputs."""

import time
from dataclasses import replace

from leyden.backends.base import Backend, Tensor
from leyden.cache.keys import pack
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.constraint import Constraint
from leyden.engine.grammars import Grammars
from leyden.engine.loading import LoadedModel
from leyden.engine.sampler import Sampler, logprobs_of
from leyden.engine.scheduler import Sequence
from leyden.engine.types import EngineInfo, Failure, Finish, Logprobs, Output, Request, Start, Token
from leyden.errors import RequestError

_SCORED_ROWS = 64  # at a time: each is a whole vocabulary of logits


class Job:
    def __init__(self, request: Request, defaults: GenerationDefaults, info: EngineInfo, grammars: Grammars) -> None:
        self.id, self._request, sampling = request.id, request, request.sampling
        self.sequence = Sequence(
            list(request.prompt),
            request.salt,
            request.hints,
            scored=0 if request.scored else None,
            packed=pack(request.prompt),
        )
        self.sampler = Sampler(sampling, defaults, request.prompt, request.choice)
        end_ids = frozenset(id for id in request.stop_ids | defaults.stop_ids if id < info.vocab_size)
        self.constraint = Constraint(request, end_ids, info.vocab_size, grammars)
        self._limit = min(info.max_model_len, len(request.prompt) + (sampling.max_tokens or info.max_model_len))
        self._scores: list[Logprobs] = []
        self.started: float | None = None
        self._first_token: float | None = None

    def score(self, runner: LoadedModel, hidden: Tensor, rows: range) -> None:
        """Takes the logprobs of the prompt's tokens from its rows of a step, before the sequence advances."""
        sequence, alternatives = self.sequence, self._request.sampling.logprobs or 0
        if sequence.scored is None:
            return
        last = len(sequence.tokens) - 1
        rows = rows[sequence.scored - sequence.computed : last - sequence.computed]
        for start in range(0, len(rows), _SCORED_ROWS):
            logits = runner.logits(hidden, some := rows[start : start + _SCORED_ROWS])
            for row in range(len(some)):
                token = sequence.tokens[len(self._scores) + 1]
                self._scores.append(logprobs_of(runner.ops, logits, row, token, alternatives))
        sequence.scored = None if len(self._scores) == last else len(self._scores)

    @property
    def room(self) -> int:
        """For drafts. The first token is never kept waiting for any."""
        return 0 if self._first_token is None else self._limit - len(self.sequence.tokens) - 1

    def verify(self, ops: Backend, logits: Tensor, row: int, drafts: list[int]) -> list[Output]:
        """Draws from `row` on, just as single steps would, for as long as the tokens are the drafts."""
        outputs: list[Output] = []
        for n, draft in enumerate([*drafts, None]):
            output = self._next(ops, logits, row + n)
            if isinstance(output, Failure) or draft is None:
                return [*outputs, output]
            if output.id != draft:
                return [*outputs, replace(output, rejected=len(drafts) - n)]
            outputs.append(replace(output, drafted=True))
            if output.finish:
                break
        return outputs

    def _next(self, ops: Backend, logits: Tensor, row: int) -> Output:
        """Draws a token and appends it to the sequence."""
        sequence, sampling = self.sequence, self._request.sampling
        try:
            token = self.sampler.draw(ops, logits, row, len(sequence.tokens), self.constraint.allowed())
        except RequestError as error:
            return Failure(self.id, str(error), requests_fault=True)
        if token < 0:
            return Failure(self.id, "The model's logits are not numbers; its weights may be damaged.")
        token = self.constraint.accept(token)
        self.sampler.accept(token)
        sequence.tokens.append(token)

        now, start = time.monotonic(), None
        if self._first_token is None:
            self._first_token, started = now, self.started or now
            queued = started - self._request.arrived
            start = Start(sequence.cached or 0, sequence.miss, queued, now - started, self._scores)
        finish: Finish | None = "length" if len(sequence.tokens) == self._limit else None
        finish = "stop" if token in self.constraint.stop_ids else finish
        logprobs = None if sampling.logprobs is None else logprobs_of(ops, logits, row, token, sampling.logprobs)
        named = finish == "stop" and token in sampling.stop_token_ids
        return Token(self.id, token, logprobs, finish, start, now - self._first_token, named)

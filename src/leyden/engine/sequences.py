"""The runs of tokens that the engine computes: a request's prompt with its reply, or a look-ahead."""

import itertools
import time
from collections.abc import Collection
from concurrent.futures import Future
from functools import cached_property

from llguidance import LLMatcher

from leyden.cache.keys import length_of, pack
from leyden.cache.matching import Miss, Query
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.sampling.constraint import Constraint
from leyden.engine.sampling.sampler import Sampler
from leyden.engine.types import EngineInfo, Finish, Logprobs, Request, Start, Token

_numbers = itertools.count()


class TokenSequence:
    """There are no prefill and decode phases, only tokens computed and tokens wanted."""

    def __init__(self, tokens: Collection[int], salt: str) -> None:
        self.number = next(_numbers)  # in order of arrival
        self.tokens = list(tokens)
        self.salt = salt
        self._key = b""

        # While it is running:
        self.computed = 0
        self.slot = -1
        self.pages: list[int] = []
        self.snapshots: set[int] = set()  # the positions at which its state is to be kept
        self.last_snapshot = 0  # where it last was kept, or resumed
        self.restoring = False  # the disk is writing into its state
        self.step_end: int | None = None  # while a paused step holds it: where that step will leave it

    @property
    def wanted(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def key(self) -> bytes:
        if length_of(self._key) < len(self.tokens):
            self._key += pack(self.tokens[length_of(self._key) :])
        return self._key

    def query(self) -> Query:
        return Query(self.salt, self.key, limit=len(self.tokens), owner=self.number)


class LookAheadSequence(TokenSequence):
    """The likely start of a conversation's next prompt. Nothing is drawn from it: it ends when it is all computed."""

    def __init__(self, tokens: Collection[int], salt: str, alternatives: Collection[bytes]) -> None:
        super().__init__(tokens, salt)
        self.alternatives = alternatives  # the keys of all the guesses for that prompt, its own included


class RequestSequence(TokenSequence):
    """A prompt and its reply so far. All of it follows from the request and the tokens that were given out."""

    def __init__(
        self,
        request: Request,
        defaults: GenerationDefaults,
        info: EngineInfo,
        grammar: Future[LLMatcher] | None = None,
        given: Collection[Token] = (),
    ) -> None:
        super().__init__(request.prompt, request.salt)
        self.request = request
        self.prompt_length = len(request.prompt)
        self.group = request.id if request.group is None else request.group
        self._defaults = defaults
        self._vocab_size = info.vocab_size
        self._grammar = grammar
        most_tokens = request.sampling.max_tokens or info.max_model_len
        self._longest = min(info.max_model_len, self.prompt_length + most_tokens)

        self.leader: tuple[RequestSequence, int] | None = None  # another's progress that it would otherwise repeat
        self.suspect = False  # it was in a step that failed, and so runs alone until it has shown that it can
        self.cached: int | None = None  # where it first started
        self.miss: Miss | None = None
        self.scores: list[Logprobs] = []  # of its prompt, from the second token on
        self.started: float | None = None
        self._first_token: float | None = None

        for token in given:
            self.tokens.append(token.id)
            self._first_token = time.monotonic() - token.decode_seconds

    @property
    def ready(self) -> bool:
        """Whether its grammar has been compiled."""
        return self._grammar is None or self._grammar.done()

    @cached_property
    def sampler(self) -> Sampler:
        request = self.request
        sampler = Sampler(request.sampling, self._defaults, request.prompt, request.choice)
        for token in self.tokens[self.prompt_length :]:
            sampler.accept(token)
        return sampler

    @cached_property
    def constraint(self) -> Constraint:
        """For a sequence that is ready."""
        ends = end_ids(self.request.stop_ids, self._defaults, self._vocab_size)
        compiled = self._grammar.result() if self._grammar else None
        constraint = Constraint(self.request, ends, self._vocab_size, compiled)
        for token in self.tokens[self.prompt_length :]:
            constraint.accept(token)
        return constraint

    @property
    def scoring(self) -> bool:
        """Whether some of its prompt's logprobs are still to be taken."""
        return self.request.scored and self._first_token is None and len(self.scores) < self.prompt_length - 1

    @property
    def room_for_drafts(self) -> int:
        """The first token is never kept waiting for any."""
        return 0 if self._first_token is None else self._longest - len(self.tokens) - 1

    def query(self) -> Query:
        """Its last token is always computed, for its logits; and so is every token that is still to be scored."""
        limit = len(self.scores) if self.scoring else len(self.tokens) - 1
        return Query(self.salt, self.key, limit, self.request.boundaries, self.number)

    def append(self, token: int, logprobs: Logprobs | None, drafted: bool = False, rejected: int = 0) -> Token:
        self.sampler.accept(token)
        self.constraint.accept(token)
        self.tokens.append(token)
        self.suspect = False

        now = time.monotonic()
        start = None
        if self._first_token is None:
            self._first_token = now
            started = self.started or now
            start = Start(self.cached or 0, self.miss, started - self.request.arrived, now - started, self.scores)
        finish: Finish | None = None
        if token in self.constraint.stop_ids:
            finish = "stop"
        elif len(self.tokens) == self._longest:
            finish = "length"
        named_stop = token in self.request.sampling.stop_token_ids
        seconds = now - self._first_token
        return Token(self.request.id, token, logprobs, finish, start, seconds, named_stop, drafted, rejected)


def end_ids(stop_ids: frozenset[int], defaults: GenerationDefaults, vocab_size: int) -> frozenset[int]:
    """The tokens with which the model ends a reply: the template's and the checkpoint's."""
    return frozenset(token for token in stop_ids | defaults.stop_ids if token < vocab_size)

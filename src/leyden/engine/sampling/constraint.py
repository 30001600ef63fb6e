"""Which tokens a reply may have next: its thinking's budget, then its grammar, and its least length throughout."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np
from llguidance import LLMatcher

from leyden.backends.sampling import Mask
from leyden.engine.types import Request
from leyden.errors import RequestError


@dataclass(frozen=True, slots=True)
class Rule:
    """For one token."""

    mask: Mask | None = None  # None allows all
    substitute: int | None = None  # is written in place of
    replaced: frozenset[int] = frozenset()  # these; or if there are none, of any token

    def allows(self, token: int) -> bool:
        """Whether that token can be the one that is written."""
        if token == self.substitute:
            return True
        if self.substitute is not None and (not self.replaced or token in self.replaced):
            return False
        return self.mask is None or bool(self.mask[token // 8] >> token % 8 & 1)


class Constraint:
    """`compiled` is the request's grammar at its start. Replies share it, so it is only ever copied."""

    def __init__(self, request: Request, end_ids: frozenset[int], vocab_size: int, compiled: LLMatcher | None) -> None:
        sampling = request.sampling
        self._min_tokens = sampling.min_tokens
        self._thinking_budget = sampling.thinking_token_budget
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        # A grammar that is complete admits nothing but an end.
        ends_count = compiled is not None or not sampling.ignore_eos
        self.stop_ids = frozenset(sampling.stop_token_ids) | (end_ids if ends_count else frozenset())

        self._thinking_end = request.thinking_end  # None once the thinking is closed
        self._written = 0
        self._compiled = compiled
        self._matcher = compiled.deep_copy() if compiled else None
        self._matched: list[int] = []  # what the matcher has been given
        self._forced: deque[int] = deque()
        self._takes_drafts = True

    def accept(self, token: int) -> None:
        if self._thinking_end is None and self._matcher:
            self._matcher.consume_token(token)
            self._matched.append(token)
            if self._forced and self._forced.popleft() != token:
                self._forced.clear()
        elif token == self._thinking_end:
            self._thinking_end = None
        self._written += 1

    def forced(self, most: int) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        if not self._forced and self._matcher and self._thinking_end is None:
            self._forced.extend(self._matcher.compute_ff_tokens())  # all of them, which may take a while
        return self._before_an_end(list(islice(self._forced, most)))

    def plausible(self, drafts: Sequence[int]) -> list[int]:
        """Those at the start that are worth a row: the reply could have them, and go on."""
        drafts = self._before_an_end(drafts)
        if not self._matcher:
            return drafts
        if self._thinking_end is None:
            thinking = 0
        elif self._thinking_end in drafts:
            thinking = drafts.index(self._thinking_end) + 1
        else:
            return drafts
        return drafts[: thinking + self._matcher.validate_tokens(drafts[thinking:])]

    def rules(self, drafts: Sequence[int], deadline: float) -> list[Rule]:
        """For the next token, and for the one after each of the first drafts. It changes nothing.

        The list ends early at a draft that cannot be written, or when a grammar's masks take until the deadline.
        """
        rules = [self._rule()]
        if not drafts or not self._takes_drafts:
            return rules
        thinking_end, written, matched = self._thinking_end, self._written, len(self._matched)
        forced, self._forced = self._forced, deque()
        try:
            for draft in drafts:
                if not rules[-1].allows(draft) or (self._matcher and time.monotonic() > deadline):
                    break
                self.accept(draft)
                rules.append(self._rule())
        except RequestError:  # it is the request's fault only if the reply really comes this way
            pass
        self._thinking_end, self._written, self._forced = thinking_end, written, forced
        self._rewind(matched)
        return rules

    def _rewind(self, matched: int) -> None:
        extra = len(self._matched) - matched
        del self._matched[matched:]
        if self._compiled and self._matcher and (self._matcher.is_error() or not self._matcher.rollback(extra)):
            # Some grammars cannot be rolled back, and starting afresh takes too long to do in every step.
            self._takes_drafts = False
            self._matcher = self._compiled.deep_copy()
            self._matcher.consume_tokens(self._matched)

    def _before_an_end(self, drafts: Sequence[int]) -> list[int]:
        return list(takewhile(lambda token: token >= 0 and token not in self.stop_ids, drafts))

    def _rule(self) -> Rule:
        mask = self._mask()
        if self._thinking_end is None:
            return Rule(mask)
        if self._thinking_budget is not None and self._written >= self._thinking_budget:
            return Rule(mask, self._thinking_end)
        if self._matcher:  # an end token only ends the thinking, so that an answer still follows
            return Rule(mask, self._thinking_end, self._end_ids)
        return Rule(mask)

    def _mask(self) -> Mask | None:
        mask = None
        if self._matcher and self._thinking_end is None:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if error := self._matcher.get_error():
                raise RequestError(f"The grammar could not be followed: {error.splitlines()[0][:300].rstrip('.')}.")
        if self._written >= self._min_tokens:
            return mask
        if mask is None:
            going_on = np.ones(self._vocab_size, np.uint8)
        else:
            going_on = np.unpackbits(mask, count=self._vocab_size, bitorder="little")
        going_on[list(self.stop_ids)] = 0
        return np.packbits(going_on, bitorder="little") if going_on.any() else mask

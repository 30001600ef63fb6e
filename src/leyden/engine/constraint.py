"""Which tokens a reply may have next: its thinking's budget, then its grammar, and its least length throughout."""

from itertools import takewhile

import numpy as np

from leyden.engine.grammars import Grammars
from leyden.engine.sampler import Mask
from leyden.engine.types import Request
from leyden.errors import RequestError


class Constraint:
    def __init__(self, request: Request, end_ids: frozenset[int], vocab_size: int, grammars: Grammars) -> None:
        self._sampling, self._vocab_size = request.sampling, vocab_size
        self._thinking_end = request.thinking_end  # None once the thinking is closed
        self._end_ids, self._written = end_ids, 0
        self._grammar = request.grammar
        self._matcher = grammars.matcher(request.grammar, end_ids) if request.grammar and end_ids else None
        # A grammar that is complete admits nothing but an end.
        ignored = self._sampling.ignore_eos and not request.grammar
        self.stop_ids = frozenset(self._sampling.stop_token_ids).union(() if ignored else end_ids)

    def allowed(self) -> Mask | None:
        """None for all."""
        mask = None
        if self._thinking_end is None and self._grammar:
            if not self._matcher:
                raise RequestError("This model has no end token, with which a structured answer could finish.")
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if error := self._matcher.get_error():
                raise RequestError(f"The grammar could not be followed: {error.splitlines()[0][:300].rstrip('.')}.")
            mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self._written < self._sampling.min_tokens:
            longer = np.ones(self._vocab_size, np.bool_) if mask is None else mask.copy()
            longer[list(self.stop_ids)] = False
            mask = longer if longer.any() else mask
        return mask

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens() if self._matcher and self._thinking_end is None else []

    def plausible(self, drafts: list[int]) -> list[int]:
        """Those at the start that are worth a row: the reply could have them, and go on."""
        drafts, free = list(takewhile(lambda token: token >= 0 and token not in self.stop_ids, drafts)), 0
        if self._thinking_end is not None:
            free = drafts.index(self._thinking_end) + 1 if self._thinking_end in drafts else len(drafts)
        return drafts[: free + self._matcher.validate_tokens(drafts[free:])] if self._matcher else drafts

    def accept(self, token: int) -> int:
        """The token that is written, given the one that was drawn."""
        if self._thinking_end is not None:
            budget = self._sampling.thinking_token_budget
            if (budget is not None and self._written >= budget) or (self._grammar and token in self._end_ids):
                token = self._thinking_end  # so that an answer still follows
            if token == self._thinking_end:
                self._thinking_end = None
        elif self._matcher:
            self._matcher.consume_token(token)
        self._written += 1
        return token

"""How the machine's time is shared: among steps of prompts, and between those and the steps of replies.

Timing decides only how tokens are grouped into steps and in what order those run, which never changes a result.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from leyden.engine.plan import Forward
from leyden.engine.sequences import RequestSequence

Chunks: TypeAlias = dict[RequestSequence, int]  # how many rows each sequence has in a step

REPLIES_SHARE = 1 / 3  # of the time, while there are prompts to compute too
LONGEST_REPLY_WAIT = 0.15  # seconds: once replies have waited this long, they run at the next pause
OLDEST_SHARE = 1 / 4  # of the prompts' time, however many shorter ones come
_OLDEST_PATIENCE = 1.0  # seconds, so that one short prompt need not share at all
_SHORTER_BY = 4  # a prompt overtakes a step that would keep it waiting this many times its own length
_SIMILAR_WITHIN = 8  # prompts share a step unless one is this many times as long as another, which would wait for it
_SHORT_TOKENS = 32  # all prompts up to this length count as equally short
_keys = itertools.count()


@dataclass(eq=False)
class PromptStep:
    """A step of prompts, from when it is first planned until its last slice has run."""

    chunks: Chunks
    key: int = field(default_factory=lambda: next(_keys))
    work: Forward | None = None  # kept for its later slices, for as long as its sequences are the same
    seconds: float = 0.0

    @property
    def rows(self) -> int:
        return sum(self.chunks.values())

    @property
    def length(self) -> int:
        """The tokens to be computed before any of its prompts is done."""
        return max(self.rows, min(sequence.wanted for sequence in self.chunks))


def longest_companion(tokens: int) -> int:
    """The longest prompt that may share a step with one of that length."""
    return _SIMILAR_WITHIN * max(tokens, _SHORT_TOKENS)


def isolated(chunks: Chunks) -> Chunks:
    """A sequence under suspicion gets a step of its own, so that it alone fails if it is to blame."""
    suspect = next((sequence for sequence in chunks if sequence.suspect), None)
    return chunks if suspect is None else {suspect: chunks[suspect]}


class Turns:
    def __init__(self, step_tokens: int, rows_to_next_stop: Callable[[RequestSequence], int]) -> None:
        self._step_tokens = step_tokens
        self._rows_to_next_stop = rows_to_next_stop
        self.prompt_steps: list[PromptStep] = []
        self._owed_to_replies = 0.0  # seconds
        self._owed_to_oldest = 0.0
        self._oldest: RequestSequence | None = None

    @property
    def replies_are_due(self) -> bool:
        return self._owed_to_replies >= 0

    def chunks(self, prompts: Sequence[RequestSequence], most_rows: int | None = None) -> Chunks:
        """A step for the first of these prompts, filled up with others of about its length, shortest first."""
        left = min(self._step_tokens, most_rows or self._step_tokens)
        first, *others = prompts
        longest = longest_companion(first.wanted)
        chunks = {}
        for sequence in [first, *sorted(others, key=lambda sequence: sequence.wanted)]:
            if left and sequence.wanted <= longest:
                chunks[sequence] = min(left, self._rows_to_next_stop(sequence))
                left -= chunks[sequence]
        return isolated(chunks)

    def next_prompt_step(self, prompts: Sequence[RequestSequence]) -> PromptStep:
        """A paused one, or a new one for some of these prompts, which are in none. The shortest work goes first."""
        oldest = self._oldest = min([*prompts, *self._paused_prompts()], key=lambda sequence: sequence.number)
        if self._owed_to_oldest > OLDEST_SHARE * _OLDEST_PATIENCE:
            own = next((step for step in self.prompt_steps if oldest in step.chunks), None)
            return own or self._open(self.chunks([oldest]))

        shortest_first = sorted(prompts, key=lambda sequence: sequence.wanted)
        paused = min(self.prompt_steps, key=lambda step: step.length, default=None)
        if paused is None:
            return self._open(self.chunks(shortest_first))
        most_rows = paused.length // _SHORTER_BY
        overtaking = [sequence for sequence in shortest_first if sequence.wanted <= most_rows]
        return self._open(self.chunks(overtaking, most_rows)) if overtaking else paused

    def drop_departed(self) -> None:
        """Takes the sequences that have given up their state out of the paused steps."""
        for step in self.prompt_steps:
            staying = {sequence: rows for sequence, rows in step.chunks.items() if sequence.step_end is not None}
            if len(staying) < len(step.chunks):
                step.chunks = staying
                step.work = None
        self.prompt_steps = [step for step in self.prompt_steps if step.chunks]

    # Each side earns its share of every second that passes, and pays for the whole of each second that it uses.

    def charge_replies(self, seconds: float) -> None:
        owed = self._owed_to_replies + REPLIES_SHARE * seconds - seconds
        self._owed_to_replies = max(owed, -REPLIES_SHARE * LONGEST_REPLY_WAIT)

    def charge_prompts(self, step: PromptStep, seconds: float) -> None:
        step.seconds += seconds
        # What replies did not use is not saved up: it would later hold the prompts back for as long.
        self._owed_to_replies = min(0.0, self._owed_to_replies) + REPLIES_SHARE * seconds
        self._owed_to_oldest += OLDEST_SHARE * seconds
        if self._oldest in step.chunks:
            self._owed_to_oldest = max(0.0, self._owed_to_oldest - seconds)

    def _open(self, chunks: Chunks) -> PromptStep:
        self.prompt_steps.append(PromptStep(chunks))
        return self.prompt_steps[-1]

    def _paused_prompts(self) -> list[RequestSequence]:
        return [sequence for step in self.prompt_steps for sequence in step.chunks]

"""Keeps a device busy while the host prepares the next step of replies, by guessing what that step will be.

The guess is that every reply goes on from the token that it has just drawn. It is used only for the segments of a
plan that are exactly as guessed, so it changes when a result is computed, and never what it is.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from leyden.backends.base import PAGE_TOKENS, Backend, Layers, RunsAhead, Segment, StepAhead, Tensor
from leyden.backends.sampling import Ints, SamplingBatch
from leyden.engine.plan import Forward


@dataclass(frozen=True)
class _GuessedRow:
    row: int
    token: int
    segment: Segment


@dataclass
class _Guess:
    layers: Layers
    step: StepAhead
    rows: dict[int, _GuessedRow]  # by sequence


def _used(segment: Segment) -> Segment:
    """Without the pages that pad its table."""
    return replace(segment, pages=segment.pages[: segment.position // PAGE_TOKENS + 1])


class Ahead:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._guess: _Guess | None = None

    def sampler(
        self, layers: Layers, segments: Mapping[int, Segment]
    ) -> Callable[[Tensor, SamplingBatch], Ints] | None:
        """For a steady step: a way to sample that also begins the next, if all its rows are sampled at once."""
        ops = self._ops
        if len(segments) > ops.logit_rows or not isinstance(ops, RunsAhead):
            return None
        following = {sequence: _used(replace(own, position=own.position + 1)) for sequence, own in segments.items()}

        def sample(logits: Tensor, settings: SamplingBatch) -> Ints:
            drawn, step = ops.sample_and_go_on(logits, settings, layers, ops.batch(list(following.values())))
            if step:
                rows = map(_GuessedRow, range(len(drawn)), drawn.tolist(), following.values())
                self._guess = _Guess(layers, step, dict(zip(following, rows, strict=True)))
            return drawn

        return sample

    def outputs_for(self, layers: Layers, work: Forward, segments: Mapping[int, Segment]) -> Sequence[Tensor] | None:
        """If all of this step was guessed, it is done, state included."""
        guess, self._guess = self._guess, None
        if guess is None:
            return None
        rows = []
        for (sequence, segment), token in zip(segments.items(), work.tokens.tolist(), strict=False):
            guessed = guess.rows.get(sequence)
            if layers != guess.layers or not guessed or (guessed.token, guessed.segment) != (token, _used(segment)):
                guess.step.drop()
                return None
            rows.append(guessed.row)
        return guess.step.adopt(rows)

    def forget(self, sequences: Iterable[int]) -> None:
        """They have given up their state. One that comes back may have the same numbers for other memory."""
        if self._guess:
            for sequence in sequences:
                self._guess.rows.pop(sequence, None)

    def drop(self) -> None:
        guess, self._guess = self._guess, None
        if guess:
            guess.step.drop()

"""From hidden rows to tokens and logprobs. A row of logits is as long as the vocabulary, so few exist at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from leyden.backends.base import Backend, Tensor
from leyden.backends.sampling import Ints, SamplingBatch
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import NONE, Draws, Forward, SegmentResult
from leyden.engine.types import Logprobs


class _Row(NamedTuple):
    row: int  # in the step
    result: SegmentResult  # of its segment
    alternatives: int
    draft: int = NONE  # the token that follows it in its segment


def _segments(work: Forward, results: Mapping[int, SegmentResult]) -> Iterator[tuple[range, SegmentResult, int]]:
    """Each segment's rows, its result so far, and how many alternatives it wants."""
    start = 0
    for index, (count, result) in enumerate(zip(work.segments.counts.tolist(), results.values(), strict=True)):
        alternatives = NONE if work.alternatives is None else int(work.alternatives[index])
        yield range(start, start + count), result, alternatives
        start += count


def score_rows(loaded: LoadedModel, hidden: Tensor, work: Forward, results: Mapping[int, SegmentResult]) -> bool:
    """Adds the logprobs of the next few targets to the results. Returns whether there were any left."""
    targets = work.targets
    if targets is None:
        return False
    unscored = (
        _Row(rows.start + int(offset), result, alternatives)
        for rows, result, alternatives in _segments(work, results)
        for offset in np.flatnonzero(targets[rows.start : rows.stop] != NONE)[len(result.scores) :]
    )
    chunk = list(islice(unscored, loaded.ops.logit_rows))
    if not chunk:
        return False
    rows = [entry.row for entry in chunk]
    found = _logprobs(loaded.ops, loaded.logits(hidden, rows), targets[rows].tolist(), chunk)
    for entry, logprobs in zip(chunk, found, strict=True):
        entry.result.scores.append(logprobs)
    return True


def draw_tokens(
    loaded: LoadedModel, hidden: Tensor, work: Forward, results: Mapping[int, SegmentResult],
    sample: Callable[[Tensor, SamplingBatch], Ints] | None = None,
) -> None:  # fmt: skip
    """Draws for each segment just as single steps would, for as long as the tokens are its drafts."""
    sample = sample or loaded.ops.sample
    draws = work.draws
    if draws is None:
        return
    entries = []
    for (rows, result, alternatives), count in zip(_segments(work, results), draws.counts.tolist(), strict=True):
        for row in range(rows.stop - count, rows.stop):
            draft = int(work.tokens[row + 1]) if row + 1 < rows.stop else NONE
            entries.append(_Row(row, result, alternatives, draft))

    rejected: SegmentResult | None = None  # the segment whose remaining rows followed a wrong draft
    for first in range(0, len(entries), loaded.ops.logit_rows):
        chunk = entries[first : first + loaded.ops.logit_rows]
        logits = loaded.logits(hidden, [entry.row for entry in chunk])
        settings = (
            draws.settings if len(chunk) == len(entries) else draws.settings.select(slice(first, first + len(chunk)))
        )
        reported: dict[int, int] = {}  # the rows of this chunk whose logprobs are wanted, and their tokens
        for index, drawn in enumerate(sample(logits, settings).tolist()):
            entry = chunk[index]
            if entry.result is rejected:
                continue
            token = _written(draws, first + index, drawn)
            entry.result.tokens.append(token)
            if token != entry.draft:
                rejected = entry.result
            if entry.alternatives != NONE and token != NONE:
                reported[index] = token
        if reported:
            wanted = [chunk[index] for index in reported]
            if len(wanted) < len(chunk):
                logits = loaded.ops.take(logits, list(reported))
            found = _logprobs(loaded.ops, logits, list(reported.values()), wanted)
            for entry, logprobs in zip(wanted, found, strict=True):
                entry.result.logprobs.append(logprobs)


def _written(draws: Draws, row: int, drawn: int) -> int:
    substitute = int(draws.substitutes[row])
    if substitute == NONE or drawn == NONE:
        return drawn
    replaced = draws.replaced[row] if draws.replaced else ()
    return substitute if not len(replaced) or drawn in replaced else drawn


def _logprobs(ops: Backend, logits: Tensor, tokens: Sequence[int], entries: Sequence[_Row]) -> list[Logprobs]:
    found = ops.logprobs(logits, tokens, max(entry.alternatives for entry in entries))
    rows = zip(entries, found.chosen.tolist(), found.top_ids.tolist(), found.top_values.tolist(), strict=True)
    return [
        Logprobs(chosen, tuple(zip(ids, values, strict=True))[: entry.alternatives])
        for entry, chosen, ids, values in rows
    ]

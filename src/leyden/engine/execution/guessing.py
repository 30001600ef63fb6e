"""Runs the draft models, for sequences whose rows they have all read. Each segment gets a list of guesses."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from leyden.backends.base import Segment
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import NONE, Drafting


def guess(loaded: LoadedModel, work: Drafting) -> list[list[int]]:
    segments = list(work.segments.by_sequence().values())
    if work.model == "block":
        return _guess_blocks(loaded, work, segments)
    guesses = []
    at_once = loaded.ops.logit_rows
    for first in range(0, len(segments), at_once):
        guesses += _guess_in_turn(loaded, work, segments, range(first, min(first + at_once, len(segments))))
    return guesses


def _guess_in_turn(loaded: LoadedModel, work: Drafting, segments: Sequence[Segment], group: range) -> list[list[int]]:
    """The MTP goes on from its own guesses, one depth at a time, for the segments in `group`."""
    ops, predictor = loaded.ops, loaded.predictor
    assert predictor
    first_setting = [0, *accumulate(segment.count for segment in segments)]
    recent = work.recent.tolist()
    chains = {index: [int(work.last_tokens[index])] for index in group}
    active = list(group)
    hidden = None
    depth = 0
    while active:
        places = [Segment(1, segments[i].position + depth, segments[i].slot, segments[i].pages) for i in active]
        tokens = [chains[index][-1] for index in active]
        hidden = predictor.forward(tokens, hidden, loaded.state, ops.batch(places))
        settings = work.settings.select([first_setting[index] + depth for index in active])
        drawn = ops.sample(predictor.logits(hidden, recent), settings).tolist()
        depth += 1

        going_on = []
        for row, (index, token) in enumerate(zip(active, drawn, strict=True)):
            chains[index].append(token)
            if token != NONE and depth < segments[index].count:
                going_on.append(row)
        active = [active[row] for row in going_on]
        hidden = ops.take(hidden, going_on)
    return [chain[1:] for chain in chains.values()]


class _Draft(NamedTuple):
    depth: int
    segment: int
    row: int  # of the pass
    setting: int  # its row among the settings


def _guess_blocks(loaded: LoadedModel, work: Drafting, segments: Sequence[Segment]) -> list[list[int]]:
    """One pass for all. Only a Markov head then needs the drafts to be drawn a depth at a time."""
    ops, drafter = loaded.ops, loaded.block_drafter
    assert drafter
    chains = [[anchor] for anchor in work.last_tokens.tolist()]
    tokens: list[int] = []
    places = []
    drafts: list[_Draft] = []
    for index, segment in enumerate(segments):
        block = drafter.block(chains[index][0], segment.count)
        places.append(Segment(len(block), segment.position, segment.slot, segment.pages))
        tokens += block
        for depth, row in enumerate(range(len(tokens) - segment.count, len(tokens))):
            drafts.append(_Draft(depth, index, row, setting=len(drafts)))
    (hidden,) = ops.queued(loaded.block_pass(), tokens, ops.batch(places))

    shortlist = drafter.shortlist(work.recent.tolist())
    drafts.sort()
    for first in range(0, len(drafts), ops.logit_rows):
        chunk = drafts[first : first + ops.logit_rows]
        logits = drafter.logits(ops.take(hidden, [draft.row for draft in chunk]), shortlist)
        done = 0
        for _, run in groupby(chunk, key=lambda draft: draft.depth if drafter.markov else 0):
            together = list(run)
            own = logits
            if drafter.markov:
                previous = [max(chains[draft.segment][-1], 0) for draft in together]  # what follows NONE is not used
                own = drafter.markov(ops.take(logits, range(done, done + len(together))), previous, shortlist)
            drawn = ops.sample(own, work.settings.select([draft.setting for draft in together])).tolist()
            for draft, token in zip(together, drawn, strict=True):
                chains[draft.segment].append(token)
            done += len(together)
    return [chain[1:] for chain in chains]

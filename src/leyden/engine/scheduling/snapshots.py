"""Where in a sequence its state is kept, and for whom."""

from leyden.cache.keys import ID_BYTES
from leyden.cache.matching import BLOCK_TOKENS, WORTHWHILE, guard_after, round_down
from leyden.engine.sequences import RequestSequence, TokenSequence

SPARSE_TOKENS = 2048  # between snapshots in a long prompt


def snapshot_positions(sequence: TokenSequence, known: int, recurrent: bool) -> set[int]:
    """For a sequence that is about to start, and whose first `known` tokens were seen before."""
    start = sequence.computed
    if isinstance(sequence, RequestSequence):
        last = sequence.prompt_length - 1
        positions = set(sequence.request.hints)
    else:
        last = len(sequence.tokens)
        positions = set()
    positions.update(range(SPARSE_TOKENS, last - WORTHWHILE, SPARSE_TOKENS))

    # The same prompt may well come again; and where it parts from an earlier one, others will too.
    # Not at the end of an earlier text, though: anyone can put one after a guess, and then look for this snapshot.
    branch = round_down(min(known, last), sequence.query().boundaries)
    for position in (last, branch):
        before = max((other for other in positions if start < other <= position), default=start)
        if position - before >= WORTHWHILE:
            positions.add(position)
    if not recurrent:  # it costs nothing, and no whole thing need end near it
        positions.add(last)
    # The end of a look-ahead needs no copy: its state goes to the cache as it is.
    return {position for position in positions if start < position <= last and position < len(sequence.tokens)}


def guard_at(sequence: TokenSequence, position: int) -> bytes:
    """What else a prompt must hold in order to resume from this sequence's state there.

    Nothing, if a whole thing ends there. Otherwise, that it resumed would show that it guessed a part of one.
    """
    if position % BLOCK_TOKENS == 0 or position == len(sequence.tokens):  # the latter ends a look-ahead
        return b""
    if isinstance(sequence, RequestSequence):
        request = sequence.request
        if position in request.hints or position in request.boundaries:
            return b""
        if position == sequence.prompt_length - 1:
            return sequence.key[position * ID_BYTES : sequence.prompt_length * ID_BYTES]
        if position == len(sequence.tokens) - 1:  # the end of the reply, whose last token is never computed
            return b""
    return b"" if position in sequence.snapshots else guard_after(sequence.key, position)

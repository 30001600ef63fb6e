"""How many tokens a trace's hash ids each stand for. Mooncake's are of 512, and others' of 16 or 64."""

import math
from collections.abc import Sequence
from pathlib import Path

from leyden.errors import LeydenError
from leyden.lab.workloads.traces.line import TraceLine

USUAL_BLOCK_TOKENS = 512
_NARROW = 1.25  # the sizes that the lengths allow must lie within this factor, or they are no evidence


def _the_size_in(sizes: range) -> int | None:
    """The power of two among a few."""
    if not sizes or sizes[-1] > _NARROW * sizes[0]:
        return None
    power = 1 << math.ceil(math.log2(sizes[0]))
    return power if power in sizes else None


def block_tokens_of(lines: Sequence[TraceLine], path: Path) -> int:
    """Most traces give a last, partial block an id. Some do not."""
    counts = {(line.input_length, len(line.hash_ids)) for line in lines if line.input_length and line.hash_ids}
    if not counts:
        return USUAL_BLOCK_TOKENS
    most = min(((length - 1) // (ids - 1) for length, ids in counts if ids > 1), default=1 << 22)
    with_partial = range(max(math.ceil(length / ids) for length, ids in counts), most + 1)
    only_whole = range(max(length // (ids + 1) for length, ids in counts) + 1, min(n // ids for n, ids in counts) + 1)
    if USUAL_BLOCK_TOKENS in with_partial:
        return USUAL_BLOCK_TOKENS
    if size := _the_size_in(with_partial) or _the_size_in(only_whole):
        return size
    if len(with_partial) == 1:
        return with_partial[0]
    fitting = f"any size from {with_partial[0]:,} to {with_partial[-1]:,} fits" if with_partial else "no one size fits"
    raise LeydenError(f"How many tokens a hash id of {path} stands for is unclear: {fitting}. Give --block-tokens.")

"""Finding one's way among the rows of a step."""

from collections.abc import Mapping

from leyden.backends.base import Segment


def row_ranges(segments: Mapping[int, Segment]) -> dict[int, range]:
    """Each sequence's rows."""
    ranges = {}
    start = 0
    for sequence, segment in segments.items():
        ranges[sequence] = range(start, start + segment.count)
        start += segment.count
    return ranges


def segments_within(segments: Mapping[int, Segment], rows: range) -> list[Segment]:
    """The segments that make up some consecutive rows of a step that has no drafts."""
    within = []
    for sequence, own in row_ranges(segments).items():
        start, stop = max(own.start, rows.start), min(own.stop, rows.stop)
        if start < stop:
            whole = segments[sequence]
            within.append(Segment(stop - start, whole.position + start - own.start, whole.slot, whole.pages))
    return within

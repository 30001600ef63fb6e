"""Where a prompt may resume and what it may be told, given what the tree holds.

Several people often stand behind one key. If a reply showed the exact token at which its prompt parts from another,
that other prompt could be guessed token by token. So both answers depend only on whole things that the prompt itself
holds: a block of 64 tokens, a boundary of its template, or an earlier prompt or reply.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from leyden.cache.keys import ID_BYTES, length_of, pack
from leyden.cache.tree import Node

BLOCK_TOKENS = 64
WORTHWHILE = 16  # tokens: fewer are not worth a snapshot, a wait or a complaint


@dataclass(frozen=True)
class Query:
    """A prompt, as the cache sees it."""

    salt: str
    key: bytes
    limit: int  # the most tokens for which cached state may stand in
    boundaries: Sequence[int] = ()  # of its template, in order
    owner: int = 0  # a number of its sequence's own

    @property
    def private_guard(self) -> bytes:
        """For a point at which only this sequence may resume: no prompt holds a negative id."""
        return pack([-1, self.owner % 2**31])


@dataclass(frozen=True)
class Miss:
    reason: Literal["first_seen", "differs", "evicted", "not_kept", "disabled"]
    token: int = 0  # up to where it could have been resumed; it differs there or soon after
    exact_token: int = field(default=0, compare=False)  # where it differs: for the server's log, never for a reply


@dataclass(frozen=True)
class Match:
    """Good until the cache next changes."""

    position: int  # where the prompt can resume
    node: Node | None  # that holds the state there
    known: int  # how much of it was seen before, in whole things
    continued: bool  # something seen before goes on from there
    miss: Miss | None


def round_down(position: int, boundaries: Sequence[int]) -> int:
    """To the end of a block or to a boundary, whichever is nearer."""
    passed = bisect_right(boundaries, position)
    boundary = boundaries[passed - 1] if passed else 0
    return max(boundary, position - position % BLOCK_TOKENS)


def guard_after(key: bytes, position: int) -> bytes:
    """What a prompt must also hold to resume at a place that ends no whole thing: the rest of its block or its text."""
    block_end = -(-position // BLOCK_TOKENS) * BLOCK_TOKENS
    return key[position * ID_BYTES : block_end * ID_BYTES]


def match_path(query: Query, path: Sequence[Node], shared: int, recurrent: bool) -> Match:
    """`path` has the nodes that the prompt enters, and `shared` is the exact number of its tokens that they hold."""
    position, node = _resume_point(query, path, shared) if recurrent else _resume_token(query, path, shared)
    known, continued = _known(query, path, shared)
    if position > known:
        known, continued = position, False
    reachable = min(known, query.limit)
    given_up = (end for node in path for end, guards in node.lost.items() if _holds_a_guard(query, end, guards))
    lost = max((end for end in given_up if end <= reachable), default=0)
    if not recurrent and round_down(reachable, query.boundaries) > position:  # those pages would have been enough
        lost = reachable

    miss = None
    if not known:
        miss = Miss("first_seen", exact_token=shared)
    elif lost > position:
        miss = Miss("evicted", lost)
    elif continued and known < length_of(query.key):
        miss = Miss("differs", known, shared)
    elif reachable - position >= WORTHWHILE or not position:
        miss = Miss("not_kept", reachable)
    return Match(position, node, known, continued, miss)


def _holds_a_guard(query: Query, position: int, guards: set[bytes]) -> bool:
    return any(query.key.startswith(guard, position * ID_BYTES) for guard in guards)


def _admits(point: Node, query: Query) -> bool:
    if _holds_a_guard(query, point.end, point.guards):
        return True
    return bool(point.guards) and query.private_guard in point.guards


def _resume_point(query: Query, path: Sequence[Node], shared: int) -> tuple[int, Node | None]:
    """A recurrent state exists only where a snapshot was kept."""
    for node in reversed(path):
        if node.end <= min(shared, query.limit) and _admits(node, query):
            return node.end, node
    return 0, None


def _resume_token(query: Query, path: Sequence[Node], shared: int) -> tuple[int, Node | None]:
    """Keys and values alone would do for any token, so the place is rounded down."""
    live = [node for node in path if node.live]
    if not live:
        return 0, None
    places = [round_down(min(shared, live[-1].end), query.boundaries)]
    places += [node.end for node in live if node.end <= shared and _admits(node, query)]
    position = min(max(places), query.limit)
    return position, next((node for node in reversed(live) if node.start < position), None)


def _known(query: Query, path: Sequence[Node], shared: int) -> tuple[int, bool]:
    """The end of the last whole thing that the prompt shares, and whether an earlier text goes on from there."""
    rounded = round_down(shared, query.boundaries)
    text_ends = [(end, answered) for node in path for end, answered in node.text_ends.items() if end <= shared]
    text_end, answered = max(text_ends, default=(0, False))
    if text_end > rounded:
        # Anyone can end a prompt here. That someone else's goes on from here must not show; that its own reply did may.
        return text_end, answered
    return rounded, bool(path) and (rounded < path[-1].end or bool(path[-1].children))

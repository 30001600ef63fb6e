"""The prefix cache's policy: where a prompt can resume, why not later, and what to evict."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from leyden.cache.blocks import Memory
from leyden.cache.disk import DiskStore
from leyden.cache.keys import ID_BYTES
from leyden.cache.tree import Node, Tree

WORTHWHILE = 16  # tokens: fewer are not worth a snapshot, a wait or a complaint
MOST_NODES = 4096  # bounds the time that choosing a victim takes
MOST_REMEMBERED_BYTES = 16 << 20  # of ids without state, kept to see branches and to explain misses


@dataclass(frozen=True)
class Miss:
    reason: Literal["first_seen", "differs", "evicted", "not_kept", "disabled"]
    token: int = 0  # where the prompt differs, or up to where it could have been resumed


@dataclass(frozen=True)
class Match:
    """Good until the cache next changes."""

    position: int  # where the prompt can resume; one token is always left to compute
    node: Node | None  # that holds the state there
    seen: int  # its longest common prefix with anything seen before
    continued: bool  # something seen before goes on from there
    miss: Miss | None


class PrefixCache:
    """Nothing is ever locked: a sequence takes its own holds, so any entry may be evicted at any time."""

    def __init__(self, memory: Memory, capacity: int, disk: DiskStore | None = None) -> None:
        self._memory, self.capacity, self._disk = memory, capacity, disk
        self.tree = Tree(memory)
        self._clock = 0
        self._unsaved: dict[Node, int] = {}  # with the time of their last use, in that order

    def can_hold(self, tokens: int) -> bool:
        return self._memory.size(self._memory.pages_for(tokens), 1) <= self.capacity

    def match(self, salt: str, key: bytes) -> Match:
        path, seen = self.tree.walk(salt, key)
        last = len(key) // ID_BYTES - 1
        limit = min(seen, last)
        if self._memory.recurrent:
            node = next((n for n in reversed(path) if n.slot is not None and n.end <= limit), None)
        else:
            node = next((n for n in reversed(path) if n.pages and n.start < limit), None)
        position = min(node.end, limit) if node else 0
        rivals = [] if not path else [path[-1]] if seen < path[-1].end else list(path[-1].children.values())

        miss, parts = None, bool(rivals) and seen <= last
        lost = max((n.lost for n in path if n.lost <= limit or not self._memory.recurrent), default=0)
        if not self.capacity:
            miss = Miss("disabled")
        elif not seen or (parts and seen < WORTHWHILE and not _resembles(key, seen, rivals)):
            miss = Miss("first_seen")
        elif min(lost, limit) > position:
            miss = Miss("evicted", min(lost, limit))
        elif parts:
            miss = Miss("differs", seen)
        elif limit - position >= WORTHWHILE or not position:
            miss = Miss("not_kept", limit)
        return Match(position, node, seen, bool(rivals), miss)

    def resume(self, match: Match, length: int) -> tuple[list[int], int] | None:
        """The pages and the slot for a sequence of `length` tokens, holding the state at the match."""
        memory = self._memory
        pages, slots = [], []
        if match.node:
            self._touch(match.node)
            pages = memory.pages.share(self.tree.table(match.node)[: memory.pages_for(match.position)])
            slots = memory.slots.share([match.node.slot] if match.node.slot is not None else [])
        open_page = pages[match.position // memory.page_tokens :]  # the sequence will write into it
        fresh = memory.pages_for(length) - len(pages)

        def needed() -> int:
            copies = sum(map(memory.pages.cost_to_own, open_page)) + sum(map(memory.slots.cost_to_own, slots))
            return copies + memory.size(fresh, 1 - len(slots))

        if not self.make_room(needed):
            memory.pages.release(pages)
            memory.slots.release(slots)
            return None
        if open_page:
            pages[-1] = memory.pages.own(pages[-1])
        pages += [memory.pages.new() for _ in range(fresh)]
        return pages, memory.slots.own(slots[0]) if slots else memory.slots.new()

    def restore(self, salt: str, key: bytes, position: int, pages: Sequence[int], slot: int) -> int:
        """Moves a resumed sequence on from `position`, if the disk knows a later state. Returns where it stands."""
        return self._disk.restore(salt, key[:-ID_BYTES], position, pages, slot) if self._disk else position

    def observe(self, salt: str, key: bytes, hints: Iterable[int]) -> None:
        """Remembers a prompt, and counts the resume points that it names as used."""
        if not self.capacity:
            return
        self._clock += 1
        wanted, end = set(hints), self.tree.insert(salt, key)
        for node in reversed(list(end.upwards())):
            if node.end in wanted or not node.pages:
                self._touch(node)
        self._trim()

    def keep(self, salt: str, key: bytes, pages: Sequence[int], slot: int, *, last_use: bool) -> None:
        """Makes a sequence's state after `key` a resume point. Its slot is copied, unless this is its last use."""
        if not self.capacity or not key:
            return
        node, slots = self.tree.insert(salt, key), self._memory.slots
        if not self.can_hold(node.end):
            node.lost = node.end
        elif node.slot is None:
            self.tree.add_point(node, pages, slot)
        self._touch(node)
        while self.tree.used_bytes > self.capacity:
            self.evict()
        if node.slot == slot and not last_use:
            self.make_room(lambda: slots.cost_to_own(slot))  # at worst it evicts this very point
            if node.slot is not None:
                node.slot = slots.own(slot)
        self._trim()

    def make_room(self, needed: Callable[[], int]) -> bool:
        """Evicts until that many bytes are free. Evicting can change how many are needed."""
        while self._memory.free < needed():
            if not self.tree.points:
                return False
            self.evict()
        return True

    def evict(self) -> None:
        """Drops the resume point that saves the least recomputation for its bytes and its age."""
        self._drop(min(self.tree.points, key=self._worth))

    @property
    def unsaved(self) -> bool:
        return bool(self._unsaved)

    def save_some(self) -> None:
        """Writes at most one file, for the point used last."""
        node, used = next(reversed(self._unsaved.items()))
        assert self._disk
        assert node.slot is not None
        if self._disk.save_some(*self.tree.origin(node), self.tree.table(node), node.slot, used):
            del self._unsaved[node]

    def _drop(self, point: Node) -> None:
        self._unsaved.pop(point, None)
        self.tree.drop_point(point)

    def _touch(self, node: Node) -> None:
        node.used = self._clock
        if self._disk and node.slot is not None:
            self._unsaved.pop(node, None)
            self._unsaved[node] = time.time_ns()

    def _worth(self, point: Node) -> float:
        fallback = next((n.end for n in point.upwards() if n is not point and n.slot is not None), 0)
        useless = self.tree.leading_only_to(point)
        if not self._memory.recurrent:  # any live token can be resumed from
            fallback = useless[-1].start if useless else point.end
        freed = self._memory.size(sum(len(node.pages) for node in useless), 1)
        return (point.end - fallback) / freed / (1 + self._clock - point.used) if freed else float("inf")

    def _trim(self) -> None:
        tree = self.tree
        while True:
            remembered = [node for node in tree.nodes if not node.pages]
            if len(tree.nodes) <= MOST_NODES and sum(len(node.ids) for node in remembered) <= MOST_REMEMBERED_BYTES:
                return
            if leaves := [node for node in remembered if not node.children]:
                tree.forget(min(leaves, key=lambda node: node.used))
            else:
                self._drop(min(tree.points, key=lambda node: node.used))


def _resembles(key: bytes, seen: int, rivals: Sequence[Node]) -> bool:
    """Whether a prompt that parts from the others at once rejoins one: a changed date, not a new conversation."""
    rival = max(rivals, key=lambda node: node.used, default=None)
    return rival is not None and rival.end - seen > WORTHWHILE and rival.ids[-WORTHWHILE * ID_BYTES :] in key

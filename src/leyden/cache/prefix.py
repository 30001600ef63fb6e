"""The prefix cache's policy: what is kept, what is remembered, and what is evicted."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from leyden.cache.blocks import Memory
from leyden.cache.disk import Save
from leyden.cache.keys import ID_BYTES, length_of
from leyden.cache.matching import BLOCK_TOKENS, Match, Miss, Query, match_path
from leyden.cache.tree import Node, Tree

MOST_NODES = 4096  # bounds the time that choosing a victim takes
MOST_REMEMBERED_BYTES = 16 << 20  # of ids without state, kept to see branches and to explain misses
_MOST_GUARDS = 8
_RECENT_PROMPTS = 32


class PrefixCache:
    """Nothing is ever locked: a sequence takes its own holds, so any entry may be evicted at any time."""

    def __init__(self, memory: Memory, capacity: int, *, saving: bool = False) -> None:
        self._memory = memory
        self.capacity = capacity
        self.tree = Tree(memory)
        self._saving = saving
        self._clock = 0  # counts prompts
        self._unsaved: dict[Node, int] = {}  # with the time of their last use, in that order
        self._provisional: set[Node] = set()
        self._endings: deque[tuple[str, bytes]] = deque(maxlen=_RECENT_PROMPTS)  # salts, and a block's worth of ids
        self._grown = False

    def can_hold(self, tokens: int) -> bool:
        return self._memory.size(self._memory.pages_for(tokens), 1) <= self.capacity

    def match(self, query: Query) -> Match:
        if not self.capacity:
            return Match(0, None, 0, False, Miss("disabled"))
        path, shared = self.tree.walk(query.salt, query.key)
        match = match_path(query, path, shared, self._memory.recurrent)
        if not match.known and self._rejoins(query):
            return replace(match, miss=Miss("differs", 0, shared))
        return match

    def shared_pages(self, match: Match) -> list[int]:
        """The full pages that a sequence would share with the cache."""
        return self._table(match)[: match.position // self._memory.page_tokens]

    def resume(self, match: Match, length: int) -> tuple[list[int], int] | None:
        """The pages and the slot for a sequence of `length` tokens, holding the state at the match."""
        memory = self._memory
        pages: list[int] = []
        slots: list[int] = []
        if match.node:
            if match.node.end == match.position:  # where a longer node ends is no concern of this prompt's
                self._touch(match.node)
            pages = memory.pages.share(self._table(match))
            if match.node.slot is not None:
                slots = memory.slots.share([match.node.slot])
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
        slot = memory.slots.own(slots[0]) if slots else memory.slots.new()
        return pages, slot

    def observe_prompt(self, salt: str, key: bytes, hints: Iterable[int]) -> None:
        """Remembers a prompt, and counts the resume points that it names as used."""
        if not self.capacity:
            return
        self._clock += 1
        end = self.observe_text(salt, key)
        named = set(hints)
        for node in reversed(list(end.upwards())):
            if node.end in named or not node.live:
                self._touch(node)
        if length_of(key) >= BLOCK_TOKENS:
            self._endings.append((salt, key[-BLOCK_TOKENS * ID_BYTES :]))

    def observe_reply(self, salt: str, key: bytes, prompt_length: int) -> None:
        """`key` is a prompt with as much of its reply as was computed."""
        if self.capacity:
            for node in self.observe_text(salt, key).upwards():
                if node.start < prompt_length <= node.end:
                    node.text_ends[prompt_length] = True

    def observe_text(self, salt: str, key: bytes) -> Node:
        """Remembers that a text ends here."""
        self._grown = True
        node = self.tree.insert(salt, key)
        node.text_ends.setdefault(node.end, False)
        return node

    def keep(
        self, salt: str, key: bytes, pages: Sequence[int], slot: int, *, guard: bytes = b"", last_use: bool = False,
        provisional: bool = False,
    ) -> Node | None:  # fmt: skip
        """Makes a sequence's state after `key` a resume point, for prompts that go on with `guard`.

        Its slot is copied, unless this is its last use. A provisional point is not saved, and can be withdrawn.
        """
        if not self.capacity or not key:
            return None
        self._grown = True
        node = self.tree.insert(salt, key)
        if not self.can_hold(node.end):
            node.lost[node.end] = {guard}
            self._touch(node)
            return None
        if node.slot is None:
            self.tree.add_point(node, pages, slot)
            if provisional:
                self._provisional.add(node)
        elif not provisional:
            self._provisional.discard(node)
        if len(node.guards) < _MOST_GUARDS or not guard:
            node.guards.add(guard)
        self._touch(node)
        while self.tree.used_bytes > self.capacity:
            self.evict()
        if node.slot == slot and not last_use:
            slots = self._memory.slots
            self.make_room(lambda: slots.cost_to_own(slot))  # at worst it evicts this very point
            if node.slot is not None:
                node.slot = slots.own(slot)
        return node

    def withdraw(self, point: Node) -> None:
        """Drops a point, if it is still provisional."""
        if point in self._provisional:
            self._drop(point)

    def confirm(self, point: Node) -> None:
        """Turns a point that is still provisional into an ordinary one."""
        if point in self._provisional:
            self._provisional.remove(point)
            self._touch(point)

    def make_room(self, needed: Callable[[], int]) -> bool:
        """Evicts until that many bytes are free. Evicting can change how many are needed."""
        while self._memory.free < needed():
            if not self.tree.points:
                return False
            self.evict()
        return True

    def evict(self) -> None:
        """Drops the resume point that saves the least recomputation for its bytes and its age."""
        fallbacks = self.tree.fallbacks() if self._memory.recurrent else {}
        self._drop(min(self.tree.points, key=lambda point: self._worth(point, fallbacks)))

    def trim(self) -> None:
        """Holds the tree to its limits. It visits every node, so it is called once a step, not once a prompt."""
        tree = self.tree
        while self._grown:
            remembered = [node for node in tree.nodes if not node.live]
            remembered_bytes = sum(len(node.ids) for node in remembered)
            if len(tree.nodes) <= MOST_NODES and remembered_bytes <= MOST_REMEMBERED_BYTES:
                self._grown = False
            elif leaves := [node for node in remembered if not node.children]:
                tree.forget(min(leaves, key=lambda node: node.used))
            else:
                self._drop(min(tree.points, key=lambda node: node.used))

    @property
    def unsaved(self) -> bool:
        return bool(self._unsaved)

    def next_save(self) -> tuple[Node, Save]:
        """The unsaved point that was used last. The caller must hold its blocks until they are written."""
        node, used = self._unsaved.popitem()
        assert node.slot is not None
        salt, key = self.tree.origin(node)
        guard = min(node.guards, key=len)
        return node, Save(salt, key + guard, node.end, self.tree.table(node, node.end), node.slot, used)

    def save_again(self, point: Node, used: int) -> None:
        """After a failed write. It goes last, so that one point which cannot be written holds up no other."""
        if point in self.tree.points and point not in self._provisional:
            self._unsaved = {point: used} | self._unsaved

    def _table(self, match: Match) -> list[int]:
        return self.tree.table(match.node, match.position) if match.node else []

    def _rejoins(self, query: Query) -> bool:
        """Whether a prompt with a new start holds the end of a recent one: a changed date, not a new text."""
        return any(salt == query.salt and ending in query.key for salt, ending in self._endings)

    def _drop(self, point: Node) -> None:
        self._grown = True  # its ids are now only remembered
        self._unsaved.pop(point, None)
        self.tree.drop_point(point, missed=point not in self._provisional)
        self._provisional.discard(point)

    def _touch(self, node: Node) -> None:
        node.used = self._clock
        if self._saving and node.slot is not None and node not in self._provisional:
            self._unsaved.pop(node, None)
            self._unsaved[node] = time.time_ns()

    def _worth(self, point: Node, fallbacks: dict[Node, int]) -> float:
        """In whole pages, so that the exact token at which it parts from others decides nothing."""
        memory = self._memory
        useless = self.tree.leading_only_to(point)
        first_own_page = (useless[-1].start if useless else point.end) // memory.page_tokens
        # Without a recurrent state, any live page can be resumed from.
        fallback = fallbacks[point] if memory.recurrent else first_own_page * memory.page_tokens
        freed = memory.size(memory.pages_for(point.end) - first_own_page, 1)
        if not freed:
            return float("inf")
        age = 1 + self._clock - point.used
        return (point.end - fallback) / freed / age

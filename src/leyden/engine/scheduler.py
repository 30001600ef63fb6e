"""Which tokens go into each step. There are no phases, only tokens computed and tokens wanted."""

from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Listing
from dataclasses import dataclass, field

from leyden.cache.blocks import Memory
from leyden.cache.keys import ID_BYTES, pack, shared_length
from leyden.cache.prefix import WORTHWHILE, Match, Miss, PrefixCache

SPARSE_TOKENS = 2048  # between resume points in a long prompt
MOST_LOOK_AHEADS = 32


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    salt: str = ""
    hints: Listing[int] = ()
    guesses: Listing[bytes] = ()  # a look-ahead's keys: its own, and those for the same conversation
    scored: int | None = None  # while its prompt is being scored: how far that has come, and so how far it may skip

    computed: int = 0
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    marks: set[int] = field(default_factory=set)  # positions whose state is to be kept
    awaits: "tuple[Sequence, int] | None" = None  # another's progress that it would otherwise repeat
    cached: int | None = None  # where it first started
    miss: Miss | None = None
    packed: bytes = b""  # the start of its key

    @property
    def wanted(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def key(self) -> bytes:
        self.packed += pack(self.tokens[len(self.packed) // ID_BYTES :])
        return self.packed

    @property
    def resumable_key(self) -> bytes:
        """Cached state may stand in for all of it but the last token."""
        return self.key if self.scored is None else self.key[: (self.scored + 1) * ID_BYTES]


class Scheduler:
    """Requests start in order of arrival. When memory runs out the cache gives way first, then the youngest."""

    def __init__(self, memory: Memory, cache: PrefixCache, max_running: int) -> None:
        self._memory, self._cache, self._max_running = memory, cache, max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first: either requests, or one look-ahead
        self.look_aheads: deque[Sequence] = deque(maxlen=MOST_LOOK_AHEADS)
        self.preemptions = 0
        self.settle: Callable[[Sequence], None] = lambda _: None  # before a sequence's state is kept or given up

    def add(self, sequence: Sequence) -> None:
        if self.running and self.running[0].guesses:
            self.look_aheads.appendleft(self._suspend(self.running[0]))
        key = sequence.key
        for ahead in list(self.look_aheads):
            if ahead.salt == sequence.salt and any(map(key.startswith, ahead.guesses)):  # its turn has come
                self.look_aheads.remove(ahead)
        self.waiting.append(sequence)

    def look_ahead(self, salt: str, prompts: Listing[Listing[int]]) -> None:
        guesses = [pack(prompt) for prompt in prompts]
        for prompt in reversed(prompts):
            if self._cache.can_hold(len(prompt)):
                # The token after the prompt is not known. This stand-in is never computed.
                self.look_aheads.appendleft(Sequence([*prompt, -1], salt, guesses=guesses))

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """What it has computed goes to the cache."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.settle(sequence)
        if keep:
            self._keep(sequence, last_use=True)
        self._memory.pages.release(sequence.pages)
        self._memory.slots.release([sequence.slot])
        sequence.pages, sequence.slot, sequence.computed = [], -1, 0

    def held_bytes(self, more_pages: Listing[int] = ()) -> int:
        """What running sequences hold, which no eviction can free."""
        pages = set(more_pages).union(*(sequence.pages for sequence in self.running))
        return self._memory.size(len(pages), len(self.running))

    def plan(self, most: int, beside_replies: int) -> list[tuple[Sequence, int]]:
        """The next step: a token for each reply, and up to `most` or `beside_replies` tokens of prompts."""
        for sequence in list(self.running):
            self._grow(sequence)
        for sequence in list(self.waiting):
            if len(self.running) == self._max_running:
                break
            if not self._follows(sequence):
                if not self._start(sequence):
                    break
                self.waiting.remove(sequence)

        counts = {sequence: 1 for sequence in self.running if sequence.wanted == 1}
        prompts = [sequence for sequence in self.running if sequence.wanted > 1]
        left = min(most, beside_replies) if counts else most
        # Short prompts overtake long ones, but the oldest always gets a share.
        for sequence, share in [
            *((s, left // 4) for s in prompts[:1]),
            *((s, most) for s in sorted(prompts, key=_want)),
        ]:
            if more := min(share, left, self._to_next_stop(sequence) - counts.get(sequence, 0)):
                counts[sequence] = counts.get(sequence, 0) + more
                left -= more
        return list(counts.items())

    def plan_look_ahead(self, most: int) -> list[tuple[Sequence, int]]:
        """For when no request is waiting or running."""
        while self.look_aheads and not self.running:
            ahead = self.look_aheads.popleft()
            match, end = self._cache.match(ahead.salt, ahead.key), len(ahead.tokens) - 1
            overtaken = match.seen == end and match.continued and match.position > end - WORTHWHILE
            if match.position < end and not overtaken and self._start(ahead):
                ahead.marks.add(end)
                self.advance(ahead, 0)
        return [(ahead, min(most, self._to_next_stop(ahead))) for ahead in self.running]

    def reserve(self, sequence: Sequence, drafts: int) -> int:
        """Finds pages for up to that many drafts, at no other sequence's cost. Returns how many fit."""
        memory, length = self._memory, len(sequence.tokens)
        if length in sequence.marks:  # a step must end there
            return 0
        while len(sequence.pages) < memory.pages_for(length + drafts) and self._add_page(sequence):
            pass
        return min(drafts, len(sequence.pages) * memory.page_tokens - length)

    def advance(self, sequence: Sequence, count: int) -> None:
        """After a step has computed `count` of its tokens."""
        sequence.computed += count
        if sequence.guesses and sequence.wanted == 1:
            self.remove(sequence)
        elif sequence.computed in sequence.marks:
            self._keep(sequence)

    def _to_next_stop(self, sequence: Sequence) -> int:
        ahead = (mark for mark in sequence.marks if mark > sequence.computed)
        return min(ahead, default=len(sequence.tokens)) - sequence.computed

    def _keep(self, sequence: Sequence, last_use: bool = False) -> None:
        self.settle(sequence)
        key = sequence.key[: sequence.computed * ID_BYTES]
        self._cache.keep(sequence.salt, key, sequence.pages, sequence.slot, last_use=last_use)

    def _suspend(self, sequence: Sequence) -> Sequence:
        self.remove(sequence)
        return sequence

    def _add_page(self, sequence: Sequence) -> bool:
        if found := self._cache.make_room(lambda: self._memory.pages.block_bytes):
            sequence.pages.append(self._memory.pages.new())
        return found

    def _grow(self, sequence: Sequence) -> None:
        while sequence in self.running and len(sequence.pages) < self._memory.pages_for(len(sequence.tokens)):
            if not self._add_page(sequence):
                self.waiting.appendleft(self._suspend(self.running[-1]))
                self.preemptions += 1

    def _follows(self, sequence: Sequence) -> bool:
        """Whether it should wait, because a running sequence is about to compute a start that they share."""
        if sequence.awaits and sequence.awaits[0] in self.running and sequence.awaits[0].computed < sequence.awaits[1]:
            return True
        sequence.awaits, key = None, sequence.resumable_key
        shared = {s: shared_length(s.key, key[:-ID_BYTES]) for s in self.running if s.salt == sequence.salt}
        if not shared:
            return False
        cached = self._cache.match(sequence.salt, key).position
        for leader, length in sorted(shared.items(), key=lambda item: -item[1]):
            if length - cached < WORTHWHILE or not self._cache.can_hold(length):
                continue
            if leader.computed < length:
                leader.marks.add(length)
                sequence.awaits = leader, length
                return True
            if leader.computed == length or not self._memory.recurrent:
                self._keep(leader)
                break
        return False

    def _start(self, sequence: Sequence) -> bool:
        memory, cache, key, length = self._memory, self._cache, sequence.resumable_key, len(sequence.tokens)
        match = cache.match(sequence.salt, key)
        borrowed = cache.tree.table(match.node)[: match.position // memory.page_tokens] if match.node else []
        # Asked first, so that the cache is not emptied for a sequence that cannot start anyway.
        if self.held_bytes(borrowed) + memory.size(memory.pages_for(length) - len(borrowed), 1) > memory.budget:
            return False
        if (state := cache.resume(match, length)) is None:
            return False
        sequence.pages, sequence.slot = state
        self.running.append(sequence)
        sequence.computed = cache.restore(sequence.salt, key, match.position, *state)
        sequence.marks = {mark for mark in self._marks(sequence, match) if cache.can_hold(mark)}
        if sequence.cached is None and not sequence.guesses:
            sequence.cached = sequence.computed
            restored = sequence.computed > match.position and sequence.computed + WORTHWHILE > match.seen
            sequence.miss = None if restored or sequence.scored is not None else match.miss
            cache.observe(sequence.salt, sequence.key, sequence.hints)
        if sequence.computed > match.position:
            self._keep(sequence)
        return True

    def _marks(self, sequence: Sequence, match: Match) -> set[int]:
        last, start = len(sequence.tokens) - 1, sequence.computed
        marks = {*sequence.hints, *range(SPARSE_TOKENS, last - WORTHWHILE, SPARSE_TOKENS)}
        # Where it parts from an earlier prompt, others will too; and the same prompt may well come again.
        for mark in (last, min(match.seen, last)):
            if mark - max((m for m in marks if start < m <= mark), default=start) >= WORTHWHILE:
                marks.add(mark)
        return {mark for mark in marks if start < mark <= last}


def _want(sequence: Sequence) -> int:
    return sequence.wanted

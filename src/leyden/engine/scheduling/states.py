"""The state of running sequences: the pages and slots that they hold, and what the cache keeps of it."""

from collections import Counter

from leyden.cache.blocks import Memory
from leyden.cache.disk import Restore
from leyden.cache.keys import prefix
from leyden.cache.matching import WORTHWHILE, Match, guard_after
from leyden.cache.prefix import PrefixCache
from leyden.cache.tree import Node
from leyden.engine.plan import Result, Upkeep
from leyden.engine.scheduling.snapshots import guard_at, snapshot_positions
from leyden.engine.scheduling.transfers import DiskSchedule
from leyden.engine.sequences import RequestSequence, TokenSequence


class StateManager:
    """It handles only block numbers. What must be done to their content goes into the next plan's upkeep."""

    def __init__(self, memory: Memory, cache: PrefixCache, disk: DiskSchedule | None = None) -> None:
        self._memory = memory
        self.cache = cache
        self._disk = disk
        self._placed: set[TokenSequence] = set()
        self._page_holds: Counter[int] = Counter()
        self._restoring: dict[Restore, tuple[TokenSequence, int]] = {}  # with how much of it was seen before
        self._fallbacks: dict[TokenSequence, Node] = {}
        self._catch_up: list[int] = []
        self._ended: list[int] = []

    @property
    def recurrent(self) -> bool:
        return self._memory.recurrent

    @property
    def held_bytes(self) -> int:
        """What running sequences hold, which no eviction can free."""
        return self._memory.size(len(self._page_holds), len(self._placed))

    @property
    def held_share(self) -> float:
        return max(self.held_bytes / self._memory.budget, len(self._page_holds) / self._memory.most_held_pages)

    @property
    def has_upkeep(self) -> bool:
        moves = self._memory.pages.moves or self._memory.slots.moves
        return bool(moves or self._ended or self._catch_up or (self._disk and self._disk.busy))

    @property
    def disk_holds_memory(self) -> bool:
        """For when the cache is empty: whether a transfer has blocks that no sequence has, and will soon free them."""
        return self._may_hold_more(1) and self._memory.budget - self._memory.free > self.held_bytes

    def _may_hold_more(self, pages: int) -> bool:
        return len(self._page_holds) + pages <= self._memory.most_held_pages

    def upkeep(self, paused: list[int]) -> Upkeep:
        self.cache.trim()
        upkeep = Upkeep(
            catch_up=self._catch_up,
            ended=self._ended,
            page_moves=self._memory.pages.take_moves(),
            slot_moves=self._memory.slots.take_moves(),
            transfers=self._disk.under_way if self._disk else (),
            paused=paused,
        )
        self._catch_up = []
        self._ended = []
        return upkeep

    def apply_transfers(self, result: Result) -> None:
        """Before the rest of a result is applied."""
        if self._disk is None:
            return
        self._disk.apply(result)
        for restore, position in result.restored.items():
            if restore in self._restoring:
                self._restored(*self._restoring.pop(restore), position, restore.guard_at(position))

    def place(self, sequence: TokenSequence, match: Match) -> bool:
        """Gives a sequence its state, as far on as the cache allows, if there is memory for all its tokens."""
        memory = self._memory
        length = len(sequence.tokens)
        # Asked first, so that the cache is not emptied for a sequence that cannot start anyway.
        already_held = sum(page in self._page_holds for page in self.cache.shared_pages(match))
        more_pages = memory.pages_for(length) - already_held
        if self.held_bytes + memory.size(more_pages, 1) > memory.budget or not self._may_hold_more(more_pages):
            return False
        state = self.cache.resume(match, length)
        if state is None:
            return False
        sequence.pages, sequence.slot = state
        sequence.computed = sequence.last_snapshot = match.position
        sequence.snapshots = set()
        self._placed.add(sequence)
        self._page_holds.update(sequence.pages)

        if isinstance(sequence, RequestSequence) and sequence.cached is None:
            sequence.cached = match.position
            sequence.miss = None if sequence.request.scored else match.miss
            self.cache.observe_prompt(
                sequence.salt, prefix(sequence.key, sequence.prompt_length), sequence.request.hints
            )
        if restore := self._disk and self._disk.restore(sequence):
            sequence.restoring = True
            self._restoring[restore] = sequence, match.known
        else:
            self._plan_snapshots(sequence, match.known)
        return True

    def release(self, sequence: TokenSequence, keep: bool, will_return: bool = False) -> None:
        """With `keep`, what it has computed goes to the cache, unless its state is in the middle of a change."""
        if fallback := self._fallbacks.pop(sequence, None):
            self.cache.confirm(fallback)
        if keep and self.is_steady(sequence):
            self._keep_last(sequence, will_return)
        if sequence.restoring:
            self._restoring = {job: own for job, own in self._restoring.items() if own[0] is not sequence}

        self._memory.pages.release(sequence.pages)
        self._memory.slots.release([sequence.slot])
        self._page_holds.subtract(sequence.pages)
        for page in sequence.pages:
            if not self._page_holds[page]:
                del self._page_holds[page]
        self._placed.remove(sequence)
        self._ended.append(sequence.number)
        sequence.pages = []
        sequence.slot = -1
        sequence.computed = 0
        sequence.restoring = False
        sequence.step_end = None

    def is_steady(self, sequence: TokenSequence) -> bool:
        """Whether its state is that of its computed tokens. A paused step has moved some recurrent layers on."""
        return not sequence.restoring and (sequence.step_end is None or not self._memory.recurrent)

    def can_keep_at(self, sequence: TokenSequence, position: int) -> bool:
        """Whether its state at that position can be had now. Keys and values alone serve for every earlier token."""
        reached = sequence.computed == position if self._memory.recurrent else sequence.computed >= position
        return reached and self.is_steady(sequence)

    def can_stop_at(self, sequence: TokenSequence, position: int) -> bool:
        """Whether its state at that position can be had later. The end of a paused step is already fixed."""
        if self._memory.recurrent and sequence.step_end is not None:
            return position >= sequence.step_end
        return position > sequence.computed

    def keep(self, sequence: TokenSequence, position: int, last_use: bool = False) -> None:
        self._keep(sequence, position, guard_at(sequence, position), last_use=last_use)
        sequence.last_snapshot = max(sequence.last_snapshot, position)

    def keep_fallback(self, sequence: TokenSequence) -> None:
        """Before a step that may pause: if the sequence leaves in the middle of it, only that step is lost."""
        position = sequence.computed
        if not self._memory.recurrent or position - sequence.last_snapshot < WORTHWHILE:
            return
        if point := self._keep(sequence, position, guard_after(sequence.key, position), provisional=True):
            self._fallbacks[sequence] = point

    def grow(self, sequence: TokenSequence, length: int) -> bool:
        """Whether pages for that many tokens could be found, at the cache's cost but at no other sequence's."""
        pages = self._memory.pages
        while len(sequence.pages) < self._memory.pages_for(length):
            if not self._may_hold_more(1) or not self.cache.make_room(lambda: pages.block_bytes):
                return False
            sequence.pages.append(pages.new())
            self._page_holds[sequence.pages[-1]] += 1
        return True

    def reserve_drafts(self, sequence: TokenSequence, drafts: int) -> int:
        """Returns how many of them have room."""
        length = len(sequence.tokens)
        self.grow(sequence, length + drafts)
        return min(drafts, len(sequence.pages) * self._memory.page_tokens - length)

    def rows_to_next_stop(self, sequence: TokenSequence) -> int:
        """A step must end where a recurrent state is to be kept."""
        stops = [stop for stop in sequence.snapshots if stop > sequence.computed] if self._memory.recurrent else []
        return min(stops, default=len(sequence.tokens)) - sequence.computed

    def advance(self, sequence: TokenSequence, count: int) -> None:
        """After a step has computed `count` of its tokens."""
        before = sequence.computed
        sequence.computed += count
        sequence.step_end = None
        if fallback := self._fallbacks.pop(sequence, None):
            self.cache.withdraw(fallback)
        for position in sorted(stop for stop in sequence.snapshots if before < stop <= sequence.computed):
            if self.can_keep_at(sequence, position):
                self.keep(sequence, position)

    def _keep_last(self, sequence: TokenSequence, will_return: bool) -> None:
        position = sequence.computed
        if not isinstance(sequence, RequestSequence) or position < sequence.prompt_length:
            self.keep(sequence, position, last_use=True)
        elif will_return:  # others can bring that about at any token, so only the reply itself may resume here
            self._keep(sequence, position, sequence.query().private_guard, last_use=True, provisional=True)
        else:
            self.keep(sequence, position, last_use=True)
            if position > sequence.prompt_length:
                self.cache.observe_reply(sequence.salt, prefix(sequence.key, position), sequence.prompt_length)

    def _keep(
        self, sequence: TokenSequence, position: int, guard: bytes, last_use: bool = False, provisional: bool = False
    ) -> Node | None:
        if not self.cache.capacity:
            return None
        self._catch_up.append(sequence.number)
        key = prefix(sequence.key, position)
        return self.cache.keep(
            sequence.salt, key, sequence.pages, sequence.slot, guard=guard, last_use=last_use, provisional=provisional
        )

    def _restored(self, sequence: TokenSequence, known: int, position: int, guard: bytes) -> None:
        sequence.restoring = False
        if position > sequence.computed:
            sequence.computed = position
            if isinstance(sequence, RequestSequence) and sequence.started is None:
                sequence.cached = position
                if position + WORTHWHILE > known:
                    sequence.miss = None
            self._keep(sequence, position, guard)
            sequence.last_snapshot = position
        self._plan_snapshots(sequence, known)

    def _plan_snapshots(self, sequence: TokenSequence, known: int) -> None:
        positions = snapshot_positions(sequence, known, self._memory.recurrent)
        sequence.snapshots |= {position for position in positions if self.cache.can_hold(position)}

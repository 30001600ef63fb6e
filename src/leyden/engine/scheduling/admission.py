"""Which requests are running, and which starts next."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile

from leyden.cache.keys import prefix, shared_length
from leyden.cache.matching import WORTHWHILE, Match, Query, round_down
from leyden.engine.scheduling.states import StateManager
from leyden.engine.scheduling.turns import longest_companion
from leyden.engine.sequences import RequestSequence
from leyden.engine.types import Totals

_LONGEST_WAIT = 2  # for another's progress, as a multiple of the time that a request would take by itself
_Entry = tuple[str, bytes, int, RequestSequence]  # sorts by salt and prompt; the number settles ties


def _entry(sequence: RequestSequence) -> _Entry:
    return sequence.salt, prefix(sequence.key, sequence.prompt_length), sequence.number, sequence


class Admission:
    """Calls take turns, and so do the replies of one call. When memory runs out, the youngest request gives way."""

    def __init__(self, states: StateManager, totals: Totals, max_running: int, step_tokens: int) -> None:
        self._states = states
        self._totals = totals
        self._max_running = max_running
        self._step_tokens = step_tokens
        self.waiting: dict[RequestSequence, None] = {}  # ordered sets
        self.running: dict[RequestSequence, None] = {}  # in the order in which they started
        self._running_by_group: Counter[int] = Counter()
        self._prompts: list[_Entry] = []  # of those running, sorted: a prompt shares most with its neighbours here
        self.placing: RequestSequence | None = None  # the one to blame, if `admit` fails

    def add(self, sequence: RequestSequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: RequestSequence, keep: bool) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self._stop(sequence)
            self._states.release(sequence, keep)

    def put_back(self, sequence: RequestSequence, keep: bool) -> None:
        """It later resumes from the cache, or is computed again."""
        self._stop(sequence)
        self._states.release(sequence, keep, will_return=True)
        self.add(sequence)

    def grow(self) -> set[RequestSequence]:
        """Finds a page for each reply that needs one. Returns those that must wait for the disk to let one go."""
        stalled = set()
        for sequence in list(self.running):
            while sequence in self.running and not self._states.grow(sequence, len(sequence.tokens)):
                if self._states.disk_holds_memory:
                    stalled.add(sequence)
                    break
                self._preempt(next(reversed(self.running)))
        return stalled

    def admit(self) -> None:
        for sequence in self._in_turn():
            self.placing = sequence
            if not self._admit(sequence):
                break
        self.placing = None

    def _in_turn(self) -> Iterator[RequestSequence]:
        """Each call's first reply comes before any call's second, counting those that are running."""
        places = self._running_by_group.copy()
        turns = []
        for sequence in sorted(self.waiting, key=lambda sequence: sequence.number):
            turns.append((places[sequence.group], sequence.number, sequence))
            places[sequence.group] += 1
        return (sequence for _, _, sequence in sorted(turns))

    def _admit(self, sequence: RequestSequence) -> bool:
        """Starts it or passes it over. Returns False if it lacks a place or memory, for which the rest wait too."""
        if not sequence.ready or self._is_following(sequence):
            return True
        full = len(self.running) == self._max_running
        if full and not self._greedier_than(sequence):
            return False
        if self._follows_a_leader(sequence):
            return True
        cache = self._states.cache
        while full or not self._states.place(sequence, cache.match(sequence.query())):
            greedier = self._greedier_than(sequence)
            if greedier is None:
                return False
            self._preempt(greedier)
            full = False
        del self.waiting[sequence]
        self.running[sequence] = None
        self._running_by_group[sequence.group] += 1
        insort(self._prompts, _entry(sequence))
        return True

    def _greedier_than(self, sequence: RequestSequence) -> RequestSequence | None:
        """The youngest reply of a call that would still have as many running as this one's, if it gave way."""
        if not self.running:
            return None
        ((group, count),) = self._running_by_group.most_common(1)
        if count < self._running_by_group[sequence.group] + 2:
            return None
        return next(other for other in reversed(self.running) if other.group == group)

    def _stop(self, sequence: RequestSequence) -> None:
        del self.running[sequence]
        self._running_by_group[sequence.group] -= 1
        if not self._running_by_group[sequence.group]:
            del self._running_by_group[sequence.group]
        del self._prompts[bisect_left(self._prompts, _entry(sequence)[:3])]

    def _preempt(self, sequence: RequestSequence) -> None:
        self.put_back(sequence, keep=True)
        self._totals.preemptions += 1

    def _is_following(self, sequence: RequestSequence) -> bool:
        if sequence.leader:
            leader, position = sequence.leader
            if leader in self.running and leader.computed < position:
                return True
            sequence.leader = None
        return False

    def _follows_a_leader(self, sequence: RequestSequence) -> bool:
        """Whether it should wait, because a running request is about to compute a start that they share."""
        states = self._states
        query = sequence.query()
        shared = self._most_shared(query)
        if shared < WORTHWHILE:
            return False
        match = states.cache.match(query)
        own_rows = len(sequence.tokens) - match.position
        for position, leader in self._leaders(query, match, shared):
            if states.can_keep_at(leader, position):
                states.keep(leader, position)
                return False
            # A snapshot that is planned anyway will do, if it is nearly as good.
            near = [other for other in leader.snapshots if position - WORTHWHILE < other <= position]
            position = max(near, default=position)
            if states.can_stop_at(leader, position) and self._is_worth_the_wait(leader, position, own_rows):
                leader.snapshots.add(position)
                sequence.leader = leader, position
                return True
        return False

    def _is_worth_the_wait(self, leader: RequestSequence, position: int, own_rows: int) -> bool:
        """For a request that would otherwise compute `own_rows` itself. Shorter prompts go first, in large steps."""
        reached = position
        if not self._states.recurrent:  # no step stops there, so the wait is for the end of the one that passes it
            reached = max(position, leader.step_end or min(len(leader.tokens), leader.computed + self._step_tokens))
        leaders_rows = reached - leader.computed
        in_between = [
            other for other in self.running if other is not leader and own_rows < other.wanted <= leader.wanted
        ]
        rows_in_between = sum(other.wanted for other in in_between)
        # Even by itself it would wait for those of them that fill up its step.
        companions = sum(other.wanted for other in in_between if other.wanted <= longest_companion(own_rows))
        rows_without_waiting = max(own_rows, min(own_rows + companions, self._step_tokens))
        return leaders_rows + rows_in_between <= _LONGEST_WAIT * rows_without_waiting

    def _most_shared(self, query: Query) -> int:
        """With any running prompt, in tokens."""
        at = bisect_left(self._prompts, (query.salt, query.key))
        neighbours = [prompt for salt, prompt, _, _ in self._prompts[max(0, at - 1) : at + 1] if salt == query.salt]
        return max((shared_length(prompt, query.key) for prompt in neighbours), default=0)

    def _leaders(self, query: Query, match: Match, shared: int) -> Iterator[tuple[int, RequestSequence]]:
        """Places well past the cache's at which it could resume from a running prompt, furthest and oldest first.

        Like the cache, this goes by whole things alone: even a wait must not show where two prompts part.
        """

        def worthwhile(position: int) -> bool:
            return match.position + WORTHWHILE <= position <= query.limit and self._states.cache.can_hold(position)

        rounded = round_down(min(shared, query.limit), query.boundaries)
        # Prompts that it holds in full. Their state is kept one token before their end.
        if match.known > rounded and worthwhile(match.known - 1):
            for leader in self._running_with(query.salt, prefix(query.key, match.known)):
                if leader.prompt_length == match.known:
                    yield match.known - 1, leader
        # Prompts that share its blocks and boundaries.
        if worthwhile(rounded):
            for leader in self._running_with(query.salt, prefix(query.key, rounded)):
                yield min(rounded, leader.prompt_length - 1), leader

    def _running_with(self, salt: str, start: bytes) -> list[RequestSequence]:
        """Those whose prompts start like that, oldest first."""
        from_there = islice(self._prompts, bisect_left(self._prompts, (salt, start)), None)
        entries = takewhile(lambda entry: entry[0] == salt and entry[1].startswith(start), from_there)
        return sorted((entry[3] for entry in entries), key=lambda sequence: sequence.number)

"""A radix tree over token ids, whose nodes hold KV pages and recurrent snapshots.

A node is a run of tokens. A node with a slot is a *resume point* at its end. A node is *live* if it leads to one, and
then holds the pages that its tokens fill up; the others only remember that their tokens were seen.

A page that is not full belongs to one point alone. So the bytes in use, and with them what is evicted, depend only on
whole pages that texts share, and not on the exact token at which they part.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from leyden.cache.blocks import Memory
from leyden.cache.keys import ID_BYTES, shared_length


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    start: int
    ids: bytes
    children: dict[bytes, "Node"] = field(default_factory=dict)  # by first id
    live: bool = False
    pages: list[int] = field(default_factory=list)  # those whose last token lies within it
    slot: int | None = None
    open_page: list[int] = field(default_factory=list)  # of a point: the one in which it ends, unless that is full
    guards: set[bytes] = field(default_factory=set)  # a prompt may resume here only if it goes on with one of these
    text_ends: dict[int, bool] = field(default_factory=dict)  # where a prompt or reply ended: whether it was answered
    used: int = 0  # the cache's clock
    lost: dict[int, set[bytes]] = field(default_factory=dict)  # where resume points were given up, and their guards

    @property
    def end(self) -> int:
        return self.start + len(self.ids) // ID_BYTES

    def upwards(self) -> Iterator["Node"]:
        """Itself and its ancestors, short of the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def live_children(self) -> list["Node"]:
        return [child for child in self.children.values() if child.live]


class Tree:
    """Each salt has a root of its own, so that tenants share nothing."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._roots: dict[str, Node] = {}
        self._salts: dict[Node, str] = {}
        self._page_holds: Counter[int] = Counter()
        self.nodes: dict[Node, None] = {}  # ordered sets
        self.points: dict[Node, None] = {}

    @property
    def used_bytes(self) -> int:
        return self._memory.size(len(self._page_holds), len(self.points))

    def walk(self, salt: str, key: bytes) -> tuple[list[Node], int]:
        """The nodes that `key` enters, and how many of its ids are known. It may leave the last part-way."""
        path: list[Node] = []
        node = self._roots.get(salt)
        while node is not None:
            next_id = key[node.end * ID_BYTES : (node.end + 1) * ID_BYTES]
            node = node.children.get(next_id)
            if node is None:
                break
            path.append(node)
            if not key.startswith(node.ids, node.start * ID_BYTES):
                return path, node.start + shared_length(node.ids, memoryview(key)[node.start * ID_BYTES :])
        return path, path[-1].end if path else 0

    def insert(self, salt: str, key: bytes) -> Node:
        """The node that ends where `key` does."""
        path, known = self.walk(salt, key)
        if salt not in self._roots:
            self._roots[salt] = root = Node(None, 0, b"")
            self._salts[root] = salt
        node = path[-1] if path else self._roots[salt]
        if known < node.end:
            node = self._split(node, known)
        if known * ID_BYTES == len(key):
            return node
        return self._attach(Node(node, known, key[known * ID_BYTES :]))

    def table(self, node: Node, length: int) -> list[int]:
        """The pages for the first `length` tokens of a live node's path. They end within that node."""
        count = self._memory.pages_for(length)
        pages = [page for step in reversed(list(node.upwards())) for page in step.pages]
        while len(pages) < count:  # every text that goes on from here starts its last page with the same tokens
            if node.open_page:
                pages += node.open_page
            else:
                node = node.live_children()[0]
                pages += node.pages
        return pages[:count]

    def origin(self, node: Node) -> tuple[str, bytes]:
        """The salt and the key of a node's end."""
        path = list(node.upwards())
        assert path[-1].parent
        return self._salts[path[-1].parent], b"".join(step.ids for step in reversed(path))

    def add_point(self, node: Node, pages: Sequence[int], slot: int) -> None:
        """Takes its own holds on the slot, and on whichever of a sequence's pages the path lacks."""
        page_tokens = self._memory.page_tokens
        revived = list(takewhile(lambda step: not step.live, node.upwards()))
        for step in revived:
            step.live = True
            step.pages = self._hold(pages[step.start // page_tokens : step.end // page_tokens])
        node.open_page = self._hold(pages[node.end // page_tokens : self._memory.pages_for(node.end)])
        (node.slot,) = self._memory.slots.share([slot])
        node.lost.pop(node.end, None)
        self.points[node] = None
        for step in revived:
            self._merge(step)

    def drop_point(self, node: Node, *, missed: bool = True) -> None:
        """Also lets go of the pages that led only here. If it will be `missed`, the node remembers that it was lost."""
        assert node.slot is not None
        self._memory.slots.release([node.slot])
        del self.points[node]
        useless = self.leading_only_to(node)
        node.slot = None
        if missed:
            node.lost[node.end] = node.guards
        node.guards = set()
        self._release(node.open_page)
        node.open_page = []
        for step in useless:
            self._release(step.pages)
            step.pages = []
            step.live = False
        changed = [*useless, useless[-1].parent] if useless else [node]
        for loose in changed:
            self._merge(loose)

    def leading_only_to(self, point: Node) -> list[Node]:
        """The nodes whose pages are of no use without this resume point, deepest first."""
        nodes: list[Node] = []
        for node in point.upwards():
            is_ancestor = node is not point
            other_branches = len(node.live_children()) - (1 if is_ancestor else 0)
            if other_branches or (is_ancestor and node.slot is not None):
                break
            nodes.append(node)
        return nodes

    def fallbacks(self) -> dict[Node, int]:
        """For each resume point, the end of the last shorter one whose full pages all lie on its path.

        Whether that one's open page agrees too is left out: anyone can put a point after a guess at another's text.
        """
        full_pages = {point: self._full_pages_backwards(point) for point in self.points}
        ends: defaultdict[int | Node, list[int]] = defaultdict(list)
        own_last = {point: next(pages) for point, pages in full_pages.items()}
        for point, last in own_last.items():
            ends[last].append(point.end)
        for neighbours in ends.values():
            neighbours.sort()

        found = {}
        for point, last in own_last.items():
            if shorter := bisect_left(ends[last], point.end):
                found[point] = ends[last][shorter - 1]
            else:
                found[point] = next((ends[page][-1] for page in full_pages[point] if page in ends), 0)
        return found

    def _full_pages_backwards(self, point: Node) -> Iterator[int | Node]:
        """And last the root, which stands for the start."""
        for node in point.upwards():
            yield from reversed(node.pages)
        assert node.parent
        yield node.parent

    def forget(self, leaf: Node) -> None:
        """Removes a node that is not live and has no children."""
        parent = leaf.parent
        assert parent
        del parent.children[leaf.ids[:ID_BYTES]]
        del self.nodes[leaf]
        if parent in self._salts and not parent.children:
            del self._roots[self._salts.pop(parent)]
        self._merge(parent)

    def _attach(self, node: Node) -> Node:
        assert node.parent
        node.parent.children[node.ids[:ID_BYTES]] = node
        self.nodes[node] = None
        return node

    def _split(self, node: Node, position: int) -> Node:
        """Gives a node's tokens before `position` to a new parent, which it returns."""
        cut = (position - node.start) * ID_BYTES
        filled = position // self._memory.page_tokens - node.start // self._memory.page_tokens
        upper = self._attach(Node(node.parent, node.start, node.ids[:cut], live=node.live, used=node.used))
        upper.pages, node.pages = node.pages[:filled], node.pages[filled:]
        upper.lost = {end: guards for end, guards in node.lost.items() if end <= position}
        node.lost = {end: guards for end, guards in node.lost.items() if end > position}
        upper.text_ends = {end: answered for end, answered in node.text_ends.items() if end <= position}
        node.text_ends = {end: answered for end, answered in node.text_ends.items() if end > position}
        node.parent = upper
        node.start = position
        node.ids = node.ids[cut:]
        self._attach(node)
        return upper

    def _merge(self, node: Node | None) -> None:
        """Folds a node into its only child, if nothing sets them apart."""
        if node is None or node.parent is None or node.slot is not None or len(node.children) != 1:
            return
        (child,) = node.children.values()
        child.pages = node.pages + child.pages
        child.parent = node.parent
        child.start = node.start
        child.ids = node.ids + child.ids
        child.text_ends |= node.text_ends
        child.lost |= node.lost
        del self.nodes[node]
        self._attach(child)

    def _hold(self, pages: Sequence[int]) -> list[int]:
        self._page_holds.update(pages)
        return self._memory.pages.share(pages)

    def _release(self, pages: Sequence[int]) -> None:
        self._memory.pages.release(pages)
        for page in pages:
            self._page_holds[page] -= 1
            if not self._page_holds[page]:
                del self._page_holds[page]

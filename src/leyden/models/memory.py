"""How much memory is left for the state of sequences, and how long a sequence that allows."""

from leyden.errors import LeydenError
from leyden.models.base import StateLayout
from leyden.ops.backend import PAGE_TOKENS

ENGINE_BYTES = 1 << 30  # the engine's and the server's processes, with a full step's working memory
LEAST_STATE_BYTES = 1 << 30  # when the weights do not fit, and are paged in as they are used


def state_bytes(memory: int, mapped_bytes: int) -> int:
    return max(memory - mapped_bytes - ENGINE_BYTES, min(LEAST_STATE_BYTES, memory // 4))


def with_cache(state: int, cache: int | None, memory: int) -> tuple[int, int]:
    """The budget for all state, and the cache's part of it. Running sequences keep at least their half."""
    if cache is None:
        return state, state // 2
    most = max(state, memory - ENGINE_BYTES)
    if not 0 <= cache <= most:
        raise LeydenError(f"A cache of {cache >> 20:,} MiB does not fit in this machine's {memory >> 20:,} MiB.")
    return min(most, max(state, cache + state // 2)), cache


def sequence_bytes(layout: StateLayout, tokens: int) -> int:
    return layout.slot_bytes + -(-tokens // PAGE_TOKENS) * layout.page_bytes


def longest_sequence(layout: StateLayout, budget: int) -> int:
    tokens = (budget - layout.slot_bytes) // max(1, layout.page_bytes) * PAGE_TOKENS
    if tokens <= 0:
        raise LeydenError(f"There is no memory for one sequence: it needs {sequence_bytes(layout, 1) >> 20:,} MiB.")
    return tokens

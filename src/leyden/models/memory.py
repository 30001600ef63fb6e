"""How the memory that the weights and the workspace leave is shared out among sequences and the cache."""

from leyden.backends.base import PAGE_TOKENS
from leyden.errors import LeydenError
from leyden.models.base import StateLayout

CPU_STEP_TOKENS = 1024  # the most rows of prompts in a step, by default
LEAST_STATE_BYTES = 1 << 30  # when the weights do not fit, and are paged in as they are used


def state_bytes(memory: int, weight_bytes: int) -> int:
    """`memory`, here and below, is what the workspace leaves."""
    return max(memory - weight_bytes, min(LEAST_STATE_BYTES, memory // 4))


def with_cache(state: int, cache: int | None, memory: int) -> tuple[int, int]:
    """The budget for all state, and the cache's part of it. Running sequences keep at least their half."""
    if cache is None:
        return state, state // 2
    most = max(state, memory)
    if not 0 <= cache <= most:
        raise LeydenError(
            f"A cache of {cache >> 20:,} MiB does not fit in the {memory >> 20:,} MiB that this machine has left."
        )
    wanted = max(state, cache + state // 2)
    return min(wanted, most), cache


def kv_bytes(layout: StateLayout, tokens: int) -> int:
    pages = (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS
    return pages * layout.page_bytes


def sequence_bytes(layout: StateLayout, tokens: int) -> int:
    return layout.slot_bytes + kv_bytes(layout, tokens)


def longest_sequence(layout: StateLayout, budget: int) -> int:
    pages = (budget - layout.slot_bytes) // max(1, layout.page_bytes)
    if pages <= 0:
        raise LeydenError(f"There is no memory for one sequence: it needs {sequence_bytes(layout, 1) >> 20:,} MiB.")
    return pages * PAGE_TOKENS

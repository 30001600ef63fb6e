"""How much memory is left for the state of sequences, and how long a sequence that allows."""

from leyden.errors import LeydenError
from leyden.models.base import StateLayout
from leyden.ops.backend import PAGE_TOKENS

ENGINE_BYTES = 1 << 30  # the engine's and the server's processes, with a full step's working memory
LEAST_STATE_BYTES = 1 << 30  # when the weights do not fit, and are paged in as they are used


def state_bytes(memory: int, mapped_bytes: int) -> int:
    return max(memory - mapped_bytes - ENGINE_BYTES, min(LEAST_STATE_BYTES, memory // 4))


def sequence_bytes(layout: StateLayout, tokens: int) -> int:
    return layout.slot_bytes + -(-tokens // PAGE_TOKENS) * layout.page_bytes


def longest_sequence(layout: StateLayout, budget: int) -> int:
    tokens = (budget - layout.slot_bytes) // max(1, layout.page_bytes) * PAGE_TOKENS
    if tokens <= 0:
        raise LeydenError(f"There is no memory for one sequence: it needs {sequence_bytes(layout, 1) >> 20:,} MiB.")
    return tokens

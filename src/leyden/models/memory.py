"""The sums of memory: what a model needs by its config alone, and how what is left is shared out."""

from dataclasses import dataclass

from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import LeydenError
from leyden.models.base import StateLayout, head_dim
from leyden.ops.backend import PAGE_TOKENS

LEAST_STATE_BYTES = 1 << 30  # when the weights do not fit, and are paged in as they are used
STEP_TOKENS = 1024
# The server's and the engine's processes, as measured: Python with its modules, a tokenizer, and each tensor's objects.
_PROCESS_BYTES, _BYTES_A_TOKEN_ID, _BYTES_A_TENSOR = 144 << 20, 1500, 1500
_PAGE_TABLE_SHARE = 512


@dataclass(frozen=True)
class Shape:
    """What decides a model's memory. Values are counted over all layers, for one sequence."""

    max_context: int
    vocab_size: int
    hidden: int
    kv_layers: int
    kv_heads: int
    head_dim: int
    step_values: int  # that a step holds at once, for each of its tokens
    conv_values: int = 0
    state_values: int = 0

    @property
    def kv_values(self) -> int:
        """For one token in one layer."""
        return 2 * self.kv_heads * self.head_dim


def attention_shape(config: Config, layers: int, step_values: int) -> Shape:
    heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
    context, vocabulary = config.size("max_position_embeddings"), config.size("vocab_size")
    return Shape(context, vocabulary, config.size("hidden_size"), layers, heads, head_dim(config), step_values)


def layer_kv_bytes(shape: Shape, tokens: int, narrow: bool) -> int:
    values = shape.head_dim + -(-shape.head_dim // 32) * 32
    return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS * shape.kv_heads * (values + 8 if narrow else 2 * values)


def workspace_bytes(shape: Shape, sizes: Sizes, tokens: int) -> int:
    """All that Leyden's processes take besides weights and state, if that many tokens are there to compute."""
    fixed = _PROCESS_BYTES + _BYTES_A_TOKEN_ID * shape.vocab_size + _BYTES_A_TENSOR * sizes.tensors
    return fixed + sizes.weights // _PAGE_TABLE_SHARE + 4 * shape.step_values * min(tokens, STEP_TOKENS)


def grammar_bytes(shape: Shape) -> int:
    """The engine's own tokenizer, which it loads for the first request with tools or a schema."""
    return _BYTES_A_TOKEN_ID * shape.vocab_size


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
    return min(most, max(state, cache + state // 2)), cache


def sequence_bytes(layout: StateLayout, tokens: int) -> int:
    return layout.slot_bytes + -(-tokens // PAGE_TOKENS) * layout.page_bytes


def longest_sequence(layout: StateLayout, budget: int) -> int:
    tokens = (budget - layout.slot_bytes) // max(1, layout.page_bytes) * PAGE_TOKENS
    if tokens <= 0:
        raise LeydenError(f"There is no memory for one sequence: it needs {sequence_bytes(layout, 1) >> 20:,} MiB.")
    return tokens

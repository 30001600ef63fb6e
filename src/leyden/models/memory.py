"""The sums of memory: what a model needs by its config alone, and how what is left is shared out."""

from collections.abc import Sequence
from dataclasses import dataclass

from leyden.backends.base import PAGE_TOKENS, SMALL_STEP_TOKENS
from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import LeydenError
from leyden.models.base import StateLayout, head_dim

LEAST_STATE_BYTES = 1 << 30  # when the weights do not fit, and are paged in as they are used
STEP_TOKENS = 1024
# Measured on idle processes: the server's and the engine's Python with its modules, and each tensor's objects.
_PROCESS_BYTES, _BYTES_A_TENSOR = 84 << 20, 1300
# And for each token id: a loaded tokenizer, and the peak while one is parsed.
_TOKENIZER_BYTES, _PARSER_BYTES = 360, 1800
_PAGE_TABLE_SHARE = 512  # 8 bytes for a page of 4 KiB


@dataclass(frozen=True)
class Shape:
    """What decides a model's memory. Values are counted over all layers, for one sequence."""

    max_context: int
    vocab_size: int
    hidden: int
    kv_layers: int
    kv_heads: int
    head_dim: int
    step_values: int  # for each token of a step: the most outputs of ops that are alive at once
    conv_values: int = 0
    state_values: int = 0
    output_values: int = 0  # for each token: the outputs of all the ops in `forward`
    scratch_values: int = 0  # for each token: what the kernels keep for themselves, in units of 4 bytes

    @property
    def kv_values(self) -> int:
        """For one token in one layer."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Cost:
    """One mixer's share of a Shape."""

    outputs: int
    alive: int
    scratch: int = 0  # which all mixers of one kind share
    attends: bool = False
    conv: int = 0
    state: int = 0


def stack_shape(config: Config, blocks: Sequence[Cost], predictor: bool = False) -> Shape:
    """Each block adds a norm and a sum to its mixer's outputs. A predictor's input takes 8 rows at once."""
    hidden = config.size("hidden_size")
    return Shape(
        config.size("max_position_embeddings"),
        config.size("vocab_size"),
        hidden,
        kv_layers=sum(block.attends for block in blocks),
        kv_heads=config.size("num_key_value_heads", config.size("num_attention_heads")),
        head_dim=head_dim(config),
        step_values=max(8 * hidden * predictor, *(2 * hidden + block.alive for block in blocks)),
        conv_values=sum(block.conv for block in blocks),
        state_values=sum(block.state for block in blocks),
        output_values=2 * hidden + sum(2 * hidden + block.outputs for block in blocks),
        scratch_values=hidden * predictor + sum(block.scratch for block in set(blocks)),
    )


def layer_kv_bytes(shape: Shape, tokens: int, narrow: bool) -> int:
    values = shape.head_dim + -(-shape.head_dim // 32) * 32
    return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS * shape.kv_heads * (values + 8 if narrow else 2 * values)


def workspace_bytes(shape: Shape, sizes: Sizes, tokens: int) -> int:
    """All that Leyden's processes take besides weights and state, if that many tokens are there to compute."""
    idle = _PROCESS_BYTES + _TOKENIZER_BYTES * shape.vocab_size + _BYTES_A_TENSOR * sizes.tensors
    large, small = min(tokens, STEP_TOKENS), min(tokens, SMALL_STEP_TOKENS)
    arena = max(large * shape.step_values, small * shape.output_values)
    heap = shape.output_values  # one token's outputs are too small for the arena, and come from malloc
    return idle + sizes.weights // _PAGE_TABLE_SHARE + 4 * (arena + heap + large * shape.scratch_values)


def grammar_bytes(shape: Shape) -> int:
    """The peak while the engine loads its own tokenizer, for the first request with tools or a schema.

    It also covers the server's peak as it loads its own, which is over before the first step.
    """
    return _PARSER_BYTES * shape.vocab_size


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

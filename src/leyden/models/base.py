"""What every model offers the engine, and the layers that architectures share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.ops.backend import Backend, Batch, Rotation, Store, Tensor


@dataclass
class StateLayout:
    """The bytes that each layer keeps: in a page for every PAGE_TOKENS tokens, and in a sequence's one slot."""

    page_parts: list[int] = field(default_factory=list)
    slot_parts: list[int] = field(default_factory=list)

    def declare_kv(self, page_bytes: int) -> int:
        self.page_parts.append(page_bytes)
        return len(self.page_parts) - 1

    def declare_recurrent(self, floats: int) -> int:
        self.slot_parts.append(4 * floats)
        return len(self.slot_parts) - 1

    @property
    def page_bytes(self) -> int:
        return sum(self.page_parts)

    @property
    def slot_bytes(self) -> int:
        return sum(self.slot_parts)


@dataclass(frozen=True)
class State:
    pages: Store
    slots: Store


class Predictor(Protocol):
    """A small model beside the main one. From a token and the hidden row before it, it guesses the token's own."""

    def remember(self, tokens: Sequence[int], hidden: Tensor, state: State, batch: Batch) -> None:
        """Takes in tokens that the main model has computed, with their hidden rows."""

    def forward(self, tokens: Sequence[int], before: Tensor | None, state: State, batch: Batch) -> Tensor:
        """For one token a sequence. Without `before`, it goes on from the main model's last row."""

    def logits(self, hidden: Tensor, seen: Iterable[int]) -> Tensor:
        """Tokens that are rare and not among those `seen` may be left out, at minus infinity."""


class Model(Protocol):
    vocab_size: int
    max_context: int
    layout: StateLayout

    def forward(self, tokens: Sequence[int], state: State, batch: Batch) -> Tensor:
        """Advances each sequence's state by its tokens, and gives the hidden rows that the head reads."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def load_predictor(self) -> Predictor | None:
        """The checkpoint's multi-token predictor, whose state this adds to the layout."""


class Linear:
    def __init__(self, at: str, outputs: int, inputs: int, weights: Weights, ops: Backend, exact: bool = False) -> None:
        self.ops, self.weight = ops, ops.matrix(weights.matrix(at, outputs, inputs), exact)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight)


class RmsNorm:
    def __init__(self, at: str, width: int, eps: float, weights: Weights, ops: Backend, groups: int = 1) -> None:
        self.ops, self.eps, self.groups = ops, eps, groups
        self.weight = ops.constant(weights.floats(f"{at}.weight", width))

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, self.groups)


def head_dim(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


class Attention:
    """Grouped-query causal attention."""

    def __init__(
        self, at: str, config: Config, weights: Weights, ops: Backend, layout: StateLayout, skip: int = 0
    ) -> None:
        config.expect("attention_bias", False)
        config.expect("sliding_window")
        hidden, self.head_dim = config.size("hidden_size"), head_dim(config)
        kv_heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
        heads = config.multiple("num_attention_heads", kv_heads)
        self.ops, self.skip = ops, skip
        self.q_proj = Linear(f"{at}.q_proj", heads * self.head_dim, hidden, weights, ops)
        self.k_proj = Linear(f"{at}.k_proj", kv_heads * self.head_dim, hidden, weights, ops)
        self.v_proj = Linear(f"{at}.v_proj", kv_heads * self.head_dim, hidden, weights, ops)
        self.o_proj = Linear(f"{at}.o_proj", hidden, heads * self.head_dim, weights, ops)
        self.kv = layout.declare_kv(ops.page_bytes(kv_heads, self.head_dim))

    def __call__(self, x: Tensor, state: State, batch: Batch, rotation: Rotation | None = None) -> Tensor:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if rotation is not None:
            q, k = self.ops.rope(q, rotation), self.ops.rope(k, rotation)
        return self.o_proj(self.ops.attention(q, k, v, self.head_dim, state.pages.part(self.kv), batch, self.skip))

    def remember(self, x: Tensor, state: State, batch: Batch) -> None:
        self.ops.remember(self.k_proj(x), self.v_proj(x), self.head_dim, state.pages.part(self.kv), batch)

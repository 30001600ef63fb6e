"""Grouped-query attention."""

import math
from dataclasses import dataclass
from typing import Self

from leyden.backends.base import CAUSAL, PAGE_TOKENS, AttentionMask, Batch, Rotary, StatePart, Tensor
from leyden.checkpoint.config import Config
from leyden.models.base import BlockKind, ModelState
from leyden.models.layers.base import Builder, MixerConfig
from leyden.models.layers.linear import Linear
from leyden.models.layers.norm import RmsNorm
from leyden.models.layers.rotary import head_dim

MOST_WINDOWED_ROWS = 65  # of one sequence at a time, through a layer with a window: a token and the most drafts


@dataclass(frozen=True)
class AttentionConfig(MixerConfig):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    bias: bool  # on queries, keys and values
    head_norms: bool  # on queries and keys
    gated: bool  # each head's query is followed by a gate for its result
    mask: AttentionMask = CAUSAL
    sinks: bool = False

    @classmethod
    def parse(
        cls,
        config: Config,
        *,
        rotary: Rotary | None,
        bias: bool = False,
        head_norms: bool = False,
        gated: bool = False,
    ) -> Self:
        config.expect("attention_bias", False)
        if config.flag("use_sliding_window", True):
            config.expect("sliding_window")
        kv_heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
        heads = config.multiple("num_attention_heads", kv_heads)
        return cls(heads, kv_heads, head_dim(config), rotary, bias, head_norms, gated)

    def build(self, name: str, builder: Builder) -> "Attention":
        return Attention(name, self, builder)


class Attention:
    kind: BlockKind = "attention"

    def __init__(self, name: str, config: AttentionConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.config = config

        hidden = builder.hidden_size
        q_width = config.heads * config.head_dim
        kv_width = config.kv_heads * config.head_dim
        gate_width = q_width if config.gated else 0
        self.q_proj = Linear(f"{name}.q_proj", q_width + gate_width, hidden, builder, bias=config.bias)
        self.k_proj = Linear(f"{name}.k_proj", kv_width, hidden, builder, bias=config.bias)
        self.v_proj = Linear(f"{name}.v_proj", kv_width, hidden, builder, bias=config.bias)
        self.o_proj = Linear(f"{name}.o_proj", hidden, q_width, builder)
        self.q_norm = self.k_norm = None
        if config.head_norms:
            self.q_norm = RmsNorm(f"{name}.q_norm", config.head_dim, builder, heads=config.heads)
            self.k_norm = RmsNorm(f"{name}.k_norm", config.head_dim, builder, heads=config.kv_heads)
        self.sinks = builder.vector(f"{name}.attention_sink_bias", config.heads) if config.sinks else None

        page_bytes = builder.ops.page_bytes(config.kv_heads, config.head_dim)
        self.ring = config.mask.window > 0
        if self.ring:
            pages = math.ceil((config.mask.window - 1 + MOST_WINDOWED_ROWS) / PAGE_TOKENS)
            self.kv = builder.layout.declare_in_slot(pages * page_bytes)
        else:
            self.kv = builder.layout.declare_kv(page_bytes)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops, config = self.ops, self.config
        q = self.q_proj(x)
        if config.gated:
            q, gate = ops.unzip(q, config.head_dim)
        q = self._norm_and_rotate(q, self.q_norm, batch)
        k = self._norm_and_rotate(self.k_proj(x), self.k_norm, batch)
        y = ops.attention(q, k, self.v_proj(x), config.head_dim, self._cache(state), batch, config.mask, self.sinks)
        if config.gated:
            y = ops.sigmoid_gate(y, gate)
        return self.o_proj(y)

    def remember(self, x: Tensor, state: ModelState, batch: Batch) -> None:
        """Stores keys and values, for rows whose own result is not needed."""
        k = self._norm_and_rotate(self.k_proj(x), self.k_norm, batch)
        self.ops.remember(k, self.v_proj(x), self.config.head_dim, self._cache(state), batch, self.ring)

    def _cache(self, state: ModelState) -> StatePart:
        return (state.slots if self.ring else state.pages).part(self.kv)

    def _norm_and_rotate(self, x: Tensor, norm: RmsNorm | None, batch: Batch) -> Tensor:
        if norm:
            x = norm(x)
        if rotary := self.config.rotary:
            x = self.ops.rope(x, rotary, self.config.head_dim, batch)
        return x

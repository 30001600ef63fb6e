"""The layers that architectures share. Each takes the name under which its weights are stored."""

import math
from dataclasses import dataclass
from typing import Protocol

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models.base import BlockKind, ModelState, StateLayout, head_dim
from leyden.models.memory import Cost


class Mixer(Protocol):
    kind: BlockKind

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class Parts:
    """What layers are built from."""

    config: Config
    weights: Weights
    ops: Backend
    layout: StateLayout
    eps: float
    norm_offset: int = 0  # added to a norm's stored weights

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.constant(self.weights.floats(name, size))

    def decay_rates(self, name: str, heads: int) -> Tensor:
        return self.ops.constant([-math.exp(min(log, 80)) for log in self.weights.floats(name, heads)])

    def taps(self, name: str, channels: int, count: int) -> Tensor:
        return self.ops.constant(self.weights.floats(name, channels, 1, count)[:, 0].T)


class Linear:
    def __init__(
        self, at: str, outputs: int, inputs: int, parts: Parts, exact: bool = False, bias: bool = False
    ) -> None:
        self.ops, self.weight = parts.ops, parts.ops.matrix(parts.weights.matrix(at, outputs, inputs), exact)
        self.bias = parts.vector(f"{at}.bias", outputs) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.ops.linear(x, self.weight)
        return y if self.bias is None else self.ops.add(y, self.bias)


class RmsNorm:
    """Over `groups` parts of the width, or over each of `heads` that share their weights."""

    def __init__(self, at: str, width: int, parts: Parts, groups: int = 1, heads: int = 1) -> None:
        self.ops, self.eps, self.groups = parts.ops, parts.eps, groups * heads
        weight = parts.weights.floats(f"{at}.weight", width) + parts.norm_offset
        self.weight = parts.ops.constant(weight[None].repeat(heads, axis=0).ravel())

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, self.groups)


@dataclass(frozen=True)
class AttentionStyle:
    frequencies: tuple[float, ...] = ()  # of rotary positions
    interleaved: bool = False
    bias: bool = False  # on queries, keys and values
    head_norms: bool = False
    gated: bool = False  # each head's query is followed by a gate for its result


class Attention:
    """Grouped-query causal attention."""

    kind: BlockKind = "attention"

    def __init__(self, at: str, parts: Parts, style: AttentionStyle, skip: int = 0) -> None:
        config, hidden = parts.config, parts.hidden
        config.expect("attention_bias", False)
        if config.flag("use_sliding_window", True):
            config.expect("sliding_window")
        size = self.head_dim = head_dim(config)
        kv_heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
        heads = config.multiple("num_attention_heads", kv_heads)
        self.ops, self.style, self.skip = parts.ops, style, skip
        self.q_proj = Linear(f"{at}.q_proj", heads * size * (1 + style.gated), hidden, parts, bias=style.bias)
        self.k_proj = Linear(f"{at}.k_proj", kv_heads * size, hidden, parts, bias=style.bias)
        self.v_proj = Linear(f"{at}.v_proj", kv_heads * size, hidden, parts, bias=style.bias)
        self.o_proj = Linear(f"{at}.o_proj", hidden, heads * size, parts)
        self.q_norm = RmsNorm(f"{at}.q_norm", size, parts, heads=heads) if style.head_norms else None
        self.k_norm = RmsNorm(f"{at}.k_norm", size, parts, heads=kv_heads) if style.head_norms else None
        self.kv = parts.layout.declare_kv(parts.ops.page_bytes(kv_heads, size))

    @staticmethod
    def cost(config: Config, style: AttentionStyle, rotary: bool) -> Cost:
        hidden, heads, gated = config.size("hidden_size"), config.size("num_attention_heads"), style.gated
        q, k = heads * head_dim(config), config.size("num_key_value_heads", heads) * head_dim(config)
        outputs = (
            (2 + 4 * gated) * q + 2 * k + (rotary + style.head_norms) * (q + k) + style.bias * (q + 2 * k) + hidden
        )
        placing = (2 + gated) * q + max(q * style.head_norms, 2 * k)
        return Cost(outputs, max(placing * rotary, (2 + gated) * q + k + max(k, gated * q + hidden)), attends=True)

    def _placed(self, x: Tensor, norm: RmsNorm | None, batch: Batch) -> Tensor:
        style, x = self.style, norm(x) if norm else x
        return self.ops.rope(x, style.frequencies, self.head_dim, style.interleaved, batch) if style.frequencies else x

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        q, gate = ops.unzip(self.q_proj(x), self.head_dim) if self.style.gated else (self.q_proj(x), None)
        q, k = self._placed(q, self.q_norm, batch), self._placed(self.k_proj(x), self.k_norm, batch)
        y = ops.attention(q, k, self.v_proj(x), self.head_dim, state.pages.part(self.kv), batch, self.skip)
        return self.o_proj(y if gate is None else ops.sigmoid_gate(y, gate))

    def remember(self, x: Tensor, state: ModelState, batch: Batch) -> None:
        k = self._placed(self.k_proj(x), self.k_norm, batch)
        self.ops.remember(k, self.v_proj(x), self.head_dim, state.pages.part(self.kv), batch)


class SwiGlu:
    kind: BlockKind = "dense"

    def __init__(self, at: str, parts: Parts, size_key: str = "intermediate_size") -> None:
        parts.config.expect("hidden_act", "silu")
        parts.config.expect("mlp_bias", False)
        hidden, inner = parts.hidden, parts.config.size(size_key)
        self.ops = parts.ops
        self.gate_proj = Linear(f"{at}.gate_proj", inner, hidden, parts)
        self.up_proj = Linear(f"{at}.up_proj", inner, hidden, parts)
        self.down_proj = Linear(f"{at}.down_proj", hidden, inner, parts)

    @staticmethod
    def cost(config: Config, size_key: str = "intermediate_size") -> Cost:
        hidden, inner = config.size("hidden_size"), config.size(size_key)
        return Cost(3 * inner + hidden, max(3 * inner, inner + hidden), inner // 2)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        return self.down_proj(self.ops.silu_gate(self.up_proj(x), self.gate_proj(x)))


def experts_chosen(config: Config, count: int) -> int:
    if (chosen := config.size("num_experts_per_tok")) > count:
        raise config.refuse("num_experts_per_tok", f"but there are only {count} experts")
    return chosen


class SoftmaxMoe:
    """SwiGLU experts, as Qwen has them. A shared one has a gate of its own."""

    kind: BlockKind = "experts"

    def __init__(self, at: str, parts: Parts, normalise: bool, shared: bool) -> None:
        config, matrix, hidden = parts.config, parts.weights.matrix, parts.hidden
        config.expect("hidden_act", "silu")
        config.expect("decoder_sparse_step", 1)
        config.expect("mlp_only_layers", [])
        count, inner = config.size("num_experts", config.get("num_local_experts")), config.size("moe_intermediate_size")
        self.ops, self.top_k, self.normalise = parts.ops, experts_chosen(config, count), normalise
        self.gate = Linear(f"{at}.gate", count, hidden, parts, exact=True)  # a flipped choice is a large error
        self.no_bias = parts.ops.constant([0] * count)
        self.experts = parts.ops.experts(
            [matrix(f"{at}.experts.{e}.up_proj", inner, hidden) for e in range(count)],
            [matrix(f"{at}.experts.{e}.down_proj", hidden, inner) for e in range(count)],
            [matrix(f"{at}.experts.{e}.gate_proj", inner, hidden) for e in range(count)],
        )
        self.shared = shared and (
            SwiGlu(f"{at}.shared_expert", parts, "shared_expert_intermediate_size"),
            Linear(f"{at}.shared_expert_gate", 1, hidden, parts, exact=True),
        )

    @staticmethod
    def cost(config: Config, shared: bool) -> Cost:
        hidden, picks = config.size("hidden_size"), config.size("num_experts_per_tok")
        outputs, alive = config.size("num_experts", config.get("num_local_experts")) + picks + hidden, hidden
        if shared:
            expert = SwiGlu.cost(config, "shared_expert_intermediate_size")
            outputs, alive = outputs + expert.outputs + 1 + 2 * hidden, hidden + max(expert.alive, 2 * hidden)
        # The router's input; and for each pick its two inner rows, one of them encoded, and its result.
        return Cost(outputs, alive, hidden + picks * (config.size("moe_intermediate_size") * 5 // 2 + hidden))

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        y = ops.moe(x, self.experts, ops.route(self.gate(x), self.no_bias, self.top_k, self.normalise, 1, softmax=True))
        if not self.shared:
            return y
        expert, gate = self.shared
        return ops.add(y, ops.sigmoid_gate(expert(x, state, batch), gate(x)))

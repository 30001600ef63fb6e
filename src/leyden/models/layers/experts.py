"""A mixture of SwiGLU experts, as Qwen has them."""

from dataclasses import dataclass
from typing import Self

from leyden.backends.base import Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.models.base import BlockKind, ModelState
from leyden.models.layers.base import Builder, MixerConfig
from leyden.models.layers.linear import Linear
from leyden.models.layers.swiglu import SwiGluConfig


def experts_per_token(config: Config, experts: int) -> int:
    chosen = config.size("num_experts_per_tok")
    if chosen > experts:
        raise config.refuse("num_experts_per_tok", f"but there are only {experts} experts")
    return chosen


@dataclass(frozen=True)
class SoftmaxMoeConfig(MixerConfig):
    experts: int
    top_k: int
    inner_size: int
    normalise: bool  # the chosen experts' weights add up to 1
    shared: SwiGluConfig | None  # an expert that every token goes through

    @classmethod
    def parse(cls, config: Config, *, normalise: bool, shared: bool) -> Self:
        config.expect("hidden_act", "silu")
        config.expect("decoder_sparse_step", 1)
        config.expect("mlp_only_layers", [])
        experts = config.size("num_experts", config.get("num_local_experts"))
        return cls(
            experts=experts,
            inner_size=config.size("moe_intermediate_size"),
            top_k=experts_per_token(config, experts),
            normalise=normalise,
            shared=SwiGluConfig.parse(config, "shared_expert_intermediate_size") if shared else None,
        )

    def build(self, name: str, builder: Builder) -> "SoftmaxMoe":
        return SoftmaxMoe(name, self, builder)


class SoftmaxMoe:
    kind: BlockKind = "experts"

    def __init__(self, name: str, config: SoftmaxMoeConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.config = config

        hidden, inner = builder.hidden_size, config.inner_size
        # The router is exact, because a flipped choice is a large error.
        self.router = Linear(f"{name}.gate", config.experts, hidden, builder, exact=True)
        self.no_bias = builder.zeros(config.experts)
        self.experts = builder.ops.experts(
            builder.weights.experts(f"{name}.experts", "up_proj", config.experts, inner, hidden),
            builder.weights.experts(f"{name}.experts", "down_proj", config.experts, hidden, inner),
            builder.weights.experts(f"{name}.experts", "gate_proj", config.experts, inner, hidden),
        )
        if config.shared:
            self.shared_expert = config.shared.build(f"{name}.shared_expert", builder)
            self.shared_gate = Linear(f"{name}.shared_expert_gate", 1, hidden, builder, exact=True)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops, config = self.ops, self.config
        routing = ops.route(self.router(x), self.no_bias, config.top_k, config.normalise, scale=1, softmax=True)
        routed = ops.moe(x, self.experts, routing)
        if not config.shared:
            return routed
        shared = ops.sigmoid_gate(self.shared_expert(x, state, batch), self.shared_gate(x))
        return ops.add(routed, shared)

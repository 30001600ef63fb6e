"""The gated MLP of Llama and Qwen."""

from dataclasses import dataclass
from typing import Self

from leyden.backends.base import Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.models.base import BlockKind, ModelState
from leyden.models.layers.base import Builder, MixerConfig
from leyden.models.layers.linear import Linear


@dataclass(frozen=True)
class SwiGluConfig(MixerConfig):
    inner_size: int

    @classmethod
    def parse(cls, config: Config, size_key: str = "intermediate_size") -> Self:
        config.expect("hidden_act", "silu")
        config.expect("mlp_bias", False)
        return cls(config.size(size_key))

    def build(self, name: str, builder: Builder) -> "SwiGlu":
        return SwiGlu(name, self, builder)


class SwiGlu:
    kind: BlockKind = "dense"

    def __init__(self, name: str, config: SwiGluConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.gate_proj = Linear(f"{name}.gate_proj", config.inner_size, builder.hidden_size, builder)
        self.up_proj = Linear(f"{name}.up_proj", config.inner_size, builder.hidden_size, builder)
        self.down_proj = Linear(f"{name}.down_proj", builder.hidden_size, config.inner_size, builder)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        y = self.ops.silu_gate(self.up_proj(x), self.gate_proj(x))
        return self.down_proj(y)

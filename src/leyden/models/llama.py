"""Llama, Qwen2 and Qwen3: attention with rotary positions, then a SwiGLU MLP or experts, in every layer."""

from dataclasses import dataclass
from typing import Self

from leyden.backends.base import Backend
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import WeightSource
from leyden.models.config import ModelConfig, layer_count
from leyden.models.decoder import Decoder, transformer_layer
from leyden.models.layers.attention import AttentionConfig
from leyden.models.layers.base import Builder, MixerConfig
from leyden.models.layers.experts import SoftmaxMoeConfig
from leyden.models.layers.rotary import max_context, parse_rotary
from leyden.models.layers.swiglu import SwiGluConfig


@dataclass(frozen=True)
class LlamaConfig(ModelConfig):
    layers: int
    attention: AttentionConfig
    mlp: MixerConfig

    @classmethod
    def parse(cls, config: Config) -> Self:
        model_type = config.get("model_type")
        attention = AttentionConfig.parse(
            config,
            rotary=parse_rotary(config, interleaved=config.flag("rope_interleaved", False)),
            bias=model_type == "qwen2",
            head_norms=model_type in ("qwen3", "qwen3_moe"),
        )
        mlp: MixerConfig
        if model_type == "qwen3_moe":
            mlp = SoftmaxMoeConfig.parse(config, normalise=config.flag("norm_topk_prob", False), shared=False)
        else:
            mlp = SwiGluConfig.parse(config)
        return cls(
            vocab_size=config.size("vocab_size"),
            hidden_size=config.size("hidden_size"),
            max_context=max_context(config),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            tied_head=config.flag("tie_word_embeddings", False),
            layers=layer_count(config),
            attention=attention,
            mlp=mlp,
        )

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        return (self.attention, self.mlp) * self.layers

    def build(self, weights: WeightSource, ops: Backend) -> "Llama":
        return Llama(self, weights, ops)


class Llama(Decoder):
    def __init__(self, config: LlamaConfig, weights: WeightSource, ops: Backend) -> None:
        builder = Builder(weights, ops, config.hidden_size, config.norm_eps)
        blocks = []
        for index in range(config.layers):
            name = f"model.layers.{index}"
            attention = config.attention.build(f"{name}.self_attn", builder)
            mlp = config.mlp.build(f"{name}.mlp", builder)
            blocks += transformer_layer(name, attention, mlp, builder)
        super().__init__(config, builder, blocks, embeddings_name="model.embed_tokens", norm_name="model.norm")

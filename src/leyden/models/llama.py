"""Llama, Qwen2 and Qwen3: attention with rotary positions, then a SwiGLU MLP or experts, in every layer."""

from dataclasses import replace

from leyden.backends.base import Backend
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models.base import StateLayout
from leyden.models.decoder import Decoder, layer_blocks, layer_count
from leyden.models.layers import Attention, AttentionStyle, Mixer, Parts, SoftmaxMoe, SwiGlu
from leyden.models.memory import Shape, stack_shape
from leyden.models.rotary import rope_frequencies


def _style(config: Config) -> AttentionStyle:
    kind, interleaved = config.get("model_type"), config.flag("rope_interleaved", False)
    return AttentionStyle(interleaved=interleaved, bias=kind == "qwen2", head_norms=kind in ("qwen3", "qwen3_moe"))


def shape(config: Config) -> Shape:
    mlp = SoftmaxMoe.cost(config, shared=False) if config.get("model_type") == "qwen3_moe" else SwiGlu.cost(config)
    return stack_shape(config, [Attention.cost(config, _style(config), rotary=True), mlp] * layer_count(config))


def build(config: Config, weights: Weights, ops: Backend) -> Decoder:
    parts = Parts(config, weights, ops, StateLayout(), config.number("rms_norm_eps", 1e-6))
    style = replace(_style(config), frequencies=rope_frequencies(config))

    def mlp(at: str) -> Mixer:
        if config.get("model_type") == "qwen3_moe":
            return SoftmaxMoe(at, parts, config.flag("norm_topk_prob", False), shared=False)
        return SwiGlu(at, parts)

    blocks = []
    for at in (f"model.layers.{n}" for n in range(layer_count(config))):
        blocks += layer_blocks(at, parts, Attention(f"{at}.self_attn", parts, style), mlp(f"{at}.mlp"))
    return Decoder(parts, "model.embed_tokens", blocks, "model.norm", config.flag("tie_word_embeddings", False))

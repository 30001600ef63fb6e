"""The text model of Qwen3.5 and 3.6: each layer is Gated DeltaNet or gated attention, then an MLP or experts."""

from dataclasses import dataclass, replace
from typing import Self

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import WeightSource
from leyden.errors import CheckpointError
from leyden.models.base import BlockKind, ModelState
from leyden.models.config import ModelConfig, layer_count
from leyden.models.decoder import Decoder, transformer_layer
from leyden.models.drafters.mtp import Mtp, MtpConfig, MtpNames, UnusableMtp
from leyden.models.layers.attention import AttentionConfig
from leyden.models.layers.base import Builder, MixerConfig, RecurrentConfig
from leyden.models.layers.experts import SoftmaxMoeConfig
from leyden.models.layers.linear import Linear
from leyden.models.layers.norm import RmsNorm
from leyden.models.layers.rotary import max_context, parse_rotary
from leyden.models.layers.swiglu import SwiGluConfig


@dataclass(frozen=True)
class DeltaNetConfig(RecurrentConfig):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_taps: int
    tiled: bool  # value heads take the key heads in turn, the order in which a GGUF has them

    @classmethod
    def parse(cls, config: Config) -> Self:
        config.expect("hidden_act", "silu")
        config.expect("output_gate_type", "swish", "silu")
        key_heads = config.size("linear_num_key_heads")
        return cls(
            key_heads=key_heads,
            key_dim=config.size("linear_key_head_dim"),
            value_heads=config.multiple("linear_num_value_heads", key_heads),
            value_dim=config.size("linear_value_head_dim"),
            conv_taps=config.size("linear_conv_kernel_dim"),
            tiled=config.flag("linear_value_heads_tiled", False),
        )

    @property
    def inner_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """Queries, keys and values go through the convolution side by side."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.inner_size

    @property
    def conv_values(self) -> int:
        return (self.conv_taps - 1) * sum(self.qkv_widths)

    @property
    def state_values(self) -> int:
        return self.inner_size * self.key_dim

    def build(self, name: str, builder: Builder) -> "DeltaNet":
        return DeltaNet(name, self, builder)


class DeltaNet:
    kind: BlockKind = "recurrent"

    def __init__(self, name: str, config: DeltaNetConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.key_heads = config.key_heads
        self.tiled = config.tiled
        self.qkv_widths = config.qkv_widths

        hidden = builder.hidden_size
        channels = sum(self.qkv_widths)
        self.in_proj_qkv = Linear(f"{name}.in_proj_qkv", channels, hidden, builder)
        self.in_proj_z = Linear(f"{name}.in_proj_z", config.inner_size, hidden, builder)
        self.in_proj_a = Linear(f"{name}.in_proj_a", config.value_heads, hidden, builder)
        self.in_proj_b = Linear(f"{name}.in_proj_b", config.value_heads, hidden, builder)
        self.taps = builder.conv_taps(f"{name}.conv1d.weight", channels, config.conv_taps)
        self.no_bias = builder.zeros(channels)
        self.a = builder.decay_rates(f"{name}.A_log", config.value_heads)
        self.dt_bias = builder.vector(f"{name}.dt_bias", config.value_heads)
        # The one norm of this family whose weights are stored as they are used.
        self.norm = RmsNorm(f"{name}.norm", config.value_dim, replace(builder, norm_offset=0), heads=config.value_heads)
        self.out_proj = Linear(f"{name}.out_proj", hidden, config.inner_size, builder)
        self.conv_state = builder.layout.declare_recurrent(config.conv_values)
        self.delta_state = builder.layout.declare_recurrent(config.state_values)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        conv_state = state.slots.part(self.conv_state)
        delta_state = state.slots.part(self.delta_state)

        qkv = ops.conv(self.in_proj_qkv(x), self.taps, self.no_bias, conv_state, batch)
        q, k, v = ops.split(qkv, *self.qkv_widths)
        dt = self.in_proj_a(x)
        beta = self.in_proj_b(x)
        y = ops.delta(q, k, v, dt, beta, self.a, self.dt_bias, self.key_heads, self.tiled, delta_state, batch)
        return self.out_proj(ops.silu_gate(self.norm(y), self.in_proj_z(x)))


_MTP_NAMES = MtpNames(
    token_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    attention_norm="mtp.layers.0.input_layernorm",
    attention="mtp.layers.0.self_attn",
    mlp_norm="mtp.layers.0.post_attention_layernorm",
    mlp="mtp.layers.0.mlp",
    final_norm="mtp.norm",
)


def _layer_types(text: Config) -> list[str]:
    count = layer_count(text)
    interval = text.size("full_attention_interval", 4)
    kinds = text.get("layer_types")
    if kinds is None:
        return ["linear_attention" if number % interval else "full_attention" for number in range(1, count + 1)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise text.refuse("layer_types", f"which is not a list of {count} layers")
    for kind in kinds:
        if kind not in ("full_attention", "linear_attention"):
            raise text.refuse("layer_types", f"and Leyden does not run layers of the kind {kind!r}")
    return kinds


def _parse_mtp(text: Config, attention: AttentionConfig, mlp: MixerConfig) -> MtpConfig | UnusableMtp:
    try:
        text.expect("mtp_use_dedicated_embeddings", False)
    except CheckpointError as error:
        return UnusableMtp(str(error))
    return MtpConfig(attention, mlp)


@dataclass(frozen=True)
class Qwen35Config(ModelConfig):
    layers: tuple[AttentionConfig | DeltaNetConfig, ...]  # each is followed by `mlp`
    mlp: MixerConfig
    mtp: MtpConfig | UnusableMtp

    @classmethod
    def parse(cls, config: Config) -> Self:
        text = config.section("text_config") if config.get("text_config") else config
        text.expect("attn_output_gate", True)
        # With text alone, the three axes of its positions are equal, and so amount to plain rotary ones.
        rotary = parse_rotary(text, default_share=0.25)
        attention = AttentionConfig.parse(text, rotary=rotary, head_norms=True, gated=True)
        delta_net = DeltaNetConfig.parse(text)
        mlp: MixerConfig
        if "moe" in config.get("model_type"):
            mlp = SoftmaxMoeConfig.parse(text, normalise=True, shared=True)
        else:
            mlp = SwiGluConfig.parse(text)
        return cls(
            vocab_size=text.size("vocab_size"),
            hidden_size=text.size("hidden_size"),
            max_context=max_context(text),
            norm_eps=text.number("rms_norm_eps", 1e-6),
            tied_head=config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False)),
            layers=tuple(attention if kind == "full_attention" else delta_net for kind in _layer_types(text)),
            mlp=mlp,
            mtp=_parse_mtp(text, attention, mlp),
        )

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        return tuple(mixer for layer in self.layers for mixer in (layer, self.mlp))

    def build(self, weights: WeightSource, ops: Backend) -> "Qwen35":
        return Qwen35(self, weights, ops)


class Qwen35(Decoder):
    def __init__(self, config: Qwen35Config, weights: WeightSource, ops: Backend) -> None:
        self.config = config
        builder = Builder(weights, ops, config.hidden_size, config.norm_eps, norm_offset=1)
        # Beside a picture model, the text model lies one level down.
        root = "model" if "model.embed_tokens.weight" in weights else "model.language_model"
        blocks = []
        for index, layer in enumerate(config.layers):
            name = f"{root}.layers.{index}"
            module = "self_attn" if isinstance(layer, AttentionConfig) else "linear_attn"
            mixer = layer.build(f"{name}.{module}", builder)
            mlp = config.mlp.build(f"{name}.mlp", builder)
            blocks += transformer_layer(name, mixer, mlp, builder)
        super().__init__(config, builder, blocks, embeddings_name=f"{root}.embed_tokens", norm_name=f"{root}.norm")

    def load_predictor(self) -> Mtp | None:
        if f"{_MTP_NAMES.final_norm}.weight" not in self.builder.weights:
            return None
        return Mtp(self, self.config.mtp, _MTP_NAMES)

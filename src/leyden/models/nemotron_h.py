"""Nemotron-H: each block is one mixer (Mamba-2, a mixture of experts, an MLP, or attention without positions)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import WeightSource
from leyden.errors import CheckpointError
from leyden.models.base import BlockKind, ModelState
from leyden.models.config import MAX_LAYERS, ModelConfig
from leyden.models.decoder import Block, Decoder
from leyden.models.drafters.mtp import Mtp, MtpConfig, MtpNames, UnusableMtp
from leyden.models.layers.attention import AttentionConfig
from leyden.models.layers.base import Builder, MixerConfig, RecurrentConfig
from leyden.models.layers.experts import experts_per_token
from leyden.models.layers.linear import Linear
from leyden.models.layers.norm import RmsNorm


@dataclass(frozen=True)
class MambaConfig(RecurrentConfig):
    heads: int
    head_dim: int
    groups: int  # of heads that share their b and c
    state_size: int
    conv_taps: int

    @classmethod
    def parse(cls, config: Config) -> Self:
        config.expect("mamba_hidden_act", "silu")
        config.expect("mamba_proj_bias", False)
        config.expect("use_bias", False)
        config.expect("use_conv_bias", True)
        config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
        groups = config.size("n_groups")
        return cls(
            heads=config.multiple("mamba_num_heads", groups),
            head_dim=config.size("mamba_head_dim"),
            groups=groups,
            state_size=config.size("ssm_state_size"),
            conv_taps=config.size("conv_kernel"),
        )

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def xbc_widths(self) -> tuple[int, int, int]:
        """x, b and c go through the convolution side by side."""
        return self.inner_size, self.groups * self.state_size, self.groups * self.state_size

    @property
    def conv_values(self) -> int:
        return (self.conv_taps - 1) * sum(self.xbc_widths)

    @property
    def state_values(self) -> int:
        return self.inner_size * self.state_size

    def build(self, name: str, builder: Builder) -> "Mamba":
        return Mamba(name, self, builder)


class Mamba:
    kind: BlockKind = "recurrent"

    def __init__(self, name: str, config: MambaConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.groups = config.groups
        self.xbc_widths = config.xbc_widths
        channels = sum(self.xbc_widths)
        self.in_widths = (config.inner_size, channels, config.heads)

        self.in_proj = Linear(f"{name}.in_proj", sum(self.in_widths), builder.hidden_size, builder)
        self.taps = builder.conv_taps(f"{name}.conv1d.weight", channels, config.conv_taps)
        self.conv_bias = builder.vector(f"{name}.conv1d.bias", channels)
        self.a = builder.decay_rates(f"{name}.A_log", config.heads)
        self.d = builder.vector(f"{name}.D", config.heads)
        self.dt_bias = builder.vector(f"{name}.dt_bias", config.heads)
        self.norm = RmsNorm(f"{name}.norm", config.inner_size, builder, groups=config.groups)
        self.out_proj = Linear(f"{name}.out_proj", builder.hidden_size, config.inner_size, builder)
        self.conv_state = builder.layout.declare_recurrent(config.conv_values)
        self.ssm_state = builder.layout.declare_recurrent(config.state_values)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        z, xbc, dt = ops.split(self.in_proj(x), *self.in_widths)
        xbc = ops.conv(xbc, self.taps, self.conv_bias, state.slots.part(self.conv_state), batch)
        x, b, c = ops.split(xbc, *self.xbc_widths)
        y = ops.scan(x, b, c, dt, self.a, self.d, self.dt_bias, self.groups, state.slots.part(self.ssm_state), batch)
        return self.out_proj(self.norm(ops.silu_gate(y, z)))


@dataclass(frozen=True)
class MlpConfig(MixerConfig):
    inner_size: int

    @classmethod
    def parse(cls, config: Config, size_key: str = "intermediate_size") -> Self:
        config.expect("mlp_hidden_act", "relu2")
        config.expect("mlp_bias", False)
        return cls(config.size(size_key))

    def build(self, name: str, builder: Builder) -> "Mlp":
        return Mlp(name, self, builder)


class Mlp:
    kind: BlockKind = "dense"

    def __init__(self, name: str, config: MlpConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.up_proj = Linear(f"{name}.up_proj", config.inner_size, builder.hidden_size, builder)
        self.down_proj = Linear(f"{name}.down_proj", builder.hidden_size, config.inner_size, builder)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        return self.down_proj(self.ops.relu2(self.up_proj(x)))


@dataclass(frozen=True)
class MoeConfig(MixerConfig):
    experts: int
    top_k: int
    inner_size: int
    latent_size: int | None  # the routed experts may work in a narrower space; the router and the shared one never do
    normalise: bool  # the chosen experts' weights add up to `scale`
    scale: float
    shared: MlpConfig  # the expert that every token goes through

    @classmethod
    def parse(cls, config: Config) -> Self:
        config.expect("n_group", 1)
        experts = config.size("n_routed_experts")
        return cls(
            experts=experts,
            inner_size=config.size("moe_intermediate_size"),
            top_k=experts_per_token(config, experts),
            latent_size=None if config.get("moe_latent_size") is None else config.size("moe_latent_size"),
            normalise=config.flag("norm_topk_prob", True),
            scale=config.number("routed_scaling_factor", 1),
            shared=MlpConfig.parse(config, "moe_shared_expert_intermediate_size"),
        )

    def build(self, name: str, builder: Builder) -> "Moe":
        return Moe(name, self, builder)


class Moe:
    kind: BlockKind = "experts"

    def __init__(self, name: str, config: MoeConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.config = config

        hidden = builder.hidden_size
        width = config.latent_size or hidden
        # The router is exact, because a flipped choice is a large error.
        self.router = Linear(f"{name}.gate", config.experts, hidden, builder, exact=True)
        self.bias = builder.vector(f"{name}.gate.e_score_correction_bias", config.experts)
        if config.latent_size:
            self.to_latent = Linear(f"{name}.fc1_latent_proj", width, hidden, builder)
            self.from_latent = Linear(f"{name}.fc2_latent_proj", hidden, width, builder)
        self.experts = builder.ops.experts(
            builder.weights.experts(f"{name}.experts", "up_proj", config.experts, config.inner_size, width),
            builder.weights.experts(f"{name}.experts", "down_proj", config.experts, width, config.inner_size),
        )
        self.shared_expert = config.shared.build(f"{name}.shared_experts", builder)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops, config = self.ops, self.config
        routing = ops.route(self.router(x), self.bias, config.top_k, config.normalise, config.scale)
        if config.latent_size:
            routed = self.from_latent(ops.moe(self.to_latent(x), self.experts, routing))
        else:
            routed = ops.moe(x, self.experts, routing)
        return ops.add(routed, self.shared_expert(x, state, batch))


def _parse_attention(config: Config) -> AttentionConfig:
    return AttentionConfig.parse(config, rotary=None)


# Lightning's config, newer transformers and older pattern strings each have their own names for the blocks.
_MIXER_PARSERS: dict[str, Callable[[Config], MixerConfig]] = {
    **dict.fromkeys(("mamba", "linear_attention", "M"), MambaConfig.parse),
    **dict.fromkeys(("moe", "E"), MoeConfig.parse),
    **dict.fromkeys(("mlp", "-"), MlpConfig.parse),
    **dict.fromkeys(("attention", "full_attention", "*"), _parse_attention),
}
_MTP_NAMES = MtpNames(
    token_norm="mtp.layers.0.enorm",
    hidden_norm="mtp.layers.0.hnorm",
    projection="mtp.layers.0.eh_proj",
    attention_norm="mtp.layers.0.norm",
    attention="mtp.layers.0.mixer",
    mlp_norm="mtp.layers.1.norm",
    mlp="mtp.layers.1.mixer",
    final_norm="mtp.layers.1.final_layernorm",
)


def _parse_blocks(config: Config) -> tuple[MixerConfig, ...]:
    key = "hybrid_override_pattern" if config.get("hybrid_override_pattern") else "layers_block_type"
    kinds = config.get(key)
    if not kinds or not isinstance(kinds, list | str):
        raise config.refuse(key, "which is not a list of blocks")
    if len(kinds) > MAX_LAYERS:
        raise config.refuse(key, f"which is above the limit of {MAX_LAYERS:,} blocks")
    for kind in kinds:
        if str(kind) not in _MIXER_PARSERS:
            raise config.refuse(key, f"and Leyden does not run blocks of the kind {kind!r}")
    mixer_of = {kind: _MIXER_PARSERS[kind](config) for kind in dict.fromkeys(kinds)}
    return tuple(mixer_of[kind] for kind in kinds)


def _parse_mtp(config: Config) -> MtpConfig | UnusableMtp:
    try:
        return MtpConfig(_parse_attention(config), MoeConfig.parse(config))
    except CheckpointError as error:  # a dense model's config need not describe experts
        return UnusableMtp(str(error))


@dataclass(frozen=True)
class NemotronHConfig(ModelConfig):
    blocks_a_layer = 1

    blocks: tuple[MixerConfig, ...]
    mtp: MtpConfig | UnusableMtp

    @classmethod
    def parse(cls, config: Config) -> Self:
        return cls(
            blocks=_parse_blocks(config),
            vocab_size=config.size("vocab_size"),
            hidden_size=config.size("hidden_size"),
            max_context=config.size("max_position_embeddings"),
            norm_eps=config.number("layer_norm_epsilon", 1e-5),
            tied_head=config.flag("tie_word_embeddings", False),
            mtp=_parse_mtp(config),
        )

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        return self.blocks

    def build(self, weights: WeightSource, ops: Backend) -> "NemotronH":
        return NemotronH(self, weights, ops)


class NemotronH(Decoder):
    def __init__(self, config: NemotronHConfig, weights: WeightSource, ops: Backend) -> None:
        self.config = config
        builder = Builder(weights, ops, config.hidden_size, config.norm_eps)
        blocks = []
        for index, mixer in enumerate(config.blocks):
            name = f"backbone.layers.{index}"
            norm = RmsNorm(f"{name}.norm", config.hidden_size, builder)
            blocks.append(Block(norm, mixer.build(f"{name}.mixer", builder)))
        super().__init__(config, builder, blocks, embeddings_name="backbone.embeddings", norm_name="backbone.norm_f")

    def load_predictor(self) -> Mtp | None:
        if f"{_MTP_NAMES.token_norm}.weight" not in self.builder.weights:
            return None
        return Mtp(self, self.config.mtp, _MTP_NAMES)

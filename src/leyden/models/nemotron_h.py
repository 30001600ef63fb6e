"""Nemotron-H: each block is one mixer (Mamba-2, a mixture of experts, an MLP, or attention without positions)."""

import math

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models.base import BlockKind, ModelState, StateLayout
from leyden.models.decoder import Decoder, Mtp, MtpNames
from leyden.models.layers import Attention, AttentionStyle, Linear, Parts, RmsNorm, experts_chosen
from leyden.models.memory import Cost, Shape, stack_shape

_MTP = MtpNames(
    *(f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "0.norm", "1.norm", "1.final_layernorm"))
)


class Mamba:
    kind: BlockKind = "recurrent"

    def __init__(self, at: str, parts: Parts) -> None:
        config, hidden = parts.config, parts.hidden
        config.expect("mamba_hidden_act", "silu")
        config.expect("mamba_proj_bias", False)
        config.expect("use_bias", False)
        config.expect("use_conv_bias", True)
        config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
        self.ops, self.groups = parts.ops, config.size("n_groups")
        heads, size = config.multiple("mamba_num_heads", self.groups), config.size("ssm_state_size")
        inner, taps = heads * config.size("mamba_head_dim"), config.size("conv_kernel")
        self.xbc_widths = (inner, self.groups * size, self.groups * size)
        channels = sum(self.xbc_widths)
        self.in_widths = (inner, channels, heads)

        self.in_proj = Linear(f"{at}.in_proj", sum(self.in_widths), hidden, parts)
        self.taps = parts.taps(f"{at}.conv1d.weight", channels, taps)
        self.conv_bias = parts.vector(f"{at}.conv1d.bias", channels)
        self.a = parts.decay_rates(f"{at}.A_log", heads)
        self.d, self.dt_bias = parts.vector(f"{at}.D", heads), parts.vector(f"{at}.dt_bias", heads)
        self.norm = RmsNorm(f"{at}.norm", inner, parts, self.groups)
        self.out_proj = Linear(f"{at}.out_proj", hidden, inner, parts)
        self.conv_state = parts.layout.declare_recurrent((taps - 1) * channels)
        self.ssm_state = parts.layout.declare_recurrent(inner * size)

    @staticmethod
    def cost(config: Config) -> Cost:
        heads, size = config.size("mamba_num_heads"), config.size("ssm_state_size")
        inner = heads * config.size("mamba_head_dim")
        channels = inner + 2 * config.size("n_groups") * size
        alive = 4 * inner + 2 * channels + heads  # up to the norm; out_proj then takes the gate's place
        conv = (config.size("conv_kernel") - 1) * channels
        return Cost(alive + config.size("hidden_size"), alive, inner // 2, conv=conv, state=inner * size)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        z, xbc, dt = ops.split(self.in_proj(x), *self.in_widths)
        xbc = ops.conv(xbc, self.taps, self.conv_bias, state.slots.part(self.conv_state), batch)
        x, b, c = ops.split(xbc, *self.xbc_widths)
        y = ops.scan(x, b, c, dt, self.a, self.d, self.dt_bias, self.groups, state.slots.part(self.ssm_state), batch)
        return self.out_proj(self.norm(ops.silu_gate(y, z)))


class Mlp:
    kind: BlockKind = "dense"

    def __init__(self, at: str, parts: Parts, size_key: str = "intermediate_size") -> None:
        parts.config.expect("mlp_hidden_act", "relu2")
        parts.config.expect("mlp_bias", False)
        self.ops, inner = parts.ops, parts.config.size(size_key)
        self.up_proj = Linear(f"{at}.up_proj", inner, parts.hidden, parts)
        self.down_proj = Linear(f"{at}.down_proj", parts.hidden, inner, parts)

    @staticmethod
    def cost(config: Config, size_key: str = "intermediate_size") -> Cost:
        hidden, inner = config.size("hidden_size"), config.size(size_key)
        return Cost(2 * inner + hidden, inner + max(inner, hidden), inner // 2)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        return self.down_proj(self.ops.relu2(self.up_proj(x)))


class Moe:
    """The routed experts may work in a narrower, latent space. The router and the shared expert never do."""

    kind: BlockKind = "experts"

    def __init__(self, at: str, parts: Parts) -> None:
        config, matrix, hidden = parts.config, parts.weights.matrix, parts.hidden
        config.expect("n_group", 1)
        count, inner = config.size("n_routed_experts"), config.size("moe_intermediate_size")
        self.ops, self.top_k, width = parts.ops, experts_chosen(config, count), config.size("moe_latent_size", hidden)
        self.normalise, self.scale = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1)

        self.gate = Linear(f"{at}.gate", count, hidden, parts, exact=True)  # a flipped choice is a large error
        self.bias = parts.vector(f"{at}.gate.e_score_correction_bias", count)
        self.latent = config.get("moe_latent_size") is not None and (
            Linear(f"{at}.fc1_latent_proj", width, hidden, parts),
            Linear(f"{at}.fc2_latent_proj", hidden, width, parts),
        )
        self.experts = parts.ops.experts(
            [matrix(f"{at}.experts.{e}.up_proj", inner, width) for e in range(count)],
            [matrix(f"{at}.experts.{e}.down_proj", width, inner) for e in range(count)],
        )
        self.shared = Mlp(f"{at}.shared_experts", parts, "moe_shared_expert_intermediate_size")

    @staticmethod
    def cost(config: Config) -> Cost:
        hidden, picks = config.size("hidden_size"), config.size("num_experts_per_tok")
        width, shared = config.size("moe_latent_size", hidden), Mlp.cost(config, "moe_shared_expert_intermediate_size")
        latent = 2 * width if config.get("moe_latent_size") else 0
        outputs = config.size("n_routed_experts") + picks + latent + 2 * hidden + shared.outputs
        # The router's input; and for each pick its inner row, that row encoded, and its result.
        scratch = hidden + picks * (config.size("moe_intermediate_size") * 3 // 2 + width)
        return Cost(outputs, latent // 2 + hidden + max(shared.alive, 2 * hidden), scratch)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        routing = ops.route(self.gate(x), self.bias, self.top_k, self.normalise, self.scale)
        routed = ops.moe(self.latent[0](x) if self.latent else x, self.experts, routing)
        return ops.add(self.latent[1](routed) if self.latent else routed, self.shared(x, state, batch))


class PlainAttention:
    kind: BlockKind = "attention"

    def __init__(self, at: str, parts: Parts) -> None:
        self.attention = Attention(at, parts, AttentionStyle())

    @staticmethod
    def cost(config: Config) -> Cost:
        return Attention.cost(config, AttentionStyle(), rotary=False)

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        return self.attention(x, state, batch)


# Lightning's config, newer transformers and older pattern strings each have their own names.
_MIXERS: dict[str, type[Mamba | Moe | Mlp | PlainAttention]] = {
    **dict.fromkeys(("mamba", "linear_attention", "M"), Mamba),
    **dict.fromkeys(("moe", "E"), Moe),
    **dict.fromkeys(("mlp", "-"), Mlp),
    **dict.fromkeys(("attention", "full_attention", "*"), PlainAttention),
}


def _block_kinds(config: Config) -> list[str]:
    key = "hybrid_override_pattern" if config.get("hybrid_override_pattern") else "layers_block_type"
    kinds = config.get(key)
    if not kinds or not isinstance(kinds, list | str):
        raise config.refuse(key, "which is not a list of blocks")
    for kind in kinds:
        if str(kind) not in _MIXERS:
            raise config.refuse(key, f"and Leyden does not run blocks of the kind {kind!r}")
    return list(kinds)


def shape(config: Config) -> Shape:
    return stack_shape(config, [_MIXERS[kind].cost(config) for kind in _block_kinds(config)], predictor=True)


class NemotronH(Decoder):
    def __init__(self, config: Config, weights: Weights, ops: Backend) -> None:
        parts = Parts(config, weights, ops, StateLayout(), config.number("layer_norm_epsilon", 1e-5))
        blocks = [
            (
                RmsNorm(f"backbone.layers.{n}.norm", parts.hidden, parts),
                _MIXERS[kind](f"backbone.layers.{n}.mixer", parts),
            )
            for n, kind in enumerate(_block_kinds(config))
        ]
        tied = config.flag("tie_word_embeddings", False)
        super().__init__(parts, "backbone.embeddings", blocks, "backbone.norm_f", tied)

    def load_predictor(self) -> Mtp | None:
        if f"{_MTP.token_norm}.weight" not in self.parts.weights:
            return None
        mixer = Attention("mtp.layers.0.mixer", self.parts, AttentionStyle(), skip=1)
        return Mtp(self, _MTP, mixer, Moe("mtp.layers.1.mixer", self.parts))

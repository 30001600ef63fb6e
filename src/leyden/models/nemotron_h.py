"""Nemotron-H: each block is one mixer (Mamba-2, a mixture of experts, or attention without positions)."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models.base import Attention, Linear, RmsNorm, State, StateLayout
from leyden.ops.backend import Backend, Batch, Tensor

Mixer: TypeAlias = Callable[[Tensor, State, Batch], Tensor]


class Mamba:
    def __init__(self, at: str, config: Config, weights: Weights, ops: Backend, layout: StateLayout) -> None:
        config.expect("mamba_hidden_act", "silu")
        config.expect("mamba_proj_bias", False)
        config.expect("use_bias", False)
        config.expect("use_conv_bias", True)
        config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
        hidden, self.groups = config.size("hidden_size"), config.size("n_groups")
        heads, size = config.multiple("mamba_num_heads", self.groups), config.size("ssm_state_size")
        inner, taps = heads * config.size("mamba_head_dim"), config.size("conv_kernel")
        self.xbc_widths = (inner, self.groups * size, self.groups * size)
        channels = sum(self.xbc_widths)
        self.in_widths = (inner, channels, heads)

        self.ops = ops
        self.in_proj = Linear(f"{at}.in_proj", sum(self.in_widths), hidden, weights, ops)
        self.taps = ops.constant(weights.floats(f"{at}.conv1d.weight", channels, 1, taps)[:, 0].T)
        self.conv_bias = ops.constant(weights.floats(f"{at}.conv1d.bias", channels))
        self.a = ops.constant([-math.exp(min(log, 80)) for log in weights.floats(f"{at}.A_log", heads)])
        self.d = ops.constant(weights.floats(f"{at}.D", heads))
        self.dt_bias = ops.constant(weights.floats(f"{at}.dt_bias", heads))
        self.norm = RmsNorm(f"{at}.norm", inner, _eps(config), weights, ops, self.groups)
        self.out_proj = Linear(f"{at}.out_proj", hidden, inner, weights, ops)
        self.conv_state = layout.declare_recurrent((taps - 1) * channels)
        self.ssm_state = layout.declare_recurrent(inner * size)

    def __call__(self, x: Tensor, state: State, batch: Batch) -> Tensor:
        ops = self.ops
        z, xbc, dt = ops.split(self.in_proj(x), *self.in_widths)
        xbc = ops.conv(xbc, self.taps, self.conv_bias, state.slots.part(self.conv_state), batch)
        x, b, c = ops.split(xbc, *self.xbc_widths)
        y = ops.scan(x, b, c, dt, self.a, self.d, self.dt_bias, self.groups, state.slots.part(self.ssm_state), batch)
        return self.out_proj(self.norm(ops.silu_gate(y, z)))


class Moe:
    def __init__(self, at: str, config: Config, weights: Weights, ops: Backend, layout: StateLayout) -> None:
        config.expect("mlp_hidden_act", "relu2")
        config.expect("mlp_bias", False)
        config.expect("moe_latent_size")
        config.expect("n_group", 1)
        hidden, count = config.size("hidden_size"), config.size("n_routed_experts")
        inner, shared = config.size("moe_intermediate_size"), config.size("moe_shared_expert_intermediate_size")
        self.top_k = config.size("num_experts_per_tok")
        if self.top_k > count:
            raise config.refuse("num_experts_per_tok", f"but there are only {count} experts")
        self.normalise, self.scale = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1)

        self.ops = ops
        self.gate = Linear(f"{at}.gate", count, hidden, weights, ops)
        self.bias = ops.constant(weights.floats(f"{at}.gate.e_score_correction_bias", count))
        self.experts = ops.experts(
            [weights.matrix(f"{at}.experts.{e}.up_proj", inner, hidden) for e in range(count)],
            [weights.matrix(f"{at}.experts.{e}.down_proj", hidden, inner) for e in range(count)],
        )
        self.shared_up = Linear(f"{at}.shared_experts.up_proj", shared, hidden, weights, ops)
        self.shared_down = Linear(f"{at}.shared_experts.down_proj", hidden, shared, weights, ops)

    def __call__(self, x: Tensor, state: State, batch: Batch) -> Tensor:
        ops = self.ops
        routing = ops.route(self.gate(x), self.bias, self.top_k, self.normalise, self.scale)
        return ops.add(ops.moe(x, self.experts, routing), self.shared_down(ops.relu2(self.shared_up(x))))


# Lightning's config, newer transformers and older pattern strings each have their own names.
_MIXERS: dict[str, Callable[[str, Config, Weights, Backend, StateLayout], Mixer]] = {
    **dict.fromkeys(("mamba", "linear_attention", "M"), Mamba),
    **dict.fromkeys(("moe", "E"), Moe),
    **dict.fromkeys(("attention", "full_attention", "*"), Attention),
}


def _eps(config: Config) -> float:
    return config.number("layer_norm_epsilon", 1e-5)


def _block_kinds(config: Config) -> list[str]:
    key = "hybrid_override_pattern" if config.get("hybrid_override_pattern") else "layers_block_type"
    kinds = config.get(key)
    if not kinds or not isinstance(kinds, list | str):
        raise config.refuse(key, "which is not a list of blocks")
    for kind in kinds:
        if str(kind) not in _MIXERS:
            raise config.refuse(key, f"and Leyden does not run blocks of the kind {kind!r}")
    return list(kinds)


class NemotronH:
    def __init__(self, config: Config, weights: Weights, ops: Backend) -> None:
        hidden, eps = config.size("hidden_size"), _eps(config)
        self.ops, self.layout = ops, StateLayout()
        self.vocab_size, self.max_context = config.size("vocab_size"), config.size("max_position_embeddings")
        self.embeddings = weights.matrix("backbone.embeddings", self.vocab_size, hidden)
        self.blocks = [
            (
                RmsNorm(f"backbone.layers.{n}.norm", hidden, eps, weights, ops),
                _MIXERS[kind](f"backbone.layers.{n}.mixer", config, weights, ops, self.layout),
            )
            for n, kind in enumerate(_block_kinds(config))
        ]
        self.norm_f = RmsNorm("backbone.norm_f", hidden, eps, weights, ops)
        head = "backbone.embeddings" if config.flag("tie_word_embeddings", False) else "lm_head"
        self.lm_head = Linear(head, self.vocab_size, hidden, weights, ops)

    def forward(self, tokens: Sequence[int], state: State, batch: Batch) -> Tensor:
        x = self.ops.embed(self.embeddings, tokens)
        for norm, mixer in self.blocks:
            x = self.ops.add(x, mixer(norm(x), state, batch))
        return self.norm_f(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

"""The text model of Qwen3.5 and 3.6: each layer is Gated DeltaNet or gated attention, then an MLP or experts."""

from dataclasses import replace

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models.base import BlockKind, ModelState, StateLayout
from leyden.models.decoder import Decoder, Mtp, MtpNames, layer_blocks, layer_count
from leyden.models.layers import Attention, AttentionStyle, Linear, Mixer, Parts, RmsNorm, SoftmaxMoe, SwiGlu
from leyden.models.memory import Cost, Shape, stack_shape
from leyden.models.rotary import rope_frequencies

_ATTENTION = AttentionStyle(head_norms=True, gated=True)
_MTP = MtpNames(
    "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0.input_layernorm",
    "mtp.layers.0.post_attention_layernorm", "mtp.norm",
)  # fmt: skip


def _text(config: Config) -> Config:
    return config.section("text_config") if config.get("text_config") else config


def _has_experts(config: Config) -> bool:
    return "moe" in config.get("model_type")


def _attends(text: Config) -> list[bool]:
    """For each layer."""
    count, every = layer_count(text), text.size("full_attention_interval", 4)
    if (kinds := text.get("layer_types")) is None:
        return [n % every == every - 1 for n in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise text.refuse("layer_types", f"which is not a list of {count} layers")
    for kind in kinds:
        if kind not in ("full_attention", "linear_attention"):
            raise text.refuse("layer_types", f"and Leyden does not run layers of the kind {kind!r}")
    return [kind == "full_attention" for kind in kinds]


def _qkv_widths(text: Config) -> tuple[int, int, int]:
    keys = text.size("linear_num_key_heads") * text.size("linear_key_head_dim")
    return keys, keys, text.size("linear_num_value_heads") * text.size("linear_value_head_dim")


class DeltaNet:
    kind: BlockKind = "recurrent"

    def __init__(self, at: str, parts: Parts) -> None:
        config, hidden = parts.config, parts.hidden
        config.expect("hidden_act", "silu")
        config.expect("output_gate_type", "swish", "silu")
        self.ops, self.widths, self.key_heads = parts.ops, _qkv_widths(config), config.size("linear_num_key_heads")
        self.tiled = config.flag("linear_value_heads_tiled", False)  # the order in which a GGUF has them
        heads, taps = config.multiple("linear_num_value_heads", self.key_heads), config.size("linear_conv_kernel_dim")
        channels, inner = sum(self.widths), self.widths[2]

        self.in_proj_qkv = Linear(f"{at}.in_proj_qkv", channels, hidden, parts)
        self.in_proj_z = Linear(f"{at}.in_proj_z", inner, hidden, parts)
        self.in_proj_a = Linear(f"{at}.in_proj_a", heads, hidden, parts)
        self.in_proj_b = Linear(f"{at}.in_proj_b", heads, hidden, parts)
        self.taps, self.no_bias = parts.taps(f"{at}.conv1d.weight", channels, taps), parts.ops.constant([0] * channels)
        self.a, self.dt_bias = parts.decay_rates(f"{at}.A_log", heads), parts.vector(f"{at}.dt_bias", heads)
        self.norm = RmsNorm(f"{at}.norm", inner // heads, replace(parts, norm_offset=0), heads=heads)
        self.out_proj = Linear(f"{at}.out_proj", hidden, inner, parts)
        self.conv_state = parts.layout.declare_recurrent((taps - 1) * channels)
        self.state = parts.layout.declare_recurrent(inner * config.size("linear_key_head_dim"))

    @staticmethod
    def cost(config: Config) -> Cost:
        hidden, heads, widths = config.size("hidden_size"), config.size("linear_num_value_heads"), _qkv_widths(config)
        channels, inner = sum(widths), widths[2]
        return Cost(
            outputs=2 * channels + 2 * heads + 4 * inner + hidden,
            alive=channels + max(channels, 2 * heads + 2 * inner + max(2 * inner, hidden)),
            conv=(config.size("linear_conv_kernel_dim") - 1) * channels,
            state=inner * config.size("linear_key_head_dim"),
        )

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        ops, slots = self.ops, state.slots
        qkv = ops.conv(self.in_proj_qkv(x), self.taps, self.no_bias, slots.part(self.conv_state), batch)
        (q, k, v), dt, beta = ops.split(qkv, *self.widths), self.in_proj_a(x), self.in_proj_b(x)
        y = ops.delta(
            q, k, v, dt, beta, self.a, self.dt_bias, self.key_heads, self.tiled, slots.part(self.state), batch
        )
        return self.out_proj(ops.silu_gate(self.norm(y), self.in_proj_z(x)))


def shape(config: Config) -> Shape:
    text = _text(config)
    mixers = {True: Attention.cost(text, _ATTENTION, rotary=True), False: DeltaNet.cost(text)}
    mlp = SoftmaxMoe.cost(text, shared=True) if _has_experts(config) else SwiGlu.cost(text)
    return stack_shape(text, [cost for attends in _attends(text) for cost in (mixers[attends], mlp)], predictor=True)


class Qwen35(Decoder):
    def __init__(self, config: Config, weights: Weights, ops: Backend) -> None:
        text = _text(config)
        text.expect("attn_output_gate", True)
        parts = self.parts = Parts(text, weights, ops, StateLayout(), text.number("rms_norm_eps", 1e-6), norm_offset=1)
        # With text alone, the three axes of its positions are equal, and so amount to plain rotary ones.
        self.style = replace(_ATTENTION, frequencies=rope_frequencies(text, share=0.25))
        self.sparse = _has_experts(config)
        root, blocks = "model" if "model.embed_tokens.weight" in weights else "model.language_model", []
        for n, attends in enumerate(_attends(text)):
            at = f"{root}.layers.{n}"
            mixer = Attention(f"{at}.self_attn", parts, self.style) if attends else DeltaNet(f"{at}.linear_attn", parts)
            blocks += layer_blocks(at, parts, mixer, self._mlp(f"{at}.mlp"))
        tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))
        super().__init__(parts, f"{root}.embed_tokens", blocks, f"{root}.norm", tied)

    def _mlp(self, at: str) -> Mixer:
        return SoftmaxMoe(at, self.parts, normalise=True, shared=True) if self.sparse else SwiGlu(at, self.parts)

    def load_predictor(self) -> Mtp | None:
        if f"{_MTP.final_norm}.weight" not in self.parts.weights:
            return None
        self.parts.config.expect("mtp_use_dedicated_embeddings", False)
        attention = Attention("mtp.layers.0.self_attn", self.parts, self.style, skip=1)
        return Mtp(self, _MTP, attention, self._mlp("mtp.layers.0.mlp"))

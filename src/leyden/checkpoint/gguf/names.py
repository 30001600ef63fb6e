"""What transformers calls a GGUF's tensors. A fused tensor stands for several, which share out its rows."""

import re
from typing import Any

from leyden.checkpoint.gguf.settings import Settings


def _weights(prefix: str, **modules: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{prefix}{ours}.weight" for theirs, ours in modules.items()}


def _stacks(prefix: str, *kinds: str) -> dict[str, str]:
    return {f"ffn_{kind}_exps.weight": f"{prefix}experts.{kind}_proj" for kind in kinds}


_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_LAYER = (
    _weights("", attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
    | _weights("self_attn.", **_ATTENTION)
    | _weights("mlp.", ffn_gate="gate_proj", ffn_up="up_proj", ffn_down="down_proj")
)
_QWEN2 = _LAYER | {f"attn_{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}
_QWEN3 = (
    _LAYER
    | _weights("self_attn.", attn_q_norm="q_norm", attn_k_norm="k_norm")
    | _weights("mlp.", ffn_gate_inp="gate")
    | _stacks("mlp.", "gate", "up", "gate_up", "down")
)
_QWEN3_5 = (
    _QWEN3
    | _weights("", post_attention_norm="post_attention_layernorm", ffn_gate_inp_shexp="mlp.shared_expert_gate")
    | _weights("mlp.shared_expert.", ffn_gate_shexp="gate_proj", ffn_up_shexp="up_proj", ffn_down_shexp="down_proj")
    | _weights("linear_attn.in_proj_", attn_qkv="qkv", attn_gate="z", ssm_beta="b", ssm_alpha="a")
    | _weights("linear_attn.", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj")
    | {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
)
_NEMOTRON_ATTENTION = _weights("", attn_norm="norm") | _weights("mixer.", **_ATTENTION)
_NEMOTRON_MOE = (
    _weights("mixer.", ffn_gate_inp="gate", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj")
    | _weights("mixer.shared_experts.", ffn_up_shexp="up_proj", ffn_down_shexp="down_proj")
    | _stacks("mixer.", "up", "down")
    | {"exp_probs_b.bias": "mixer.gate.e_score_correction_bias"}
)
_NEMOTRON = (
    _NEMOTRON_ATTENTION
    | _NEMOTRON_MOE
    | _weights("mixer.", ssm_in="in_proj", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj")
    | _weights("mixer.", ffn_up="up_proj", ffn_down="down_proj")
    | {
        "ssm_a": "mixer.A_log",
        "ssm_d": "mixer.D",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_conv1d.bias": "mixer.conv1d.bias",
    }
)


def _under(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {theirs: prefix + ours for theirs, ours in names.items()}


def _nextn(*names: str) -> dict[str, str]:
    modules = ("nextn.enorm", "nextn.hnorm", "nextn.eh_proj", "nextn.shared_head_norm")
    return _weights("mtp.", **dict(zip(modules, names, strict=True)))


_QWEN3_5_MTP = _under("mtp.layers.0.", _QWEN3_5) | _nextn("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_NEMOTRON_MTP = (
    _under("mtp.layers.0.", _NEMOTRON_ATTENTION)
    | _under("mtp.layers.1.", _NEMOTRON_MOE | _weights("", post_attention_norm="norm"))
    | _nextn("layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm")
)
_MODEL = _weights("", token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head"), "model"
_BACKBONE = _weights("", token_embd="backbone.embeddings", output_norm="backbone.norm_f", output="lm_head"), "backbone"
# The tensors outside the blocks, the blocks' prefix, a block's tensors and the MTP's.
_NAMES: dict[str, tuple[dict[str, str], str, dict[str, str], dict[str, str]]] = {
    "llama": (*_MODEL, _LAYER, {}),
    "qwen2": (*_MODEL, _QWEN2, {}),
    **dict.fromkeys(("qwen3", "qwen3moe"), (*_MODEL, _QWEN3, {})),
    **dict.fromkeys(("qwen35", "qwen35moe"), (*_MODEL, _QWEN3_5, _QWEN3_5_MTP)),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), (*_BACKBONE, _NEMOTRON, _NEMOTRON_MTP)),
}
# Of weights, which is read with them; and of inputs and of keys and values in 8 bits, which Leyden has no use for.
SCALES = (".scale", ".input_scale", ".k_scale", ".v_scale")
_IN_A_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.(.+)")


def _fused(module: str, block: int, settings: Settings, config: dict[str, Any]) -> dict[str, int | None]:
    """The modules in it, each with its rows. None takes those that the others leave."""
    if module == "attn_qkv" and not settings.has(block, "ssm_out"):
        rows = config["num_key_value_heads"] * config["head_dim"]
        return {"attn_q": None, "attn_k": rows, "attn_v": rows}
    heads = config.get("linear_num_value_heads", 0)
    if module == "attn_qkv_gate":
        return {"attn_qkv": None, "attn_gate": heads * config.get("linear_value_head_dim", 0)}
    if module == "ssm_beta_alpha":
        return {"ssm_beta": None, "ssm_alpha": heads}
    return {module: None}


def translate(name: str, settings: Settings, config: dict[str, Any]) -> dict[str, int | None] | None:
    """As `_fused`, by transformers' names. Empty for a tensor that does not matter, and None for an unknown one."""
    outer, prefix, layer, predictor = _NAMES[settings.architecture]
    if name.endswith(SCALES) or name == "rope_freqs.weight":
        return {}
    in_a_block = _IN_A_BLOCK.fullmatch(name)
    if not in_a_block:
        return {outer[name]: None} if name in outer else None
    block = int(in_a_block[1])
    module, dot, suffix = in_a_block[2].partition(".")
    theirs = {inner + dot + suffix: rows for inner, rows in _fused(module, block, settings, config).items()}
    if block < settings.layers:
        if not theirs.keys() <= layer.keys():
            return None
        return {f"{prefix}.layers.{block}.{layer[tensor]}": rows for tensor, rows in theirs.items()}
    # Of the blocks beyond the model's own, only the first is used: it is the MTP.
    if block == settings.layers and theirs.keys() <= predictor.keys():
        return {predictor[tensor]: rows for tensor, rows in theirs.items()}
    return {}

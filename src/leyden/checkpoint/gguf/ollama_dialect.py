"""Where the GGUFs of Ollama's own converter differ from llama.cpp's."""

import re

_SPELLINGS = {
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_latent_in\.": ".ffn_latent_down.",
    r"\.ffn_latent_out\.": ".ffn_latent_up.",
}
# Towers for pictures and sound, and an MTP under transformers' names, which Ollama does not run either.
_BUNDLED = ("v.", "a.", "mm.", "mtp.")
_ARCHITECTURES = {"nemotron_h_omni": "nemotron_h_moe"}

# It writes "default" for a pre-tokenizer that it does not recognise.
_PRE_TOKENIZERS = {
    "nemotron_h": "tekken",
    "nemotron_h_moe": "tekken",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "qwen3moe": "qwen2",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
}
LLAMA_3_TOKENS = {128_006: "<|start_header_id|>", 128_009: "<|eot_id|>"}


def is_bundled(tensor: str) -> bool:
    """It is no part of the text model."""
    return tensor.startswith(_BUNDLED)


def usual_name(tensor: str) -> str:
    for pattern, usual in _SPELLINGS.items():
        tensor = re.sub(pattern, usual, tensor)
    return tensor


def usual_architecture(architecture: str) -> str:
    return _ARCHITECTURES.get(architecture, architecture)


def pre_tokenizer_of(architecture: str) -> str | None:
    """For an architecture all of whose published models have the same."""
    return _PRE_TOKENIZERS.get(usual_architecture(architecture))

"""The settings of a block drafter, DFlash or DSpark, and whether it suits a model."""

from dataclasses import dataclass, replace
from typing import Self

from leyden.backends.base import AttentionMask
from leyden.checkpoint.config import Config
from leyden.errors import CheckpointError
from leyden.models.config import ModelConfig, layer_count
from leyden.models.layers.attention import MOST_WINDOWED_ROWS, AttentionConfig
from leyden.models.layers.rotary import parse_rotary
from leyden.models.layers.swiglu import SwiGluConfig

_DFLASH, _DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"
_BLOCK_SIZE = 8  # where the config has none, as Lightning's DFlash: NVIDIA's recipes draft up to 7 with it
_MOST_TAPS = 64
_MOST_WINDOW = 1 << 20


def is_drafter(config: Config) -> bool:
    """Their model_type is that of a plain Qwen3."""
    names = str(config.get("architectures", "")).lower()
    return "dflash" in names or "dspark" in names or config.get("dflash_config") is not None


def refuse_as_a_model(config: Config) -> None:
    if is_drafter(config):
        raise CheckpointError(
            f"{config.path.parent} is a drafter and not a model; give it with --drafter, beside its model."
        )


@dataclass(frozen=True)
class BlockDrafterConfig:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    layers: tuple[AttentionConfig, ...]  # each is followed by `mlp`
    mlp: SwiGluConfig
    taps: tuple[int, ...]  # the target's blocks whose outputs it reads, in the order in which they are joined
    mask_token: int
    trained_drafts: int
    drafts_from_anchor: bool  # each row guesses the token after its own, so the anchor's row is a draft too
    markov_rank: int  # 0 without a Markov head

    @classmethod
    def parse(cls, config: Config, target: ModelConfig) -> Self:
        """Refuses what is no such drafter, or was not made for that target."""
        if not is_drafter(config):
            raise CheckpointError(f"{config.path.parent} is not a DFlash or DSpark drafter.")
        if config.get("architectures") not in ([_DFLASH], [_DSPARK]):
            raise config.refuse("architectures", f"a drafter that Leyden does not run ({_DFLASH}, {_DSPARK})")
        is_dspark = config.get("architectures") == [_DSPARK]
        settings = config.updated(config.section("dflash_config").values())
        _refuse_other_maths(settings)
        _require_match(settings, target)

        from_anchor = settings.flag("sample_from_anchor", settings.flag("shift_label", is_dspark))
        block_size = settings.size("block_size", _BLOCK_SIZE)
        return cls(
            vocab_size=target.vocab_size,
            hidden_size=target.hidden_size,
            norm_eps=settings.number("rms_norm_eps", 1e-6),
            layers=_layers(settings),
            mlp=SwiGluConfig.parse(settings),
            taps=tuple((layer + 1) * target.blocks_a_layer - 1 for layer in _tapped_layers(settings)),
            mask_token=_mask_token(settings),
            trained_drafts=min(block_size if from_anchor else block_size - 1, MOST_WINDOWED_ROWS - 1),
            drafts_from_anchor=from_anchor,
            markov_rank=settings.size("markov_rank") if is_dspark else 0,
        )


def _refuse_other_maths(settings: Config) -> None:
    """They would go unnoticed, since a wrong draft is only rejected."""
    settings.expect("model_type", "qwen3")
    settings.expect("projector_type", "dspark")
    settings.expect("markov_head_type", "vanilla")
    settings.expect("draft_vocab_size", settings.get("vocab_size"))
    settings.expect("has_lm_head", False)
    settings.expect("conv_kernel_size", 0)
    settings.expect("final_logit_softcapping", 0)
    for scale in ("output_multiplier", "input_embedding_scale", "attention_value_scale"):
        settings.expect(scale, 1)


def _require_match(settings: Config, target: ModelConfig) -> None:
    def mismatch(made_for: str, has: int) -> CheckpointError:
        drafter = settings.path.parent
        return CheckpointError(f"The drafter {drafter} is for a model with {made_for}, and this one has {has:,}.")

    if (width := settings.size("hidden_size")) != target.hidden_size:
        raise mismatch(f"a hidden size of {width:,}", target.hidden_size)
    if (vocabulary := settings.size("vocab_size")) != target.vocab_size:
        raise mismatch(f"a vocabulary of {vocabulary:,}", target.vocab_size)
    layers = len(target.mixers) // target.blocks_a_layer
    if (stated := settings.size("num_target_layers", layers)) != layers:
        raise mismatch(f"{stated:,} layers", layers)
    if (least := max(_tapped_layers(settings)) + 1) > layers:
        raise mismatch(f"at least {least:,} layers", layers)


def _tapped_layers(settings: Config) -> list[int]:
    layers = settings.get("target_layer_ids")
    listed = isinstance(layers, list) and 0 < len(layers) <= _MOST_TAPS
    if not listed or not all(type(layer) is int and layer >= 0 for layer in layers):
        raise settings.refuse("target_layer_ids", f"which is not a list of 1 to {_MOST_TAPS} layers' numbers")
    return list(layers)


def _mask_token(settings: Config) -> int:
    token = settings.get("mask_token_id")
    if type(token) is not int or not 0 <= token < settings.size("vocab_size"):
        raise settings.refuse("mask_token_id", "which is not a token of the vocabulary")
    return token


def _layers(settings: Config) -> tuple[AttentionConfig, ...]:
    rotary = parse_rotary(settings, interleaved=not settings.flag("rope_is_neox_style", True))
    unwindowed = settings.updated({"sliding_window": None})  # which a main model's attention may not have
    attention = AttentionConfig.parse(unwindowed, rotary=rotary, head_norms=True)
    sinks = settings.flag("attention_sink_bias", False)

    count = layer_count(settings)
    kinds = settings.get("layer_types", ["full_attention"] * count)
    listed = isinstance(kinds, list) and len(kinds) == count
    if not listed or not all(kind in ("full_attention", "sliding_attention") for kind in kinds):
        raise settings.refuse("layer_types", f"which is not a list of {count} kinds of attention")
    return tuple(replace(attention, mask=_mask(settings, kind), sinks=sinks) for kind in kinds)


def _mask(settings: Config, kind: str) -> AttentionMask:
    """As in vLLM, `use_swa` and `causal` overrule the layer's kind."""
    sliding = kind == "sliding_attention"
    causal_key = next((key for key in ("causal", "dflash_query_causal") if settings.get(key) is not None), "is_causal")
    causal = settings.flag(causal_key, sliding)
    if not (sliding or settings.flag("use_swa", False)):
        return AttentionMask(causal=causal)
    window_key = "swa_window_size" if settings.get("swa_window_size") else "sliding_window"
    if (window := settings.size(window_key)) > _MOST_WINDOW:
        raise settings.refuse(window_key, f"which is above the limit of {_MOST_WINDOW:,}")
    return AttentionMask(window=window, causal=causal)

"""Rotary positions, from the ways in which configs give them."""

import math
from typing import Any

from leyden.backends.base import Rotary
from leyden.checkpoint.config import Config

MAX_HEAD_DIM = 1 << 16
MAX_CONTEXT = 1 << 30


def head_dim(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def _section(config: Config) -> str:
    """As in transformers, the older name wins: it is the one that model cards tell users to add."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _rope(config: Config) -> Config:
    return config.section("rope_parameters").updated(config.section(_section(config)).values())


def _scaling_key(rope: Config) -> str:
    return "type" if rope.get("type") and rope.get("rope_type", "default") == "default" else "rope_type"


def with_scaling(config: Config, scaling: dict[str, Any]) -> Config:
    """As if `scaling` had been written into the config's rope_scaling."""
    text = config.section("text_config") if config.get("text_config") else config
    scaled = text.updated({"rope_scaling": text.section("rope_scaling").values() | scaling})
    return scaled if text is config else config.updated({"text_config": scaled.values()})


def parse_rotary(config: Config, *, default_share: float = 1, interleaved: bool = False) -> Rotary:
    """`default_share` is the part of a head that turns, where the config does not say."""
    rope = _rope(config)
    rope.expect(_scaling_key(rope), "default", "llama3", "yarn")
    scaling = rope.get(_scaling_key(rope))

    theta = _theta(config, rope)
    columns = _turned_columns(config, rope, default_share)
    frequencies = [theta ** (-i / columns) for i in range(0, columns, 2)]
    if rope.get("divisors"):
        frequencies = _divide(frequencies, rope)
    if scaling == "llama3":
        frequencies = _scale_as_llama3(frequencies, rope)
    if scaling == "yarn":
        frequencies = _scale_by_yarn(frequencies, theta, config, rope)
        return Rotary(tuple(frequencies), interleaved, _yarn_magnitude(config, rope))
    return Rotary(tuple(frequencies), interleaved)


def max_context(config: Config) -> int:
    """Model cards have users turn YaRN on without raising max_position_embeddings."""
    stated = config.size("max_position_embeddings")
    rope = _rope(config)
    if rope.get(_scaling_key(rope)) != "yarn":
        return stated
    stretched = int(_original_context(config, rope) * _yarn_factor(config, rope))
    if stretched > MAX_CONTEXT:
        raise rope.refuse("factor", f"which would make the context longer than {MAX_CONTEXT:,} tokens")
    return max(stated, stretched)


def _theta(config: Config, rope: Config) -> float:
    source = rope if rope.get("rope_theta") else config
    theta = source.number("rope_theta", 10_000)
    if theta < 1:
        raise source.refuse("rope_theta", "which is less than 1")
    return theta


def _turned_columns(config: Config, rope: Config, default_share: float) -> int:
    source = rope if rope.get("partial_rotary_factor") else config
    share = source.number("partial_rotary_factor", default_share)
    size = head_dim(config)
    if size > MAX_HEAD_DIM:
        key = "head_dim" if config.get("head_dim") else "hidden_size"
        raise config.refuse(key, f"but a head can have at most {MAX_HEAD_DIM:,} columns")
    columns = int(size * share)
    if share != 1 and (columns % 2 or not 0 < columns <= size):
        raise source.refuse("partial_rotary_factor", "which does not leave whole pairs of a head's columns")
    if columns % 2:
        raise config.refuse("head_dim", "but rotary positions need an even one")
    return columns


def _divide(frequencies: list[float], rope: Config) -> list[float]:
    """As a GGUF stores any scaling that is fixed."""
    divisors = rope.get("divisors")
    one_each = isinstance(divisors, list) and len(divisors) == len(frequencies)
    if not one_each or not all(isinstance(divisor, int | float) and divisor > 0 for divisor in divisors):
        raise rope.refuse("divisors", f"which is not {len(frequencies)} positive numbers")
    return [frequency / divisor for frequency, divisor in zip(frequencies, divisors, strict=True)]


def _scale_as_llama3(frequencies: list[float], rope: Config) -> list[float]:
    """Waves that made few turns in the original context are slowed by `factor`, with a ramp between."""
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    factor = rope.number("factor")
    if factor < 1:
        raise rope.refuse("factor", "which is too small")
    if high <= low:
        raise rope.refuse("high_freq_factor", "which is too small")
    context = rope.size("original_max_position_embeddings")

    scaled = []
    for frequency in frequencies:
        turns = context * frequency / math.tau
        unscaled_share = min(1, max(0, (turns - low) / (high - low)))
        scaled.append(frequency * (unscaled_share + (1 - unscaled_share) / factor))
    return scaled


def _original_context(config: Config, rope: Config) -> int:
    return rope.size("original_max_position_embeddings", config.size("max_position_embeddings"))


def _yarn_factor(config: Config, rope: Config) -> float:
    factor = rope.number("factor", config.size("max_position_embeddings") / _original_context(config, rope))
    if factor < 1:
        raise rope.refuse("factor", "which is too small")
    return factor


def _scale_by_yarn(frequencies: list[float], theta: float, config: Config, rope: Config) -> list[float]:
    """As Llama 3's, but the ramp runs over the pairs' numbers, from `beta_fast` turns to `beta_slow`."""
    if theta == 1:
        raise rope.refuse(_scaling_key(rope), "which needs a rope_theta above 1")
    context, factor = _original_context(config, rope), _yarn_factor(config, rope)

    def pair_that_makes(turns: float) -> float:
        return len(frequencies) * math.log(context / (turns * math.tau)) / math.log(theta)

    first = pair_that_makes(rope.number("beta_fast", 0) or 32)
    last = pair_that_makes(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)

    scaled = []
    for pair, frequency in enumerate(frequencies):
        slowed_share = min(1, max(0, (pair - first) / (last - first or 0.001)))
        scaled.append(frequency * (1 - slowed_share + slowed_share / factor))
    return scaled


def _yarn_magnitude(config: Config, rope: Config) -> float:
    """It sharpens attention, which a longer context would flatten."""
    growth = 0.1 * math.log(_yarn_factor(config, rope))
    own, of_all = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = (1 + growth * own) / (1 + growth * of_all) if own and of_all else 1 + growth
    return rope.number("attention_factor", usual)

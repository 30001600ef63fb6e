"""Rotary positions, from the ways in which configs give them."""

import math
from dataclasses import dataclass
from typing import Self

from leyden.checkpoint.config import Config

MAX_HEAD_DIM = 1 << 16


def head_dim(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # one for each pair of a head's columns that turns
    interleaved: bool  # the columns of a pair are neighbours

    @classmethod
    def parse(cls, config: Config, *, default_share: float = 1, interleaved: bool = False) -> Self:
        """`default_share` is the part of a head that turns, where the config does not say."""
        rope = config.section("rope_parameters" if config.get("rope_parameters") else "rope_scaling")
        scaling_key = "rope_type" if rope.get("rope_type") else "type"
        rope.expect(scaling_key, "default", "llama3", "divided")

        theta = _theta(config, rope)
        columns = _turned_columns(config, rope, default_share)
        frequencies = [theta ** (-i / columns) for i in range(0, columns, 2)]
        if rope.get(scaling_key) == "llama3":
            frequencies = _scale_as_llama3(frequencies, rope)
        elif rope.get(scaling_key) == "divided":
            frequencies = _divide(frequencies, rope)
        return cls(tuple(frequencies), interleaved)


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

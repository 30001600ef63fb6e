"""How the publisher says that a model should be sampled and stopped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from leyden.checkpoint.config import Config
from leyden.checkpoint.gguf.discovery import gguf_file, read_header
from leyden.checkpoint.gguf.vocabulary import Vocabulary

_IN_A_GGUF = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True)
class GenerationDefaults:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @classmethod
    def read(cls, model: Path) -> Self:
        if gguf := gguf_file(model):
            header = read_header(gguf)
            stop_ids = Vocabulary(header).stop_ids()
            sampling = {ours: header.metadata.get(f"general.sampling.{theirs}") for ours, theirs in _IN_A_GGUF.items()}
            generation = Config(sampling, gguf)
        else:
            generation = Config.read(model / "generation_config.json", optional=True)
            config = Config.read(model / "config.json")
            sources = (generation, config, config.section("text_config"))
            stop_ids = frozenset(id for source in sources for id in source.token_ids("eos_token_id"))
        return cls(
            temperature=generation.number("temperature", 1.0),
            top_p=min(1.0, generation.number("top_p", 1.0)),
            top_k=0 if generation.get("top_k", 0) in (0, -1) else generation.size("top_k"),
            stop_ids=stop_ids,
            min_p=min(1.0, generation.number("min_p", 0.0)),
            repetition_penalty=generation.number("repetition_penalty", 1.0) or 1.0,
            presence_penalty=_penalty(generation, "presence_penalty"),
            frequency_penalty=_penalty(generation, "frequency_penalty"),
        )


def _penalty(generation: Config, key: str) -> float:
    value = generation.get(key, 0)
    if type(value) not in (int, float) or not -2 <= value <= 2:
        raise generation.refuse(key, "which is not a number from -2 to 2")
    return float(value)

"""How the publisher says that a model should be sampled and stopped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from leyden.checkpoint.config import Config


@dataclass(frozen=True)
class GenerationDefaults:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def read(cls, folder: Path) -> Self:
        generation = Config.read(folder / "generation_config.json", optional=True)
        stop_ids = generation.token_ids("eos_token_id") + Config.read(folder / "config.json").token_ids("eos_token_id")
        return cls(
            temperature=generation.number("temperature", 1.0),
            top_p=min(1.0, generation.number("top_p", 1.0)),
            top_k=0 if generation.get("top_k", 0) in (0, -1) else generation.size("top_k"),
            stop_ids=frozenset(stop_ids),
            min_p=min(1.0, generation.number("min_p", 0.0)),
            repetition_penalty=generation.number("repetition_penalty", 1.0) or 1.0,
        )

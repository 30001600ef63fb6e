"""What the typed config of every family holds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from leyden.backends.base import Backend
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import WeightSource
from leyden.models.base import Model
from leyden.models.layers.base import MixerConfig

MAX_LAYERS = 4096


@dataclass(frozen=True)
class ModelConfig(ABC):
    blocks_a_layer: ClassVar[int] = 2  # as the publisher counts layers

    vocab_size: int
    hidden_size: int
    max_context: int
    norm_eps: float
    tied_head: bool  # the head multiplies by the table of embeddings

    @classmethod
    @abstractmethod
    def parse(cls, config: Config) -> Self:
        """The one place where a family's settings are read, and refused if they are wrong or not supported."""

    @property
    @abstractmethod
    def mixers(self) -> tuple[MixerConfig, ...]:
        """Of each block, in order."""

    @abstractmethod
    def build(self, weights: WeightSource, ops: Backend) -> Model: ...


def layer_count(config: Config) -> int:
    count = config.size("num_hidden_layers")
    if count > MAX_LAYERS:
        raise config.refuse("num_hidden_layers", f"which is above the limit of {MAX_LAYERS:,}")
    return count

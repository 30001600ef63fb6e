"""What layers are built with, and what the layer at the heart of a block offers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Protocol

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.weights import WeightSource
from leyden.models.base import BlockKind, ModelState, StateLayout

_MAX_LOG_RATE = 80  # its exponential is still a finite float32


@dataclass(frozen=True)
class Builder:
    """Shared by all the layers of a model. They take their weights from it, and declare their state in its layout."""

    weights: WeightSource
    ops: Backend
    hidden_size: int
    norm_eps: float
    norm_offset: int = 0  # added to a norm's stored weights
    layout: StateLayout = field(default_factory=StateLayout)

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.constant(self.weights.floats(name, size))

    def zeros(self, size: int) -> Tensor:
        return self.ops.constant([0] * size)

    def decay_rates(self, name: str, heads: int) -> Tensor:
        """Negative rates, from the logarithms of their sizes."""
        logs = self.weights.floats(name, heads)
        return self.ops.constant([-math.exp(min(log, _MAX_LOG_RATE)) for log in logs])

    def conv_taps(self, name: str, channels: int, taps: int) -> Tensor:
        """[taps, channels], from PyTorch's [channels, 1, taps]."""
        stored = self.weights.floats(name, channels, 1, taps)
        return self.ops.constant(stored[:, 0].T)


class Mixer(Protocol):
    """A block adds its mixer's result to the residual stream: attention, a recurrence, an MLP or experts."""

    kind: BlockKind

    def __call__(self, x: Tensor, state: ModelState, batch: Batch) -> Tensor: ...


class MixerConfig(ABC):
    @abstractmethod
    def build(self, name: str, builder: Builder) -> Mixer: ...


class RecurrentConfig(MixerConfig):
    """Of a short convolution followed by a recurrence. Each keeps so many values for a sequence."""

    @property
    @abstractmethod
    def conv_values(self) -> int: ...

    @property
    @abstractmethod
    def state_values(self) -> int: ...

"""The files that one engine runs: the model's, and perhaps a block drafter's."""

from collections.abc import Iterator
from pathlib import Path

from leyden.backends.base import Backend
from leyden.checkpoint.sizes import Sizes
from leyden.checkpoint.weights import Weights
from leyden.engine.types import EngineOptions
from leyden.models import architecture, with_rope_scaling
from leyden.models.base import Model, Predictor
from leyden.models.drafters.block import BlockDrafter
from leyden.models.drafters.block_config import BlockDrafterConfig


class Checkpoints:
    """Mapped, and with their configs checked. No tensor has been read."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self.weights = Weights(folder)
        self.config = architecture(with_rope_scaling(self.weights.config(), options.rope_scaling))
        self._wants_mtp = options.wants_mtp
        self._drafter_weights: Weights | None = None
        self.drafter_config: BlockDrafterConfig | None = None
        if options.block_drafter:
            self._drafter_weights = Weights(options.block_drafter)
            self.drafter_config = BlockDrafterConfig.parse(self._drafter_weights.config(), self.config)

    def __iter__(self) -> Iterator[Weights]:
        yield self.weights
        if self._drafter_weights is not None:
            yield self._drafter_weights

    @property
    def sizes(self) -> Sizes:
        return Sizes(sum(weights.mapped_bytes for weights in self), tensors=len(self.weights))

    @property
    def used_bytes(self) -> int:
        """By what has been built."""
        return sum(weights.used_bytes for weights in self)

    def build(self, ops: Backend) -> tuple[Model, Predictor | None, BlockDrafter | None]:
        model = self.config.build(self.weights, ops)
        predictor = model.load_predictor() if self._wants_mtp else None
        if self.drafter_config is None or self._drafter_weights is None:
            return model, predictor, None
        return model, predictor, BlockDrafter(self.drafter_config, self._drafter_weights, model, ops)

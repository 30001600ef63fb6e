"""Whether the weights are still the ones that were loaded. They stay mapped, so a write to a file changes the model."""

from pathlib import Path

from leyden.backends.cpu import _kernels
from leyden.checkpoint.weights import Weights


class WeightsWatch:
    def __init__(self, weights: Weights) -> None:
        self._files = weights.watch
        # `cp` first cuts its target short. Without these, to read the part that is gone would end the process.
        self._guards = [(path, _kernels.MappingGuard(mapping)) for path, mapping in weights.mappings.items()]

    def changed(self) -> Path | None:
        """A file that may have been written to, or of which a part could not be read."""
        return self._files.changed() or next((path for path, guard in self._guards if guard.faulted), None)

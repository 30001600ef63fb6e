"""Whether the weights are still the ones that were loaded. They stay mapped, so a write to a file changes the model."""

from leyden.backends.cpu import _kernels
from leyden.checkpoint.watch import Change
from leyden.checkpoint.weights import Weights


class WeightsWatch:
    def __init__(self, weights: Weights) -> None:
        self._files = weights.watch
        # `cp` first cuts its target short. Without these, to read the part that is gone would end the process.
        self._guards = [(path, _kernels.MappingGuard(mapping)) for path, mapping in weights.mappings.items()]

    def change(self) -> Change | None:
        """A part that could not be read has become zeros, and so counts as written to."""
        unreadable = (Change(path, certain=True) for path, guard in self._guards if guard.faulted)
        return next(unreadable, None) or self._files.change()

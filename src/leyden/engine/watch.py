"""Whether the weights are still the ones that were loaded. They stay mapped, so a write to a file changes the model."""

from leyden.backends.cpu import _kernels
from leyden.checkpoint.watch import Change
from leyden.engine.checkpoints import Checkpoints


class WeightsWatch:
    def __init__(self, checkpoints: Checkpoints) -> None:
        self._watches = [weights.watch for weights in checkpoints]
        mappings = [each for weights in checkpoints for each in weights.mappings.items()]
        # `cp` first cuts its target short. Without these, to read the part that is gone would end the process.
        self._guards = [(path, _kernels.MappingGuard(mapping)) for path, mapping in mappings]

    def change(self) -> Change | None:
        """A part that could not be read has become zeros, and so counts as written to."""
        unreadable = (Change(path, certain=True) for path, guard in self._guards if guard.faulted)
        changes = filter(None, (watch.change() for watch in self._watches))
        return next(unreadable, None) or max(changes, key=lambda change: change.certain, default=None)

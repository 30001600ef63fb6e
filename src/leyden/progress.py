"""How long work tells of its progress. This one says nothing; the command line draws bars."""


class Progress:
    def stage(self, text: str, done: int, total: int) -> None:
        """One of a comparison's runs begins."""

    def step(self, text: str, total: int | None = None) -> None:
        """A part of a run begins."""

    def advance(self) -> None:
        """One of the part's `total` is done."""

    def say(self, text: str) -> None:
        """Something has happened that should stay on the screen."""

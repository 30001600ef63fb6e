"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Sequence


def unfinished(text: str, marker: str) -> int:
    """The length of the longest end of `text` that `marker` starts with, short of the whole marker."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return 0 if at < 0 else len(text) - at


class StopStrings:
    """Passes text on, less whatever may yet turn out to be a stop string. The one that ends first wins."""

    def __init__(self, stops: Sequence[str], include: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._include = include
        self._held = ""
        self.armed = True  # otherwise stop strings pass as any other text
        self.found: str | None = None

    def feed(self, text: str, final: bool) -> str:
        searched = len(self._held)
        text = self._held + text
        if self.armed and (span := self._first_stop(text, searched)):
            start, end = span
            self.found = text[start:end]
            self._held = ""
            return text[:end] if self._include else text[:start]
        certain = len(text)
        if not final:
            certain -= max((unfinished(text, stop) for stop in self._stops), default=0)
        self._held = text[certain:]
        return text[:certain]

    def _first_stop(self, text: str, searched: int) -> tuple[int, int] | None:
        """The start and the end of the first that ends beyond the `searched` characters. In a tie, of the longest."""
        spans = []
        for stop in self._stops:
            start = text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0:
                spans.append((start, start + len(stop)))
        return min(spans, key=lambda span: (span[1], span[0]), default=None)

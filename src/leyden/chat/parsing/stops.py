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
        self._stops, self._include = [stop for stop in stops if stop], include
        self._held = ""
        self.armed = True
        self.found: str | None = None

    def feed(self, text: str, final: bool) -> str:
        seen, text = len(self._held), self._held + text
        places = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops if self.armed]
        if found := [(at + len(stop), at) for at, stop in places if at >= 0]:
            end, at = min(found)
            self.found, self._held = text[at:end], ""
            return text[: end if self._include else at]
        cut = len(text) - (0 if final else max((unfinished(text, stop) for stop in self._stops), default=0))
        self._held = text[cut:]
        return text[:cut]

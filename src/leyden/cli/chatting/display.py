"""One reply on a terminal: the answer on stdout, and all else on stderr."""

import re
import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, stream: TextIO) -> None:
    """A model's or a server's text must not drive the terminal."""
    if stream.isatty():
        text = _CONTROLS.sub("", text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)


class Display:
    def __init__(self) -> None:
        self.reasoning = self.content = ""
        self._start = time.perf_counter()
        self._first = self._last = 0.0  # the times of those tokens
        self._bar: tqdm[Any] | None = None

    def progress(self, read: int, total: int, doing: str = "Reading the prompt") -> None:
        """It shows only if the wait is long."""
        if self._bar is None:
            every = 0.5 if sys.stderr.isatty() else 15
            layout = "{desc}: {percentage:3.0f}%|{bar}| {n:,} of {total:,} tokens [{elapsed}<{remaining}]"
            self._bar = tqdm(
                total=total, delay=2 * every, mininterval=every, miniters=0, leave=False, bar_format=layout
            )
        self._bar.set_description_str(doing, refresh=False)
        self._bar.update(read - self._bar.n)

    def add(self, reasoning: str, text: str) -> None:
        self.end_progress()
        self._last = time.perf_counter()
        self._first = self._first or self._last
        show(reasoning, sys.stderr)
        self.reasoning += reasoning
        if text and self.reasoning and not self.content:
            print(file=sys.stderr)
        show(text, sys.stdout)
        self.content += text

    def end_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def finish(self, tokens: int, finish_reason: str | None, place: str) -> None:
        if self.reasoning and not self.content:
            print(file=sys.stderr)
        print(flush=True)
        seconds = self._last - self._first
        rate = f" at {(tokens - 1) / seconds:.1f} tokens/s" if tokens > 1 and seconds else ""
        cut = ", cut off at the limit" if finish_reason == "length" else ""
        wait = (self._first or time.perf_counter()) - self._start
        show(f"[first token in {wait:.2f} s; {tokens} tokens{rate}{cut}; {place}]\n", sys.stderr)

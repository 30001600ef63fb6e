"""The one incremental parser of a reply: reasoning, then text and calls. How the text is split changes nothing."""

from typing import Any

from leyden.chat.parsing.calls import CALL, CallReader
from leyden.chat.parsing.events import CallEnd, CallStart, Event, Reasoning, Text
from leyden.chat.parsing.stops import StopStrings, unfinished

THINK_START, THINK_END = "<think>", "</think>"


class Parser:
    """Reasoning is kept to the byte, so that sent back it renders as it was written, and stays cached.

    `think_end` closes the thinking in which the reply starts, if it does. The newlines after it are dropped.
    A `structured` answer is either calls or text, never both.
    """

    def __init__(
        self,
        think_end: str | None,
        tools: dict[str, Any],
        stops: StopStrings,
        reader: type[CallReader],
        *,
        structured: bool = False,
        one_call: bool = False,
    ) -> None:
        self._think_end, self._tools, self._stops, self._one_call = think_end, tools, stops, one_call
        self._new_reader, self._reader = reader, reader(tools, leading_only=structured)
        self._thought = ""  # held back: it may be calls, or the start of `think_end`
        self._skip_newlines = self.thinking = think_end is not None
        self.stopped = False  # by a stop string, or after the one call

    def feed(self, text: str, ended: str | None = None) -> list[Event]:
        """`ended` comes with the last text: "stop" or "length"."""
        events: list[Event] = []
        if self.thinking:
            assert self._think_end
            thought, closed, text = (self._thought + text).partition(self._think_end)
            self.thinking = not closed
            known = len(thought) - (0 if closed or ended else unfinished(thought, self._think_end))
            certain = self._last_calls(thought[:known], None)[0]
            events += [Reasoning(thought[:certain])] * bool(certain)
            self._thought = thought[certain:]
        if self._skip_newlines:
            text = text.lstrip("\n")
            self._skip_newlines = not text
        answer = self._reader.feed(text, ended)
        if self._thought and (answer or ended):
            certain = len(self._thought)
            if ended == "stop" and all(isinstance(event, Text) and event.text.isspace() for event in answer):
                certain, calls = self._last_calls(self._thought, ended)
                answer = calls or answer
            events += [Reasoning(self._thought[:certain])] * bool(certain)
            self._thought = ""
        return events + self._until_stopped(answer, ended is not None)

    def _last_calls(self, thought: str, ended: str | None) -> tuple[int, list[Event]]:
        """From where the thinking is, or may yet be, only calls to declared tools. They stand in for no answer."""
        if not self._tools:
            return len(thought), []
        at = -1
        while (at := thought.find(CALL, at + 1)) >= 0:
            events = self._new_reader(self._tools).feed(thought[at:], ended)
            if not any(isinstance(e, Text) or (isinstance(e, CallStart) and e.name not in self._tools) for e in events):
                return at, events
        return len(thought) - (0 if ended else unfinished(thought, CALL)), []

    def _until_stopped(self, answer: list[Event], ended: bool) -> list[Event]:
        """Stop strings apply to the text, and not to the calls."""
        events: list[Event] = []
        for event in [*answer, *[None] * ended]:
            text = self._stops.feed(event.text, final=False) if isinstance(event, Text) else self._stops.feed("", True)
            events += [Text(text)] * bool(text)
            self.stopped = self._stops.found is not None
            if event and not isinstance(event, Text) and not self.stopped:
                events.append(event)
                self.stopped = self._one_call and isinstance(event, CallEnd)
            if self.stopped:
                break
        return events

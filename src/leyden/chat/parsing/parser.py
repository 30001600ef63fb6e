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
        self._think_end = think_end
        self._tools = tools
        self._stops = stops
        self._one_call = one_call
        self._reader_type = reader
        self._reader = reader(tools, leading_only=structured)
        self._held_thought = ""  # it may be calls, or the start of `think_end`
        self._skip_newlines = think_end is not None
        self.thinking = think_end is not None
        self.stopped = False  # by a stop string, or after the one call

    def feed(self, text: str, ended: str | None = None) -> list[Event]:
        """`ended` comes with the last text: "stop" or "length"."""
        reasoning = []
        if self.thinking:
            thought, text = self._think(text, ended)
            reasoning.append(thought)
        if self._skip_newlines:
            text = text.lstrip("\n")
            self._skip_newlines = not text
        answer = self._reader.feed(text, ended)
        if self._held_thought and (answer or ended):
            thought, answer = self._settle_held_thought(answer, ended)
            reasoning.append(thought)
        events: list[Event] = [Reasoning(thought) for thought in reasoning if thought]
        return events + self._until_stopped(answer, ended is not None)

    def _think(self, text: str, ended: str | None) -> tuple[str, str]:
        """What is now certain to be reasoning, and what follows the end of the thinking."""
        assert self._think_end
        thought, closed, rest = (self._held_thought + text).partition(self._think_end)
        self.thinking = not closed
        known = len(thought)
        if not closed and not ended:
            known -= unfinished(thought, self._think_end)
        certain, _ = self._trailing_calls(thought[:known], None)
        self._held_thought = thought[certain:]
        return thought[:certain], rest

    def _settle_held_thought(self, answer: list[Event], ended: str | None) -> tuple[str, list[Event]]:
        """The reasoning in it, and the answer. Calls that end the thinking count only if no answer follows them."""
        thought, self._held_thought = self._held_thought, ""
        blank = all(isinstance(event, Text) and event.text.isspace() for event in answer)
        if ended == "stop" and blank:
            start, calls = self._trailing_calls(thought, ended)
            return thought[:start], calls or answer
        return thought, answer

    def _trailing_calls(self, thought: str, ended: str | None) -> tuple[int, list[Event]]:
        """The position from which the thinking is, or may yet be, only calls to declared tools; and their events."""
        if not self._tools:
            return len(thought), []
        start = thought.find(CALL)
        while start >= 0:
            events = self._reader_type(self._tools).feed(thought[start:], ended)
            if all(map(self._may_be_of_declared_call, events)):
                return start, events
            start = thought.find(CALL, start + 1)
        begun_tag = 0 if ended else unfinished(thought, CALL)
        return len(thought) - begun_tag, []

    def _may_be_of_declared_call(self, event: Event) -> bool:
        if isinstance(event, CallStart):
            return event.name in self._tools
        return not isinstance(event, Text)

    def _until_stopped(self, answer: list[Event], ended: bool) -> list[Event]:
        """Stop strings apply to the text, and not to the calls."""
        events: list[Event] = []
        for event in answer:
            if isinstance(event, Text):
                events += self._through_stops(event.text, final=False)
            else:
                events += self._through_stops("", final=True)  # no stop string reaches across a call
                if not self.stopped:
                    events.append(event)
                    self.stopped = self._one_call and isinstance(event, CallEnd)
            if self.stopped:
                return events
        if ended:
            events += self._through_stops("", final=True)
        return events

    def _through_stops(self, text: str, final: bool) -> list[Event]:
        passed = self._stops.feed(text, final)
        self.stopped = self._stops.found is not None
        return [Text(passed)] if passed else []

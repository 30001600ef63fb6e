"""From a request's tokens, one at a time, to what its reader sees."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from leyden.chat.grammars.validation import StrictValue
from leyden.chat.messages import Message
from leyden.chat.parsing.events import CallEnd, Event, Reasoning, Text
from leyden.chat.parsing.parser import THINK_END, Parser
from leyden.chat.parsing.stops import StopStrings
from leyden.chat.prompting.prompts import Prompt
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.types import Token

_THINK_END_TOKEN = "\udffd"  # no decoded text holds it, so thinking that only spells the tag goes on


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one token adds to a reply. Text can lag its token: half a character or tag is held back."""

    token_id: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # whole calls, in OpenAI's form
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first
    finish_reason: str | None = None  # on the last delta: stop, length or tool_calls


@dataclass(frozen=True)
class Ending:
    """What ends a reply in its text, and not in its tokens."""

    stops: Sequence[str] = ()
    include_stop: bool = False
    min_tokens: int = 0


def _parser_for(prompt: Prompt, stops: StopStrings) -> Parser:
    think_end = None
    if prompt.thinking:
        think_end = THINK_END if prompt.thinking_end is None else _THINK_END_TOKEN
    conversation = prompt.conversation
    if conversation is None:
        return Parser(think_end, {}, stops, prompt.call_form.reader)
    return Parser(
        think_end,
        {} if prompt.grammar and prompt.grammar.start else conversation.callable_tools(),  # it is inside an answer
        stops,
        prompt.call_form.reader,
        structured=conversation.answer is not None,
        one_call=not conversation.parallel_tool_calls,
    )


class Reply:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, ending: Ending | None = None) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._ending = ending or Ending()
        self._stops = StopStrings(self._ending.stops, self._ending.include_stop)
        self._parser = _parser_for(prompt, self._stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        conversation = prompt.conversation
        self._never_empty = bool(conversation and conversation.chat_template_kwargs.get("force_nonempty_content"))
        self._strip_space = bool(conversation and conversation.ending != "open") and tokenizer.marks_first_word
        self._strip_newlines = False
        self._thinking_end = prompt.thinking_end  # None once it has come
        self.deltas: list[Delta] = []
        self.events: list[Event] = []  # of the last token
        self.reasoning_tokens = 0
        self.finish: str | None = None
        self.stop_reason: str | int | None = None  # the stop string or token that the request named

    def add(self, token: Token) -> Delta:
        self._stops.armed = len(self.deltas) >= self._ending.min_tokens
        opens = self._opens_thinking(token)
        events = self._parser.feed("" if opens else self._text(token), token.finish)
        self.events = events
        if self._parser.thinking and not opens and token.finish != "stop":
            self.reasoning_tokens += 1
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        text = "".join(event.text for event in events if isinstance(event, Text))
        calls = tuple(event.for_client() for event in events if isinstance(event, CallEnd))
        finish = "stop" if self._parser.stopped else token.finish
        if finish:
            called = bool(calls) or any(delta.tool_calls for delta in self.deltas)
            self.finish = "tool_calls" if finish == "stop" and called else finish
            self.stop_reason = self._stops.found or (token.id if token.named_stop else None)
            # If the request allows no empty answer, the reasoning stands in for one.
            blank = not called and not (self.text() + text).strip()
            if self._never_empty and blank and (thought := self.reasoning() + reasoning):
                events.append(Text(thought))
                text += thought
        delta = Delta(
            token_id=token.id,
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            logprob=token.logprobs.chosen if token.logprobs else None,
            top_logprobs=token.logprobs.top if token.logprobs else (),
            finish_reason=self.finish,
        )
        self.deltas.append(delta)
        return delta

    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    def reasoning(self) -> str:
        return "".join(delta.reasoning for delta in self.deltas)

    def calls(self) -> list[dict[str, Any]]:
        return [call for delta in self.deltas for call in delta.tool_calls]

    def strict_values(self) -> list[StrictValue]:
        """Those that the last token has completed. They must be checked before it is passed on."""
        grammar = self._prompt.grammar
        if grammar is None:
            return []
        values = [
            StrictValue(f"call to {event.name}", grammar.strict_tools[event.name], event.arguments)
            for event in self.events
            if isinstance(event, CallEnd) and event.name in grammar.strict_tools
        ]
        if grammar.strict_answer is not None and self.finish == "stop" and self.stop_reason is None:
            values.append(StrictValue("answer", grammar.strict_answer, grammar.start + self.text()))
        return values

    def message(self) -> Message:
        fields = {"content": self.text(), "reasoning_content": self.reasoning(), "tool_calls": self.calls()}
        return Message.model_validate({"role": "assistant"} | fields)

    def _opens_thinking(self, token: Token) -> bool:
        """A model that is left to open its thinking may answer at once, unless a grammar waits for the closing tag."""
        if self.deltas or self._prompt.thinking_start is None:
            return False
        opens = token.id == self._prompt.thinking_start
        self._strip_newlines = opens
        self._parser.thinking = opens or self._prompt.grammar is not None
        return opens

    def _text(self, token: Token) -> str:
        if token.id == self._thinking_end:  # a budget forces it even on a model that did not think
            self._thinking_end = None
            self._strip_newlines = False
            if not self._parser.thinking:
                return ""
            return self._decoder.decode(b"", final=True) + _THINK_END_TOKEN
        shown = token.finish != "stop" or (token.named_stop and self._ending.include_stop)
        data = self._tokenizer.token_bytes(token.id) if shown and token.id not in self._tokenizer.special_ids else b""
        text = self._decoder.decode(data, token.finish is not None)
        if self._strip_space and text:
            text = text.removeprefix(" ")
            self._strip_space = False
        if self._strip_newlines:
            text = text.lstrip("\n")
            self._strip_newlines = not text
        return text

"""From a request's tokens, one at a time, to what its reader sees."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from leyden.chat.conversation import Message, ToolCall
from leyden.chat.parser import Parser
from leyden.chat.prompts import Prompt
from leyden.chat.stops import StopStrings
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.types import Token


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


class Reply:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, StopStrings(stops)
        self._parser = Parser(
            prompt.thinking, prompt.conversation.callable_tools() if prompt.conversation else {}, self._stops
        )
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip_space = prompt.conversation is not None and tokenizer.marks_first_word
        self._calls: list[ToolCall] = []
        self.deltas: list[Delta] = []
        self.finished = False

    def add(self, token: Token) -> Delta:
        silent = token.finish == "stop" or token.id in self._tokenizer.special_ids
        text = self._decoder.decode(b"" if silent else self._tokenizer.token_bytes(token.id), token.finish is not None)
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        parsed = self._parser.feed(text, token.finish)
        self._calls += parsed.calls
        finish = "stop" if self._stops.stopped else token.finish
        self.finished = finish is not None
        delta = Delta(
            token_id=token.id,
            text=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=tuple(call.for_client() for call in parsed.calls),
            logprob=token.logprobs.chosen if token.logprobs else None,
            top_logprobs=token.logprobs.top if token.logprobs else (),
            finish_reason="tool_calls" if finish == "stop" and self._calls else finish,
        )
        self.deltas.append(delta)
        return delta

    def message(self) -> Message:
        return Message(
            role="assistant",
            content="".join(delta.text for delta in self.deltas),
            reasoning_content="".join(delta.reasoning for delta in self.deltas) or None,
            tool_calls=self._calls,
        )

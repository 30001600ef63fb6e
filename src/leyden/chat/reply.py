"""From a request's tokens, one at a time, to what its reader sees."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from leyden.chat.prompts import Prompt
from leyden.chat.stops import StopStrings
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.types import Token


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one token adds to a reply. Text can lag its token: half a character is held back."""

    token_id: int
    text: str = ""
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first
    finish_reason: str | None = None  # on the last delta


class Reply:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, StopStrings(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip_space = prompt.chat and tokenizer.marks_first_word
        self.finished = False

    def add(self, token: Token) -> Delta:
        final = token.finish is not None
        silent = token.finish == "stop" or token.id in self._tokenizer.special_ids
        text = self._decoder.decode(b"" if silent else self._tokenizer.token_bytes(token.id), final)
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        text = self._stops.feed(text, final)
        finish = "stop" if self._stops.stopped else token.finish
        self.finished = finish is not None
        return Delta(
            token_id=token.id,
            text=text,
            logprob=token.logprobs.chosen if token.logprobs else None,
            top_logprobs=token.logprobs.top if token.logprobs else (),
            finish_reason=finish,
        )

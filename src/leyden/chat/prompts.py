"""Prompt ids: a pure function of the request."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from leyden.chat.conversation import Conversation
from leyden.chat.template import ChatTemplate
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.types import Request, Sampling
from leyden.errors import RequestError


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    stop_ids: frozenset[int]
    chat: bool

    def request(self, id: int, sampling: Sampling) -> Request:
        return Request(id, self.ids, sampling, self.stop_ids)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode: it holds {text[error.start]!a}.") from None
    return text


class Prompter:
    def __init__(self, folder: Path) -> None:
        self.tokenizer, self._template = Tokenizer(folder), ChatTemplate(folder)
        end = self.tokenizer.control_ids.get(self._template.named_tokens.get("eos_token", ""))
        self._stop_ids = frozenset(() if end is None else (end,))

    def raw(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(_checked(prompt), add_special_tokens=add_special_tokens)
        return Prompt(prompt, self._stop_ids, chat=False)

    def chat(self, conversation: Conversation) -> Prompt:
        text = self._template.render(conversation.model_dump() | {"add_generation_prompt": True})
        return Prompt(self.tokenizer.encode(_checked(text)), self._stop_ids, chat=True)

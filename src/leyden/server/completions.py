"""POST /v1/completions"""

import asyncio
from collections.abc import Sequence
from typing import ClassVar

from fastapi import Response
from pydantic import Field, field_validator

from leyden.chat.reply import Delta
from leyden.server.fields import GenerationFields
from leyden.server.generation import Generation
from leyden.server.responses import Json
from leyden.server.service import Service

MAX_PROMPTS = 128


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class CompletionFields(GenerationFields):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {"suffix": ("",)}

    prompt: list[str | list[int]] = Field(max_length=MAX_PROMPTS)
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_or_many(cls, prompt: object) -> object:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("it must be a text, a list of token ids, or a list of either")


class _Choice:
    """Formats one prompt's reply, whole or a few deltas at a time."""

    def __init__(self, service: Service, fields: CompletionFields, index: int, prompt: Sequence[int]) -> None:
        self._service, self._fields, self._index = service, fields, index
        self._unsent_prompt: Sequence[int] | None = prompt
        self._offset = 0

    def format(self, deltas: Sequence[Delta]) -> Json:
        choice: Json = {
            "index": self._index,
            "text": "".join(delta.text for delta in deltas),
            "logprobs": None if self._fields.logprobs is None else self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }
        if self._fields.return_token_ids:
            choice |= {"prompt_token_ids": self._unsent_prompt, "token_ids": [delta.token_id for delta in deltas]}
            self._unsent_prompt = None
        return choice

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        text = self._service.token_text
        tokens, offsets, tops = [text(delta.token_id) for delta in deltas], [], []
        for token, delta in zip(tokens, deltas, strict=True):
            offsets.append(self._offset)
            self._offset += len(token)
            top: Json = {}  # tokens that are parts of a character all read U+FFFD: the likeliest keeps the key
            for other, logprob in (*delta.top_logprobs, (delta.token_id, delta.logprob)):
                top.setdefault(text(other), logprob)
            tops.append(top)
        chosen = [delta.logprob for delta in deltas]
        return {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets}


async def complete(service: Service, fields: CompletionFields) -> Response:
    service.check_model(fields.model)
    sampling = fields.sampling(fields.max_tokens, fields.logprobs)
    prompts = await asyncio.to_thread(
        lambda: [service.prompter.raw(raw, fields.add_special_tokens, fields.cache_salt) for raw in fields.prompt]
    )
    generation = Generation(service, fields, prompts, sampling)
    choices = [_Choice(service, fields, index, prompt.ids) for index, prompt in enumerate(prompts)]
    envelope = service.envelope("cmpl", "text_completion")
    if fields.stream:
        return generation.streamed(envelope, lambda index, delta: choices[index].format([delta]))
    return generation.whole(envelope, lambda index, reply: choices[index].format(reply.deltas))

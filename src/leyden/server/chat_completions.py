"""POST /v1/chat/completions"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from fastapi import Response
from pydantic import Field

from leyden.chat.conversation import Conversation
from leyden.chat.reply import Delta
from leyden.engine.types import MAX_TOP_LOGPROBS
from leyden.errors import RequestError
from leyden.server.fields import GenerationFields
from leyden.server.responses import Events, Eventual, Json
from leyden.server.service import Generation, Service


class ChatFields(GenerationFields):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {
        **dict.fromkeys(("tools", "functions", "documents", "chat_template_kwargs"), ([], {})),
        **dict.fromkeys(("chat_template", "reasoning_effort", "thinking_token_budget"), ()),
        **dict.fromkeys(("continue_final_message", "add_special_tokens"), (False,)),
        "add_generation_prompt": (True,),
        "tool_choice": ("auto", "none"),
    }

    messages: list[Any]
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def _logprob(service: Service, token: int, logprob: float | None) -> Json:
    return {"token": service.token_text(token), "logprob": logprob, "bytes": list(service.token_bytes(token))}


def _choice(service: Service, fields: ChatFields, deltas: Sequence[Delta]) -> Json:
    choice: Json = {"index": 0, "logprobs": None, "finish_reason": deltas[-1].finish_reason}
    if fields.logprobs:
        content = [
            _logprob(service, delta.token_id, delta.logprob)
            | {"top_logprobs": [_logprob(service, *other) for other in delta.top_logprobs]}
            for delta in deltas
        ]
        choice["logprobs"] = {"content": content}
    if fields.return_token_ids:
        choice["token_ids"] = [delta.token_id for delta in deltas]
    return choice


async def chat(service: Service, fields: ChatFields) -> Response:
    service.check_model(fields.model)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    max_tokens = fields.max_completion_tokens or fields.max_tokens
    sampling = fields.sampling(max_tokens, fields.top_logprobs if fields.logprobs else None)
    prompt = await asyncio.to_thread(lambda: service.prompter.chat(Conversation.parse(messages=fields.messages)))
    generation = Generation(service, [prompt], sampling, fields.stop)
    envelope = service.envelope("chatcmpl", "chat.completion.chunk" if fields.stream else "chat.completion")
    prompt_ids = {"prompt_token_ids": prompt.ids} if fields.return_token_ids else {}

    async def whole() -> Json:
        (deltas,) = await generation.collect()
        message = {"role": "assistant", "content": "".join(delta.text for delta in deltas)}
        choice = _choice(service, fields, deltas) | {"message": message}
        return envelope | prompt_ids | {"choices": [choice]} | generation.summary()

    async def chunks() -> AsyncGenerator[Json, None]:
        opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        yield envelope | prompt_ids | {"choices": [opening]}
        async with aclosing(generation.deltas()) as deltas:
            async for _, delta in deltas:
                yield envelope | {"choices": [_choice(service, fields, [delta]) | {"delta": {"content": delta.text}}]}
        if fields.stream_options.include_usage:
            yield envelope | {"choices": []} | generation.summary()

    return Events(chunks()) if fields.stream else Eventual(whole())

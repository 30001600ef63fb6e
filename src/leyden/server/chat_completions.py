"""POST /v1/chat/completions"""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi import Response
from pydantic import Field

from leyden.chat.reply import Delta, Reply
from leyden.engine.types import MAX_TOP_LOGPROBS
from leyden.errors import RequestError
from leyden.server.fields import ConversationFields, GenerationFields
from leyden.server.generation import Generation
from leyden.server.responses import Json
from leyden.server.service import Service


class ChatFields(GenerationFields, ConversationFields):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **GenerationFields.unsupported,
        **ConversationFields.unsupported,
        "add_special_tokens": (False,),
        "add_generation_prompt": (True,),
    }

    messages: Any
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


def _extras(reasoning: str | None, calls: list[Json]) -> Json:
    """Clients read the reasoning under one name or the other."""
    fields = {"reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


async def chat(service: Service, fields: ChatFields) -> Response:
    service.check_model(fields.model)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    max_tokens = fields.max_completion_tokens or fields.max_tokens
    sampling = fields.sampling(max_tokens, fields.top_logprobs if fields.logprobs else None)
    prompt = await asyncio.to_thread(lambda: service.prompter.chat(fields.conversation(), fields.cache_salt))
    generation = Generation(service, fields, [prompt], sampling)
    envelope = service.envelope("chatcmpl", "chat.completion.chunk" if fields.stream else "chat.completion")
    prompt_ids = {"prompt_token_ids": prompt.ids} if fields.return_token_ids else {}
    call_numbers = itertools.count()

    def whole(_: int, reply: Reply) -> Json:
        said = reply.message()
        message = {"role": "assistant", "content": said.content or (None if said.tool_calls else "")}
        calls = [call.for_client() for call in said.tool_calls or ()]
        return _choice(service, fields, reply.deltas) | {"message": message | _extras(said.reasoning_content, calls)}

    def chunk(_: int, delta: Delta) -> Json:
        calls = [{"index": next(call_numbers)} | call for call in delta.tool_calls]
        content = {"content": delta.text} if delta.text else {}
        return _choice(service, fields, [delta]) | {"delta": content | _extras(delta.reasoning, calls)}

    if not fields.stream:
        return generation.whole(envelope | prompt_ids, whole)
    opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    return generation.streamed(envelope, chunk, prompt_ids | {"choices": [opening]})

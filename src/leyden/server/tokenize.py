"""POST /tokenize"""

import asyncio

from leyden.errors import RequestError
from leyden.server.fields import ConversationFields
from leyden.server.responses import Json
from leyden.server.service import Service


class TokenizeFields(ConversationFields):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True


def _ids(service: Service, fields: TokenizeFields) -> list[int]:
    if (fields.prompt is None) == (fields.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    if fields.prompt is not None:
        return list(service.prompter.raw(fields.prompt, fields.add_special_tokens is not False).ids)
    if fields.add_special_tokens:
        raise RequestError("With messages, the chat template decides on special tokens.", "add_special_tokens")
    return list(service.prompter.chat(fields.conversation(), fields.cache_salt, fields.add_generation_prompt).ids)


async def tokenize(service: Service, fields: TokenizeFields) -> Json:
    service.check_model(fields.model)
    ids = await asyncio.to_thread(_ids, service, fields)
    return {"count": len(ids), "max_model_len": service.engine.info.max_model_len, "tokens": ids}

"""POST /tokenize and /detokenize"""

from fastapi import Response
from pydantic import Field

from leyden.chat.prompting.prompts import MOST_TOKENS
from leyden.errors import RequestError
from leyden.server.fields import Fields, Many
from leyden.server.protocols.completions.chat_request import ConversationFields
from leyden.server.served_model import Service
from leyden.server.transport import Json, json_response


class TokenizeFields(ConversationFields, Fields):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeFields(Fields):
    tokens: Many[int] = Field(max_length=MOST_TOKENS)


def _ids(service: Service, fields: TokenizeFields) -> list[int]:
    if (fields.prompt is None) == (not fields.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    if fields.prompt is not None:
        return list(service.prompter.raw(fields.prompt, fields.add_special_tokens is not False).ids)
    ids = service.prompter.chat(fields.conversation(), service.salt(fields.cache_salt)).ids
    return [*(service.prompter.raw("").ids if fields.add_special_tokens else ()), *ids]


def tokenize(service: Service, fields: TokenizeFields) -> Response:
    ids = _ids(service, fields)
    body: Json = {"count": len(ids), "max_model_len": service.engine.info.max_model_len, "tokens": ids}
    return json_response(
        body | {"token_strs": list(map(service.token_text, ids)) if fields.return_token_strs else None}
    )


def detokenize(service: Service, fields: DetokenizeFields) -> Response:
    service.engine.info.check_ids(fields.tokens, "tokens")
    return json_response({"prompt": service.prompter.tokenizer.decode(fields.tokens)})

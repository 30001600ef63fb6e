"""POST /tokenize and /detokenize"""

from collections.abc import Sequence

from fastapi import Response
from pydantic import Field

from leyden.chat.prompting.prompts import MOST_TOKENS
from leyden.errors import RequestError
from leyden.server.fields import Fields, Many
from leyden.server.generation import warnings_field
from leyden.server.protocols.completions.chat_request import ConversationFields
from leyden.server.served_model import ServedModel
from leyden.server.transport import json_response


class TokenizeFields(ConversationFields, Fields):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeFields(Fields):
    tokens: Many[int] = Field(max_length=MOST_TOKENS)


def _ids_and_warnings(served: ServedModel, fields: TokenizeFields) -> tuple[list[int], Sequence[str]]:
    if (fields.prompt is None) == (not fields.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    if fields.prompt is not None:
        return list(served.prompter.raw(fields.prompt, fields.add_special_tokens is not False).ids), ()
    prompt = served.prompter.chat(fields.conversation(), fields.scope)
    special_ids = served.prompter.raw("").ids if fields.add_special_tokens else ()
    return [*special_ids, *prompt.ids], prompt.warnings


def tokenize(served: ServedModel, fields: TokenizeFields) -> Response:
    ids, warnings = _ids_and_warnings(served, fields)
    body = {
        "count": len(ids),
        "max_model_len": served.engine.info.max_model_len,
        "tokens": ids,
        "token_strs": [served.token_text(id) for id in ids] if fields.return_token_strs else None,
    }
    return json_response(body | warnings_field([*fields.text_warnings(), *warnings]))


def detokenize(served: ServedModel, fields: DetokenizeFields) -> Response:
    served.engine.info.check_ids(fields.tokens, "tokens")
    return json_response({"prompt": served.prompter.tokenizer.decode(fields.tokens)})

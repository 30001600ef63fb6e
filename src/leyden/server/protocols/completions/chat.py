"""POST /v1/chat/completions"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from fastapi import Response
from pydantic import Field

from leyden.chat.conversation import MAX_MESSAGES
from leyden.chat.messages import Message
from leyden.chat.parsing.events import Arguments, CallStart
from leyden.chat.parsing.reply import Delta
from leyden.engine.types import MAX_TOP_LOGPROBS
from leyden.errors import RequestError
from leyden.server.fields import ReplyLimit, Unsupported
from leyden.server.generation import Choice, Generation, Update
from leyden.server.protocols.completions.chat_request import ConversationFields
from leyden.server.protocols.completions.choices import ChoiceFields, ChoiceWriter
from leyden.server.protocols.tool_kinds import CustomInput
from leyden.server.served_model import ServedModel, new_id
from leyden.server.transport import Json


class ChatFields(ChoiceFields, ConversationFields):
    unsupported: ClassVar[Unsupported] = {
        **ChoiceFields.unsupported,
        **ConversationFields.unsupported,
        **dict.fromkeys(("add_special_tokens", "echo"), (False,)),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = None
    max_completion_tokens: ReplyLimit | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


class _Writer(ChoiceWriter):
    def __init__(self, generation: Generation, fields: ChatFields) -> None:
        super().__init__(generation, fields, "chat.completion.chunk" if fields.stream else "chat.completion")
        self._fields = fields
        self._served = generation.served
        self._calls_begun: Counter[int] = Counter()  # by the choice's index
        self._custom_names = {tool.name for tool in fields.custom_tools.values()}
        self._custom_inputs: dict[int, CustomInput | None] = {}  # of each choice's open call

    def opening(self) -> list[Json]:
        events = []
        for choice in self.generation.choices:
            empty = self.common_fields(choice, []) | {"delta": {"role": "assistant", "content": ""}}
            events.append(self.envelope | {"choices": [empty]})
        events[0] |= self._prompt_ids()
        return events

    def chunk(self, choice: Choice, update: Update | None) -> Json:
        if update is None:
            return self._choice_fields(choice, []) | {"delta": {"content": ""}}
        delta: Json = {"content": update.delta.text} if update.delta.text else {}
        delta |= self._extras(update.delta.reasoning, self._call_pieces(update))
        return self._choice_fields(choice, [update.delta]) | {"delta": delta}

    def answer(self, choice: Choice) -> Json:
        reply = choice.reply
        calls = [self._whole_call(call) for call in reply.calls()]
        message: Json = {"role": "assistant", "content": reply.text()}
        if calls and not message["content"]:
            message["content"] = None
        message |= self._extras(reply.reasoning(), calls)
        return self._choice_fields(choice, reply.deltas) | {"message": message}

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids()

    def _prompt_ids(self) -> Json:
        if not self._fields.return_token_ids:
            return {}
        return {"prompt_token_ids": list(self.generation.choices[0].prompt.ids)}

    def _whole_call(self, call: Json) -> Json:
        function = call["function"]
        if function["name"] not in self._custom_names:
            return call
        value = next(iter(json.loads(function["arguments"]).values()), "")
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return {"id": call["id"], "type": "custom", "custom": {"name": function["name"], "input": text}}

    def _call_pieces(self, update: Update) -> list[Json]:
        """One for each call that the update begins or goes on with."""
        choice = update.choice.index
        pieces: list[Json] = []
        for event in update.events:
            if isinstance(event, CallStart):
                self._custom_inputs[choice] = CustomInput() if event.name in self._custom_names else None
            custom = self._custom_inputs.get(choice)
            kind, field = ("custom", "input") if custom else ("function", "arguments")
            begun = self._calls_begun[choice]
            if isinstance(event, CallStart):
                pieces.append({"index": begun, "id": event.id, "type": kind, kind: {"name": event.name, field: ""}})
                self._calls_begun[choice] += 1
            elif isinstance(event, Arguments):
                if not pieces:
                    pieces.append({"index": begun - 1, kind: {field: ""}})
                pieces[-1][kind][field] += custom.piece(event) if custom else event.json
        return pieces

    def _extras(self, reasoning: str, calls: list[Json]) -> Json:
        """Clients read the reasoning under one name or the other."""
        reasoning = reasoning if self._fields.shows_thinking else ""
        fields = {"reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _choice_fields(self, choice: Choice, deltas: Sequence[Delta]) -> Json:
        if not self._fields.logprobs:
            return self.common_fields(choice, deltas)
        content = [
            self._logprob(delta.token_id, delta.logprob)
            | {"top_logprobs": [self._logprob(*other) for other in delta.top_logprobs]}
            for delta in deltas
        ]
        return self.common_fields(choice, deltas) | {"logprobs": {"content": content}}

    def _logprob(self, token: int, logprob: float | None) -> Json:
        served = self._served
        return {"token": served.token_text(token), "logprob": logprob, "bytes": list(served.token_bytes(token))}


def chat(served: ServedModel, fields: ChatFields) -> Response:
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    sampling = fields.sampling(
        fields.max_completion_tokens or fields.max_tokens,
        fields.top_logprobs if fields.logprobs else None,
        fields.thinking_budget(),
    )
    prompt = served.prompt(fields.conversation(fields.structure()), fields.scope)
    generation = Generation(served, fields, [prompt], sampling, new_id("chatcmpl-"))
    return generation.response(_Writer(generation, fields))

"""POST /v1/messages and /v1/messages/count_tokens"""

import json

from fastapi import Response

from leyden.chat.parsing.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from leyden.errors import LeydenError
from leyden.server.errors import Fault
from leyden.server.generation import Generation, Update
from leyden.server.protocols.messages.request import MessageFields, signature
from leyden.server.served_model import ServedModel, new_id
from leyden.server.transport import Json, json_response

_THINKING, _TEXT = {"type": "thinking", "thinking": "", "signature": ""}, {"type": "text", "text": ""}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class _Writer:
    named_events = True

    def __init__(self, generation: Generation, fields: MessageFields) -> None:
        self._generation, self._choice = generation, generation.choices[0]
        self._hide_thinking = fields.thinking is not None and fields.thinking.display == "omitted"
        self._started = False
        self._content: list[Json] = []
        self._index = -1
        self._open: Json | None = None
        self._pieces: list[str] = []

    def opening(self) -> list[Json]:
        """The message starts with the first token, or the first keep-alive, so that its usage is right if it can be."""
        return []

    def update(self, update: Update) -> list[Json]:
        events = self._start() + [one for event in update.events for one in self._write(event)]
        return events + self._close() if update.delta.finish_reason else events

    def keep_alive(self) -> list[Json]:
        """Some clients tire of pings alone."""
        events = [*self._start(), {"type": "ping"}]
        if self._index < 0:
            events += self._enter(_THINKING if self._choice.prompt.thinking else _TEXT)
        return events + self._add("") if self._open else events

    def closing(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()} | self._generation.account()
        return [last, {"type": "message_stop"}]

    def failure(self, error: LeydenError) -> list[Json]:
        return [Fault.of(error).for_anthropic()]

    def whole(self) -> Json:
        return self._message() | {"content": self._content} | self._ending() | self._generation.account()

    def _message(self) -> Json:
        names = {"id": self._generation.id, "type": "message", "role": "assistant"}
        return names | {"model": self._generation.served.name, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _ending(self) -> Json:
        reply = self._choice.reply
        if reply.finish == "stop" and isinstance(reply.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_reason}
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(reply.finish or "", "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _start(self) -> list[Json]:
        if self._started:
            return []
        self._started, empty = True, {"content": list[Json](), "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": self._message() | empty}]

    def _write(self, event: Event) -> list[Json]:
        match event:
            case Reasoning(text):
                return self._enter(_THINKING) + self._add(text)
            case Text(text):
                return self._enter(_TEXT) + self._add(text)
            case CallStart(id, name):
                return self._enter({"type": "tool_use", "id": id, "name": name, "input": {}})
            case Arguments(piece):
                return self._add(piece)
            case CallEnd(arguments=arguments):
                assert self._open
                self._content.append(self._open | {"input": json.loads(arguments)})
                return self._close()

    def _enter(self, block: Json) -> list[Json]:
        if self._open is block:
            return []
        events = self._close()
        self._open, self._pieces = block, []
        self._index += 1
        return [*events, {"type": "content_block_start", "index": self._index, "content_block": block}]

    def _add(self, piece: str) -> list[Json]:
        assert self._open
        self._pieces.append(piece)
        kind, field = _DELTAS[self._open["type"]]
        return [self._delta({"type": kind, field: "" if self._open is _THINKING and self._hide_thinking else piece})]

    def _close(self) -> list[Json]:
        block, self._open, text, events = self._open, None, "".join(self._pieces), []
        if block is _THINKING:
            signed = {"signature": signature(text if self._hide_thinking else "")}
            self._content.append(_THINKING | {"thinking": "" if self._hide_thinking else text} | signed)
            events.append(self._delta({"type": "signature_delta"} | signed))
        elif block is _TEXT:
            self._content.append(_TEXT | {"text": text})
        return [*events, {"type": "content_block_stop", "index": self._index}] if block else []

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def create_message(served: ServedModel, fields: MessageFields) -> Response:
    sampling = fields.sampling(fields.max_tokens, budget=fields.thinking_budget())
    prompt = served.prompt(fields.conversation(), fields.cache_salt)
    generation = Generation(served, fields, [prompt], sampling, new_id("msg_"))
    return generation.response(_Writer(generation, fields))


def count_tokens(served: ServedModel, fields: MessageFields) -> Response:
    prompt = served.prompter.chat(fields.conversation(), served.salt(fields.cache_salt))
    return json_response({"input_tokens": len(prompt.ids)})

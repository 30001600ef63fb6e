"""POST /v1/messages and /v1/messages/count_tokens"""

import json

from fastapi import Response

from leyden.chat.parsing.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from leyden.errors import LeydenError
from leyden.server.errors import Fault
from leyden.server.generation import Generation, Update, warnings_field
from leyden.server.protocols.messages.request import MessageFields
from leyden.server.protocols.thinking import packed
from leyden.server.served_model import ServedModel, new_id
from leyden.server.transport import Json, json_response

_THINKING = {"type": "thinking", "thinking": "", "signature": ""}
_TEXT = {"type": "text", "text": ""}
# For each type of block: the type of its deltas, and the field that they fill.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class _Writer:
    named_events = True
    shows_progress = False

    def __init__(self, generation: Generation, fields: MessageFields) -> None:
        self._generation = generation
        self._choice = generation.choices[0]
        self._hide_thinking = not fields.shows_thinking
        self._started = False
        self._content: list[Json] = []  # the blocks that are complete
        self._index = -1  # of the last block that has begun
        self._open: Json | None = None  # the block that is being written, as it began
        self._pieces: list[str] = []  # of its text

    def opening(self) -> list[Json]:
        """The message starts with the first token, or the first keep-alive, so that its usage is right if it can be."""
        return []

    def update(self, update: Update) -> list[Json]:
        events = self._start()
        for event in update.events:
            events += self._write(event)
        if update.delta.finish_reason:
            events += self._close()
        return events

    def keep_alive(self) -> list[Json]:
        """Some clients tire of pings alone."""
        events = [*self._start(), {"type": "ping"}]
        if self._index < 0:
            events += self._enter(_THINKING if self._choice.prompt.thinking else _TEXT)
        if self._open:
            events += self._add("")
        return events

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
        self._started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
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
        self._open = block
        self._pieces = []
        self._index += 1
        return [*events, {"type": "content_block_start", "index": self._index, "content_block": block}]

    def _add(self, piece: str) -> list[Json]:
        assert self._open
        self._pieces.append(piece)
        kind, field = _DELTAS[self._open["type"]]
        hidden = self._open is _THINKING and self._hide_thinking
        return [self._delta({"type": kind, field: "" if hidden else piece})]

    def _close(self) -> list[Json]:
        if self._open is None:
            return []
        text = "".join(self._pieces)
        events = []
        if self._open is _THINKING:
            shown, hidden = ("", text) if self._hide_thinking else (text, "")
            signed = {"signature": packed(hidden)}  # clients want one, and send it back
            self._content.append(_THINKING | {"thinking": shown} | signed)
            events.append(self._delta({"type": "signature_delta"} | signed))
        elif self._open is _TEXT:
            self._content.append(_TEXT | {"text": text})
        self._open = None
        return [*events, {"type": "content_block_stop", "index": self._index}]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def create_message(served: ServedModel, fields: MessageFields) -> Response:
    sampling = fields.sampling(fields.max_tokens, budget=fields.thinking_budget())
    prompt = served.prompt(fields.conversation(), fields.scope)
    generation = Generation(served, fields, [prompt], sampling, new_id("msg_"))
    return generation.response(_Writer(generation, fields))


def count_tokens(served: ServedModel, fields: MessageFields) -> Response:
    prompt = served.prompter.chat(fields.conversation(), fields.scope)
    return json_response(
        {"input_tokens": len(prompt.ids)} | warnings_field([*fields.text_warnings(), *prompt.warnings])
    )

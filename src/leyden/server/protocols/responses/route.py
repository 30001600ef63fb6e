"""POST /v1/responses"""

import itertools
import time

from fastapi import Response

from leyden.chat.parsing.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from leyden.errors import LeydenError
from leyden.server.errors import Fault
from leyden.server.generation import Generation, Update
from leyden.server.protocols.responses.history import History
from leyden.server.protocols.responses.request import ResponseFields
from leyden.server.protocols.responses.tools import Toolbox
from leyden.server.protocols.thinking import packed
from leyden.server.protocols.tool_kinds import CustomInput
from leyden.server.served_model import ServedModel, new_id
from leyden.server.transport import Json

# For each type of item: the name of its events, and the field that they fill.
_WRITTEN = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store",
    "temperature", "top_p", "truncation",
}  # fmt: skip


class _Writer:
    named_events = True
    shows_progress = False

    def __init__(self, generation: Generation, fields: ResponseFields, history: History, toolbox: Toolbox) -> None:
        self._generation = generation
        self._fields = fields
        self._history = history
        self._toolbox = toolbox
        self._sequence_numbers = itertools.count()
        self._created = int(time.time())
        self._output: list[Json] = []  # the items that are done
        self._begun = 0  # items, with any call that never ended
        self._open: Json | None = None  # the item that is being written, as it began
        self._pieces: list[str] = []  # of its text
        self._custom_input = CustomInput()

    def opening(self) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.keep_alive()]

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def update(self, update: Update) -> list[Json]:
        events = []
        for event in update.events:
            events += self._write(event)
        if finish := update.delta.finish_reason:
            events += self._leave("incomplete" if finish == "length" else "completed")
        return events

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, error: LeydenError) -> list[Json]:
        fault = Fault.of(error)
        reason = {"code": "invalid_prompt" if fault.status < 500 else "server_error", "message": fault.message}
        return [self._event("failed", response=self._response("failed") | {"error": reason})]

    def whole(self) -> Json:
        self._history.keep_response(self._generation.id, self._output)
        usage = self._generation.usage()
        cut = self._generation.choices[0].reply.finish == "length"
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning} | usage.predictions,
            "total_tokens": usage.prompt + usage.completion,
        }
        ending = {"usage": counts, "incomplete_details": {"reason": "max_output_tokens"} if cut else None}
        return self._response("incomplete" if cut else "completed") | ending | self._generation.account()

    def _response(self, status: str) -> Json:
        choice = self._fields.tool_choice
        tools = [tool for tool in self._fields.tools if tool.type in ("function", "custom", "namespace")]
        return self._fields.model_dump(include=_ECHOED) | {
            "id": self._generation.id,
            "object": "response",
            "created_at": self._created,
            "model": self._generation.served.name,
            "status": status,
            "output": list(self._output),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "tools": [tool.model_dump(exclude_unset=True) for tool in tools],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _write(self, event: Event) -> list[Json]:
        match event:
            case Reasoning(text) if self._fields.shows_thinking:
                return self._enter({"type": "reasoning", "summary": [], "content": []}, "rs_") + self._add(text)
            case Text(text):
                return self._enter({"type": "message", "role": "assistant", "content": []}, "msg_") + self._add(text)
            case CallStart(id, name):
                return self._enter_call(id, name)
            case Arguments():
                return self._add_arguments(event)
            case CallEnd():
                return self._close("completed")
        return []

    def _enter_call(self, id: str, shown_name: str) -> list[Json]:
        self._custom_input = CustomInput()
        offered = self._toolbox.offered.get(shown_name)
        call: Json = {"type": "function_call", "call_id": id, "name": offered.tool.name if offered else shown_name}
        if offered and offered.namespace:
            call["namespace"] = offered.namespace
        if offered and offered.tool.type == "custom":
            return self._enter(call | {"type": "custom_tool_call", "input": ""}, "ctc_")
        return self._enter(call | {"arguments": ""}, "fc_")

    def _add_arguments(self, arguments: Arguments) -> list[Json]:
        assert self._open
        if self._open["type"] != "custom_tool_call":
            return self._add(arguments.json)
        return self._add(self._custom_input.piece(arguments))

    def _enter(self, item: Json, prefix: str) -> list[Json]:
        if self._open and self._open["type"] == item["type"]:
            return []
        events = self._leave("completed")
        self._open = {"id": new_id(prefix), "status": "in_progress"} | item
        self._pieces = []
        self._begun += 1
        events.append(self._event("output_item.added", output_index=self._begun - 1, item=self._open))
        if "content" in item:
            events.append(self._about("content_part.added", part=self._part("")))
        return events

    def _add(self, piece: str) -> list[Json]:
        assert self._open
        self._pieces.append(piece)
        name, _ = _WRITTEN[self._open["type"]]
        return [self._about(f"{name}.delta", delta=piece)] if piece else []

    def _leave(self, status: str) -> list[Json]:
        """A call that has not ended is never done: that event is what makes a client run it."""
        if self._open and "call_id" in self._open:
            self._open = None
        return self._close(status) if self._open else []

    def _close(self, status: str) -> list[Json]:
        assert self._open
        name, field = _WRITTEN[self._open["type"]]
        text = "".join(self._pieces)
        events = [self._about(f"{name}.done", **{field: text})]
        item = self._open | {"status": status}
        if "content" in item:
            item["content"] = [self._part(text)]
            events.append(self._about("content_part.done", part=self._part(text)))
        else:
            item[field] = text
        if item["type"] == "reasoning" and "reasoning.encrypted_content" in self._fields.include:
            item["encrypted_content"] = packed(text)
        self._output.append(item)
        self._history.keep_item(item)
        self._open = None
        return [*events, self._event("output_item.done", output_index=self._begun - 1, item=item)]

    def _part(self, text: str) -> Json:
        assert self._open
        kind, _ = _WRITTEN[self._open["type"]]
        part: Json = {"type": kind, "text": text}
        if kind == "output_text":
            part["annotations"] = []
        return part

    def _about(self, kind: str, **fields: object) -> Json:
        """An event about the open item."""
        assert self._open
        if "content" in self._open:
            fields["content_index"] = 0
        else:
            fields["name"] = self._open["name"]
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._open["id"], output_index=self._begun - 1, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}


def respond(served: ServedModel, fields: ResponseFields) -> Response:
    sampling = fields.sampling(fields.max_output_tokens, budget=fields.thinking_budget())
    history = History(served.responses, fields)
    toolbox = fields.toolbox(history.items)
    prompt = served.prompt(fields.conversation(history.items, toolbox, history.warnings), fields.scope)
    generation = Generation(served, fields, [prompt], sampling, new_id("resp_"))
    return generation.response(_Writer(generation, fields, history, toolbox))

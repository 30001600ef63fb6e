"""One request in each protocol's form, and each protocol's answer in one form."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from starlette.testclient import TestClient

from leyden.chat.prompting.prompts import Prompter
from leyden.engine.types import EngineInfo, Load, Token
from leyden.server.app import create_app
from leyden.server.door.access import Access
from leyden.server.door.intake import Intake
from leyden.server.roster import OneModel
from leyden.server.served_model import ServedModel
from tests.running import events

CHAT, RESPONSES, MESSAGES = ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # each a name and its arguments
    warnings: str = ""
    error: str = ""
    cut: bool = False


def ask(api, route, body, stream=False):
    response = api.http.post(route, content=json.dumps(body | {"stream": stream}))
    if response.status_code != 200:
        assert response.status_code == 400, response.text
        return Answer(error=response.json()["error"]["message"])
    sent = list(events(response.iter_lines())) if stream else [response.json()]
    last = sent[-1].get("response", sent[-1])
    if last.get("error"):
        return Answer(error=last["error"]["message"])
    read = {RESPONSES: _read_response, MESSAGES: _read_message}.get(route, _read_choices)
    answer = read(sent)
    answer.warnings = " ".join(text for event in sent for text in event.get("response", event).get("warnings", ()))
    return answer


def _read_choices(sent):
    answer, calls = Answer(), {}
    for choice in (choice for event in sent for choice in event["choices"]):
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        answer.text += message.get("content") or ""
        answer.reasoning += message.get("reasoning_content", "")
        answer.cut = choice["finish_reason"] == "length"
        for number, call in enumerate(message.get("tool_calls", ())):
            whole = calls.setdefault(call.get("index", number), [call["function"].get("name"), ""])
            whole[1] += call["function"]["arguments"]
    answer.calls = [] if answer.cut else [(name, json.loads(arguments)) for name, arguments in calls.values()]
    return answer


def _read_response(sent):
    response = sent[-1].get("response", sent[-1])
    answer = Answer(cut=response["status"] == "incomplete")
    for item in response["output"]:
        if item["type"] == "function_call":
            answer.calls.append((item["name"], json.loads(item["arguments"])))
        elif item["type"] == "reasoning":
            answer.reasoning += item["content"][0]["text"]
        else:
            answer.text += item["content"][0]["text"]
    return answer


def _read_message(sent):
    blocks = sent[0].get("content", [])
    for event in sent:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for name in event["delta"].keys() - {"type"}:
                blocks[-1][name] = blocks[-1].get(name, "") + event["delta"][name]
    answer = Answer(*("".join(block.get(name, "") for block in blocks) for name in ("text", "thinking")))
    answer.cut = any(event.get("delta", event).get("stop_reason") == "max_tokens" for event in sent)
    for block in blocks:
        if block["type"] == "tool_use" and not answer.cut:
            answer.calls.append(
                (block["name"], json.loads(block["partial_json"]) if "partial_json" in block else block["input"])
            )
    return answer


def translated(body, source, target):
    """Parts of a message keep their spelling, and so do fields that no protocol has of its own."""
    if source == target:
        return body
    chat = _from_messages(body) if source == MESSAGES else body
    return {CHAT: dict, RESPONSES: _to_responses, MESSAGES: _to_messages}[target](chat)


def _from_messages(body):
    body = dict(body)
    messages = [{"role": "system", "content": body.pop("system")}] if "system" in body else []
    for turn in body["messages"]:
        blocks = turn["content"] if isinstance(turn["content"], list) else [{"type": "text", "text": turn["content"]}]
        calls, others = [], []
        for block in blocks:
            if block["type"] == "tool_use":
                calls.append(
                    {"id": block["id"], "function": {"name": block["name"], "arguments": json.dumps(block["input"])}}
                )
            elif block["type"] == "tool_result":
                messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": block["content"]})
            else:
                others.append(block)
        if calls or others:
            messages.append({"role": turn["role"], "content": others, "tool_calls": calls})
    if "output_config" in body:
        body["reasoning_effort"] = body.pop("output_config")["effort"]
    tools = [{"name": tool["name"], "parameters": tool["input_schema"]} for tool in body.get("tools", ())]
    return body | {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in tools]}


def _flat_format(format):
    return {"type": format["type"]} | format.get("json_schema", {})


def _to_responses(chat):
    body, items = dict(chat), []
    for message in body.pop("messages"):
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
            continue
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        if message.get("content"):
            items.append({"role": message["role"], "content": message["content"]})
        items += [
            {"type": "function_call", "call_id": call["id"]} | call["function"]
            for call in message.get("tool_calls", ())
        ]
    body.pop("add_generation_prompt", None)
    if body.pop("continue_final_message", None):
        items[-1]["status"] = "incomplete"
    if "reasoning_effort" in body:
        body["reasoning"] = {"effort": body.pop("reasoning_effort")}
    if "response_format" in body:
        body["text"] = {"format": _flat_format(body.pop("response_format"))}
    if isinstance(choice := body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function"} | choice["function"]
    tools = [{"type": "function"} | tool["function"] for tool in body.get("tools", ())]
    limit = body.pop("max_tokens", None)
    return body | {"input": items, "tools": tools, "max_output_tokens": limit}


def _to_messages(chat):
    body, turns = dict(chat), []
    for message in body["messages"]:
        content = message.get("content") or []
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
            turns.append({"role": "user", "content": [result]})
            continue
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
        if thought := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
        for call in message.get("tool_calls", ()):
            arguments = json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
        turns.append({"role": message["role"], "content": blocks})
    for name in ("add_generation_prompt", "continue_final_message"):
        body.pop(name, None)
    format = body.pop("response_format", None)
    body["output_config"] = {"effort": body.pop("reasoning_effort", None), "format": format and _flat_format(format)}
    choice = body.get("tool_choice", "auto")
    choice = (
        {"type": "tool"} | choice["function"]
        if isinstance(choice, dict)
        else {"type": choice.replace("required", "any")}
    )
    body["tool_choice"] = choice | {"disable_parallel_tool_use": not body.pop("parallel_tool_calls", True)}
    functions = [dict(tool["function"]) for tool in body.get("tools", ())]
    tools = [{"input_schema": function.pop("parameters")} | function for function in functions]
    return body | {"messages": turns, "tools": tools}


class _ScriptedEngine:
    """It writes what it is told to, and shows the prompt that it got."""

    info = EngineInfo("none", 1, 1 << 20, 1 << 20, cache_bytes=0)
    load = Load()
    state = "loaded"

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.reply = self.prompt = ""

    def require_available(self):
        pass

    async def generate(self, request):
        self.prompt = self._tokenizer.decode(request.prompt)
        self.request = request
        for id in self._tokenizer.encode(self.reply):
            yield Token(request.id, id)
        yield Token(request.id, min(request.stop_ids), finish="stop")


@contextmanager
def scripted(folder):
    """All of the server but its engine, in this process."""
    prompter = Prompter(folder)
    engine = _ScriptedEngine(prompter.tokenizer)
    served = ServedModel("m", lambda: prompter, engine, 8)
    app = create_app(OneModel(served, engine), Access.of("localhost", {}, ()), Intake())
    yield SimpleNamespace(http=TestClient(app, "http://localhost"), engine=engine)

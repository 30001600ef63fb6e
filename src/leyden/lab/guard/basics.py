"""The items that ask short questions: an answer, JSON, a tool's two turns, and their token counts."""

import json
from typing import Any

from leyden.client.reply import Json, Reply
from leyden.client.runtime import count_prompt
from leyden.lab.guard.outcomes import WEAK_MODEL, Failed, Passed, quoted, require, require_end
from leyden.lab.guard.server import ServerUnderTest, user

# The question names none of these fields, so only a server that enforces the schema passes.
_FIELDS: Json = {
    "main_colour": {"type": "string", "enum": ["red", "green", "brown"]},
    "leg_count": {"type": "integer", "minimum": 0, "maximum": 8},
    "can_fly": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_MISCOUNTED = "Rates that rest on these counts are wrong. Try another release of the server."
_CUT_TOKENS = 5
_WEATHER = {"name": "get_weather", "description": "Gives the weather in a city now.", "parameters": _CITY}


def _strict_json(text: str) -> Any:
    """None unless it is JSON, without a repeated key or a NaN."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        if len(dict(pairs)) < len(pairs):
            raise ValueError
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_constant=int)
    except (ValueError, RecursionError):
        return None


async def answer(server: ServerUnderTest) -> Passed:
    question = user("What is the capital of France? Answer in one word.")
    reply = require_end(require(await server.chat(question, counted=True)))
    if "paris" not in reply.text.lower():
        raise Failed(f"The capital of France was given as {quoted(reply.text)}.", WEAK_MODEL, "model")
    return Passed("It knows the capital of France.")


async def schema(server: ServerUnderTest) -> Passed:
    form = {"type": "json_schema", "json_schema": {"name": "animal", "strict": True, "schema": _SCHEMA}}
    reply = await server.chat(user("Describe a frog, as JSON.") | {"response_format": form}, counted=True)
    text = require(reply, "a JSON schema").text.strip()
    if not text or text.startswith("{"):  # prose that runs on is blamed on the schema, not on the limit
        require_end(reply)
    match _strict_json(reply.text):
        case {"main_colour": "red" | "green" | "brown", "leg_count": int(legs), "can_fly": bool(), **others}:
            if not others and type(legs) is int and 0 <= legs <= 8:
                return Passed("The reply fits its schema.")
    hint = "The server took response_format without enforcing it; see its settings for structured output."
    raise Failed(f"The reply does not fit its schema: {quoted(reply.text)}.", hint)


def _the_call(reply: Reply) -> Json:
    if any(mark in reply.text + reply.reasoning for mark in ("<tool_call>", "<function=")) and not reply.calls:
        raise Failed(f"The call came as text: {quoted(reply.text or reply.reasoning)}.")
    if len(require_end(reply).calls) != 1:
        raise Failed(f"The model made {len(reply.calls)} calls, not one: {quoted(reply.text)}.", WEAK_MODEL, "model")
    (call,) = reply.calls.values()
    if not call.id:
        raise Failed("The call has no id.")
    if reply.finish != "tool_calls":
        raise Failed(f"The call came with finish_reason {reply.finish}.")
    arguments = _strict_json(call.arguments)
    if not isinstance(arguments, dict):
        raise Failed(f"The call's arguments are not strict JSON: {quoted(call.arguments)}.")
    if call.name != _WEATHER["name"] or "porto" not in str(arguments.get("city")).lower():
        raise Failed(f"The call is the wrong one: {quoted(call.name + call.arguments)}.", WEAK_MODEL, "model")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


async def tools(server: ServerUnderTest) -> Passed:
    body = user("What is the weather in Porto?") | {"tools": [{"type": "function", "function": _WEATHER}]}
    first = require(await server.chat(body, thinking=True, counted=True), "tools")
    call = _the_call(first)
    thought = dict.fromkeys(("reasoning_content", "reasoning"), first.reasoning) if first.reasoning else {}
    history = [
        *body["messages"],
        {"role": "assistant", "content": first.text, "tool_calls": [call]} | thought,
        {"role": "tool", "tool_call_id": call["id"], "content": '{"sky": "clear", "celsius": 18}'},
    ]
    second = require_end(require(await server.chat(body | {"messages": history}, thinking=True, counted=True)))
    if second.finish != "stop" or not any(word in second.text.lower() for word in ("18", "eighteen", "clear")):
        what = f"{quoted(second.text)} and finish_reason {second.finish}"
        raise Failed(f"Given the tool's result, the model ended with {what}.", WEAK_MODEL, "model")
    thinks = bool(first.reasoning and second.reasoning)
    remark = "Its reasoning closed both times." if thinks else "It did not think in both turns."
    return Passed(f"One call with strict JSON, and then an answer. {remark}", {"reasoning": thinks})


async def usage(server: ServerUnderTest) -> Passed:
    """Holds the usage of the earlier items' replies, and of one that is cut short, against every other count."""
    cut = require(await server.chat(user("Tell me a story.") | {"max_tokens": _CUT_TOKENS}, counted=True))
    sources = []
    for body, reply in server.counted:
        if reply.prompt_tokens is None or reply.output_tokens is None:
            raise Failed("A stream gave no usage.", "The server must honour stream_options.include_usage.")
        counted_prompt = await count_prompt(server.client, server.runtime, body)
        checks = [
            ("total_tokens", reply.total_tokens, "their sum", reply.prompt_tokens + reply.output_tokens),
            ("prompt_tokens", reply.prompt_tokens, "the counting route", counted_prompt),
            ("prompt_tokens", reply.prompt_tokens, "the token ids", len(reply.prompt_ids or ())),
            ("completion_tokens", reply.output_tokens, "the token ids", len(reply.output_ids)),
        ]
        if reply is cut and cut.finish == "length":
            checks.append(("completion_tokens", reply.output_tokens, "the limit", _CUT_TOKENS))
        for name, stated, source, expected in checks:
            if stated is None or not expected:
                continue
            if stated != expected:
                raise Failed(f"Usage gives {name} as {stated}; by {source} it is {expected}.", _MISCOUNTED)
            sources.append(source)
        if (reply.cached_tokens or 0) > reply.prompt_tokens or (reply.reasoning_tokens or 0) > reply.output_tokens:
            raise Failed("Usage counts more cached or reasoning tokens than there are tokens.", _MISCOUNTED)
    if (cut.output_tokens or 0) > _CUT_TOKENS:
        cause = f"A reply limited to {_CUT_TOKENS} tokens had {cut.output_tokens}."
        raise Failed(cause, "The server ignores max_tokens.")
    agreeing = ", ".join(dict.fromkeys(sources)) or "each other"
    return Passed(f"The counts of {len(server.counted)} replies agree with {agreeing}.")

"""The items that ask short questions: an answer, JSON, a tool's two turns, and their token counts."""

import json
from typing import Any

from leyden.client.reply import Json, Reply
from leyden.client.runtime import count_prompt
from leyden.lab.guard.subject import WEAK_MODEL, Failed, Passed, Subject, quoted, require, require_end, user

# The question names none of these fields, so only a server that enforces the schema passes.
_FIELDS: Json = {
    "main_colour": {"type": "string", "enum": ["red", "green", "brown"]},
    "leg_count": {"type": "integer", "minimum": 0, "maximum": 8},
    "can_fly": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "Gives the weather in a city now.", "parameters": _CITY}


def _strict(text: str) -> Any:
    """None unless it is JSON, without a repeated key or a NaN."""

    def once(pairs: list[tuple[str, Any]]) -> Json:
        if len(dict(pairs)) < len(pairs):
            raise ValueError
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=once, parse_constant=int)
    except (ValueError, RecursionError):
        return None


async def answer(subject: Subject) -> Passed:
    question = user("What is the capital of France? Answer in one word.")
    reply = require_end(require(await subject.chat(question, accounted=True)))
    if "paris" not in reply.text.lower():
        raise Failed(f"The capital of France was given as {quoted(reply.text)}.", WEAK_MODEL, "model")
    return Passed("It knows the capital of France.")


async def schema(subject: Subject) -> Passed:
    form = {"type": "json_schema", "json_schema": {"name": "animal", "strict": True, "schema": _SCHEMA}}
    reply = await subject.chat(user("Describe a frog, as JSON.") | {"response_format": form}, accounted=True)
    if (require(reply, "a JSON schema").text.strip() or "{").startswith("{"):
        require_end(reply)
    match _strict(reply.text):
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
    if reply.finish != "tool_calls" or not call.id:
        raise Failed(f"The call came with finish_reason {reply.finish}." if call.id else "The call has no id.")
    if not isinstance(arguments := _strict(call.arguments), dict):
        raise Failed(f"The call's arguments are not strict JSON: {quoted(call.arguments)}.")
    if call.name != _WEATHER["name"] or "porto" not in str(arguments.get("city")).lower():
        raise Failed(f"The call is the wrong one: {quoted(call.name + call.arguments)}.", WEAK_MODEL, "model")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


async def tools(subject: Subject) -> Passed:
    body = user("What is the weather in Porto?") | {"tools": [{"type": "function", "function": _WEATHER}]}
    first = require(await subject.chat(body, thinking=True, accounted=True), "tools")
    call = _the_call(first)
    thought = dict.fromkeys(("reasoning_content", "reasoning"), first.reasoning) if first.reasoning else {}
    history = [
        *body["messages"],
        {"role": "assistant", "content": first.text, "tool_calls": [call]} | thought,
        {"role": "tool", "tool_call_id": call["id"], "content": '{"sky": "clear", "celsius": 18}'},
    ]
    second = require_end(require(await subject.chat(body | {"messages": history}, thinking=True, accounted=True)))
    if second.finish != "stop" or not any(word in second.text.lower() for word in ("18", "eighteen", "clear")):
        what = f"{quoted(second.text)} and finish_reason {second.finish}"
        raise Failed(f"Given the tool's result, the model ended with {what}.", WEAK_MODEL, "model")
    thinks = bool(first.reasoning and second.reasoning)
    remark = "Its reasoning closed both times." if thinks else "It did not think in both turns."
    return Passed(f"One call with strict JSON, and then an answer. {remark}", {"reasoning": thinks})


async def usage(subject: Subject) -> Passed:
    cut = require(await subject.chat(user("Tell me a story.") | {"max_tokens": 5}, accounted=True))
    against: dict[str, None] = {}
    for body, reply in subject.ledger:
        if reply.prompt_tokens is None or reply.output_tokens is None:
            raise Failed("A stream gave no usage.", "The server must honour stream_options.include_usage.")
        for source, truth, name, stated in (
            ("their sum", reply.prompt_tokens + reply.output_tokens, "total_tokens", reply.total_tokens),
            (
                "the counting route",
                await count_prompt(subject.client, subject.runtime, body),
                "prompt_tokens",
                reply.prompt_tokens,
            ),
            ("the token ids", reply.prompt_ids and len(reply.prompt_ids), "prompt_tokens", reply.prompt_tokens),
            ("the token ids", len(reply.output_ids), "completion_tokens", reply.output_tokens),
            ("the limit", reply is cut and cut.finish == "length" and 5, "completion_tokens", reply.output_tokens),
        ):
            if truth and stated is not None:
                against[source] = None
                if truth != stated:
                    raise Failed(f"Usage gives {name} as {stated}; by {source} it is {truth}.", _MISCOUNTED)
        if (reply.cached_tokens or 0) > reply.prompt_tokens or (reply.reasoning_tokens or 0) > reply.output_tokens:
            raise Failed("Usage counts more cached or reasoning tokens than there are tokens.", _MISCOUNTED)
    if (cut.output_tokens or 0) > 5:
        raise Failed(f"A reply limited to 5 tokens had {cut.output_tokens}.", "The server ignores max_tokens.")
    return Passed(f"The counts of {len(subject.ledger)} replies agree with {', '.join(against) or 'each other'}.")


_MISCOUNTED = "Rates that rest on these counts are wrong. Try another release of the server."

"""Turns a conversation that a template would refuse, or silently shorten, into one that says the same."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from leyden.chat.call_forms import CallForm

Turns: TypeAlias = list[dict[str, Any]]
_EMPTY_USER_TURN = {"role": "user", "content": ""}


@dataclass(frozen=True)
class Shapes:
    """What a template can render. With none of these, it gets only text from a user and an assistant in turn."""

    tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    results: bool = False
    system: bool = False
    late_system: bool = False
    any_order: bool = False  # of the user's and the assistant's turns
    no_user: bool = False


def reshaped(variables: dict[str, Any], shapes: Shapes, form: CallForm) -> tuple[dict[str, Any], list[str]]:
    """The template's variables, and a warning for each kind of change.

    No change depends on later messages unless it must, so that a growing conversation stays cached.
    """
    variables = dict(variables)
    warnings = []

    def change(messages: Turns, lack: str) -> None:
        if messages != variables["messages"]:
            variables["messages"] = messages
            warnings.append(f"The model's chat template {lack}.")

    if not shapes.tools and (tools := variables.pop("tools", None)):
        described = _with_tools_described(variables["messages"], tools, form)
        change(described, "has no place for tools, so they are described in the system turn")
    if not shapes.calls:
        change(_calls_as_text(variables["messages"], form), "cannot render these past calls, so they are shown as text")
    elif not shapes.parallel_calls:
        change(list(_one_call_a_turn(variables["messages"])), "takes one call a turn, so parallel ones are split")
    if not shapes.results:
        as_text = _results_as_text(variables["messages"])
        change(as_text, "cannot render these tools' results, so they are shown as the user's text")
    if not (shapes.system and shapes.late_system):
        as_text = _system_as_user(variables["messages"], keep_first=shapes.system)
        change(as_text, "has no place for a system message there, so it is shown as the user's text")
    if not (shapes.no_user and shapes.any_order):
        change(_user_first(variables["messages"], shapes), "needs a user's turn, so an empty one is put in")
    if not shapes.any_order:
        change(_alternating(variables["messages"]), "needs turns to alternate, so messages in a row are joined")
    return variables, warnings


def _with_tools_described(messages: Turns, tools: list[dict[str, Any]], form: CallForm) -> Turns:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.written("TOOL_NAME", {"PARAMETER": "VALUE"})
    description = f"You can call these tools:\n{listing}\n\nTo call one, reply in this form:\n{example}"
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": description}, *messages]
    return [first | {"content": _joined(first["content"], description)}, *rest]


def _calls_as_text(messages: Turns, form: CallForm) -> Turns:
    def as_text(message: dict[str, Any]) -> dict[str, Any]:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = [form.written(function["name"], function["arguments"]) for function in functions]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return [as_text(message) if "tool_calls" in message else message for message in messages]


def _one_call_a_turn(messages: Turns) -> Iterator[dict[str, Any]]:
    """Each call is followed by its result. The results are already in the order of the calls."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda following: following["role"] == "tool", messages[at : at + len(calls)]))
        at += len(results)
        for number, call in enumerate(calls):
            yield (message if number == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            yield from results[number : number + 1]


def _results_as_text(messages: Turns) -> Turns:
    turns: Turns = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            turns.append({"role": "user", "content": "\n".join(texts)})
        else:
            turns += run
    return turns


def _system_as_user(messages: Turns, keep_first: bool) -> Turns:
    return [
        message | {"role": "user"} if message["role"] == "system" and (index or not keep_first) else message
        for index, message in enumerate(messages)
    ]


def _user_first(messages: Turns, shapes: Shapes) -> Turns:
    start = 1 if messages[0]["role"] == "system" else 0
    candidates = messages[start:] if shapes.any_order else messages[start : start + 1]
    if any(message["role"] == "user" for message in candidates):
        return messages
    return [*messages[:start], _EMPTY_USER_TURN, *messages[start:]]


def _alternating(messages: Turns) -> Turns:
    turns: Turns = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            turns += run
            continue
        turn = run[0] | {"content": _joined(*(message["content"] for message in run))}
        if calls := [call for message in run for call in message.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        turns.append(turn)
    return turns


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))

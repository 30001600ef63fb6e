"""One grammar for all that follows the thinking: calls, a structured answer, or a choice between them."""

import json
from functools import lru_cache
from typing import Any

from leyden.chat.call_forms import CallForm
from leyden.chat.conversation import Conversation
from leyden.chat.grammars.compile_check import compile_error
from leyden.chat.grammars.structure import Structure, UnenforceableError, check_size, literal, refusal

_TEXT = "TEXT: /(?s:.*)/"
_CALLS = r"""
CALL: "<tool_call>\n" MARK
calls: call (/\n{1,2}/? CALL call)* "\n"?
"""
# The text is not blank, and ends where the reader would see a call begin.
_TEXT_OR_CALLS = r"""
OPENING: "<tool_call>" /\s*/ MARK
text_and_opening[lazy]: TEXT OPENING
ONLY_TEXT: /\s{0,8}\S/ TEXT
start: ONLY_TEXT | text_and_opening calls
"""


def answer_grammar(answer: Structure) -> str:
    grammar = _bundle(answer.lark())
    if reason := compile_error(grammar):
        raise refusal(answer.param, reason)
    return grammar


def reply_grammar(conversation: Conversation, thinking: bool, form: CallForm) -> str | None:
    """None if the model may write what it likes."""
    functions = conversation.callable_functions()
    answer = conversation.answer
    required = conversation.tool_choice == "required"
    restricted = conversation.allowed_tools is not None
    strict = any(function.get("strict") is True for function in functions)
    calls_are_constrained = bool(functions) and (required or restricted or strict)
    if not answer and not calls_are_constrained:
        return None

    options = []  # with which the reply may start
    rules = []
    subgrammars = {}
    if answer:
        subgrammars["answer"] = json.loads(answer_grammar(answer))["grammars"][0]["lark_grammar"]
        if not required:
            options.append("@answer")
    if functions:
        rules += _call_rules(functions, required, form)
        options.append("CALL calls")
    if answer or required:
        newlines_after_thinking = r"/\n{1,2}/? " if thinking else ""
        rules.append(f"start: {newlines_after_thinking}({' | '.join(options)})")
    else:
        rules.append(_TEXT_OR_CALLS)

    grammar = _bundle("\n".join(rules), **subgrammars)
    if reason := compile_error(grammar):
        raise refusal(answer.param if answer and not functions else "tools", reason)
    return grammar


def _call_rules(functions: list[dict[str, Any]], required: bool, form: CallForm) -> list[str]:
    """They define CALL, which opens a call, and `calls`, which is all that follows it."""
    check_size([function.get("parameters") for function in functions], "tools")
    alternatives = [f"{literal(form.head(function['name']))} tool_{n}" for n, function in enumerate(functions)]
    return [
        _TEXT,
        form.shared_rules,
        _CALLS,
        f"MARK: {literal(form.mark)}",
        f"call: ({' | '.join(alternatives)}) {literal(form.tail)}",
        *(_tool(f"tool_{n}", function, required, form) for n, function in enumerate(functions)),
    ]


def _bundle(lark: str, **named: str) -> str:
    others = [{"name": name, "lark_grammar": text} for name, text in named.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})


def _tool(name: str, function: dict[str, Any], required: bool, form: CallForm) -> str:
    """A strict tool's schema is enforced or refused. That of a tool that must be called is enforced if it can be."""
    strict = function.get("strict") is True
    if strict or required:
        rules, reason = _checked_rules(name, json.dumps(function.get("parameters") or {"properties": {}}), form)
        if not reason:
            return rules
        if strict:
            raise refusal("tools", f"in {function['name']}, {reason}")
    return f"{name}: any_parameters"


@lru_cache(256)  # an agent sends the same tools every turn
def _checked_rules(name: str, parameters: str, form: CallForm) -> tuple[str, str | None]:
    """A tool's rules, and the reason if they cannot be enforced."""
    try:
        rules = "\n".join(form.tool_rules(name, json.loads(parameters)))
    except UnenforceableError as error:
        return "", str(error)
    return rules, compile_error(_bundle(f'start: {name} "."\n{_TEXT}\n{form.shared_rules}\n{rules}'))

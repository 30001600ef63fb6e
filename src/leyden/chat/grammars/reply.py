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
    lark = answer.lark()
    if reason := compile_error(bundle := _bundle(lark)):
        raise refusal(answer.param, reason)
    return bundle


def reply_grammar(conversation: Conversation, thinking: bool, form: CallForm) -> str | None:
    """None if the model may write what it likes."""
    functions, answer = conversation.callable_functions(), conversation.answer
    required, restricted = conversation.tool_choice == "required", conversation.allowed_tools is not None
    if not (answer or (functions and (required or restricted or any(f.get("strict") is True for f in functions)))):
        return None
    options, lines, others = [], [], {}
    if answer:
        others["answer"] = json.loads(answer_grammar(answer))["grammars"][0]["lark_grammar"]
        options += [] if required else ["@answer"]
    if functions:
        check_size([function.get("parameters") for function in functions], "tools")
        options.append("CALL calls")
        names = [f"{literal(form.head(function['name']))} tool_{n}" for n, function in enumerate(functions)]
        lines += [_TEXT, form.shared_rules, _CALLS, f"MARK: {literal(form.mark)}"]
        lines.append(f"call: ({' | '.join(names)}) {literal(form.tail)}")
        lines += [_tool(f"tool_{n}", function, required, form) for n, function in enumerate(functions)]
    gap = r"/\n{1,2}/? " * thinking
    lines.append(f"start: {gap}({' | '.join(options)})" if answer or required else _TEXT_OR_CALLS)
    if reason := compile_error(grammar := _bundle("\n".join(lines), **others)):
        raise refusal("tools" if functions or not answer else answer.param, reason)
    return grammar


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
    try:
        rules = "\n".join(form.tool_rules(name, json.loads(parameters)))
    except UnenforceableError as error:
        return "", str(error)
    return rules, compile_error(_bundle(f'start: {name} "."\n{_TEXT}\n{form.shared_rules}\n{rules}'))

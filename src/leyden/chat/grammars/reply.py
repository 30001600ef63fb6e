"""One grammar for all that follows the thinking: calls, a structured answer, or a choice between them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached

from leyden.chat.call_forms import CallForm
from leyden.chat.conversation import Conversation
from leyden.chat.grammars.compile_check import admitted_bytes, bundle, compile_error
from leyden.chat.grammars.enforcing import ANY_TEXT, Rules, answer_rules, tool_rules
from leyden.chat.grammars.limited import LimitError, run_limited
from leyden.chat.grammars.structure import FREE_WHITESPACE, Structure, check_size, first_line, literal, refusal
from leyden.errors import RequestError


@dataclass(frozen=True)
class Grammar:
    source: str  # for llguidance
    start: str = ""  # the part of the answer that the prompt already holds
    warnings: tuple[str, ...] = ()
    strict_answer: Any = None  # the schema
    strict_tools: dict[str, Any] = field(default_factory=dict)  # the parameters' schema, by the tool's name


def answer_grammar(answer: Structure) -> Grammar:
    lark, warnings = _answer(answer)
    return Grammar(bundle(lark), warnings=warnings, strict_answer=answer.source if answer.strict else None)


def reply_grammar(conversation: Conversation, thinking: bool, form: CallForm, written: str = "") -> Grammar | None:
    """None if the model may write what it likes. `written` is the start of the answer that the reply continues."""
    answer = conversation.answer
    if not (answer and written.strip() and conversation.tool_choice != "required"):
        return _from_the_start(conversation, thinking, form)
    if continued := _continued(answer, written):
        return continued
    grammar = _from_the_start(conversation, thinking, form)
    assert grammar
    warning = f"The message to be continued is no start of what {answer.param} asks for, so all of that follows it."
    return replace(grammar, warnings=(*grammar.warnings, warning))


def _continued(answer: Structure, written: str) -> Grammar | None:
    """None if not even the first character fits, as with a sentence that introduces the answer."""
    candidates = [answer]
    if answer.kind == "json":
        written = written.lstrip()
        if not answer.whitespace:  # the reply is compact, unless its start is not
            candidates.append(replace(answer, whitespace=FREE_WHITESPACE))
    for candidate in candidates:
        grammar = answer_grammar(candidate)
        try:
            admitted = admitted_bytes(grammar.source, written)
        except LimitError as error:
            raise refusal(answer.param, str(error)) from None
        if admitted == len(written.encode()):
            return replace(grammar, start=written)
    if admitted == 0:
        return None
    message = f"The message to be continued does not fit {answer.param} after its first {admitted:,} bytes."
    raise RequestError(message, answer.param)


def _from_the_start(conversation: Conversation, thinking: bool, form: CallForm) -> Grammar | None:
    functions = conversation.callable_functions()
    answer = conversation.answer
    required = conversation.tool_choice == "required"
    restricted = conversation.allowed_tools is not None
    strict_tools = {function["name"]: _parameters(function) for function in functions if function.get("strict") is True}
    calls_are_constrained = bool(functions) and (required or restricted or strict_tools)
    if not answer and not calls_are_constrained:
        return None

    options = []  # with which the reply may start
    rules = []
    subgrammars = {}
    warnings: tuple[str, ...] = ()
    if answer:
        subgrammars["answer"], warnings = _answer(answer)
        if not required:
            options.append("@answer")
    if functions:
        check_size([function.get("parameters") for function in functions], "tools")
        rules += _call_rules(functions, form)
        for number, function in enumerate(functions):
            tool, its_warnings = _tool(f"tool_{number}", function, required, form)
            rules.append(tool)
            warnings += its_warnings
        options.append("CALL calls")
    if answer or required:
        newlines_after_thinking = r"/\n{1,2}/? " if thinking else ""
        rules.append(f"start: {newlines_after_thinking}({' | '.join(options)})")
    else:
        rules.append(form.optional_call_rules)

    source = bundle("\n".join(rules), **subgrammars)
    if reason := compile_error(source):
        raise refusal(answer.param if answer and not functions else "tools", reason)
    return Grammar(source, "", warnings, answer.source if answer and answer.strict else None, strict_tools)


def _call_rules(functions: list[dict[str, Any]], form: CallForm) -> list[str]:
    """They define CALL, which opens a call, and `calls`, which is all that follows it."""
    alternatives = [f"{literal(form.head(function['name']))} tool_{n}" for n, function in enumerate(functions)]
    return [
        ANY_TEXT,
        form.shared_rules,
        f"CALL: {literal(form.opening)}",
        r'calls: call (/\n{1,2}/? CALL call)* "\n"?' if form.several else "calls: call",
        f"call: ({' | '.join(alternatives)}) {literal(form.tail)}",
    ]


def _parameters(function: dict[str, Any]) -> Any:
    return function.get("parameters") or {"properties": {}}


def _answer(answer: Structure) -> tuple[str, tuple[str, ...]]:
    """Its rules, and the warnings about them."""
    check_size(answer.source, answer.param)
    rules = _rules(answer_rules, answer)
    if rules.error:
        raise refusal(answer.param, rules.error)
    if answer.strict and rules.unenforced:
        raise refusal(answer.param, f"{rules.unenforced[0]} is not supported with strict")
    return rules.lark, tuple(f"{answer.param}: {keyword} is not enforced." for keyword in rules.unenforced)


def _tool(name: str, function: dict[str, Any], required: bool, form: CallForm) -> tuple[str, tuple[str, ...]]:
    """A strict tool's schema is enforced or refused. That of a tool that must be called is, as far as it can be."""
    strict = function.get("strict") is True
    unchecked = f"{name}: any_parameters"
    if not (strict or required):
        return unchecked, ()
    rules = _rules(tool_rules, name, _parameters(function), form)
    if strict and (rules.error or rules.unenforced):
        reason = rules.error or f"{rules.unenforced[0]} is not supported with strict"
        raise refusal("tools", f"in {function['name']}, {reason}")
    subject = f"The tool {function['name']!r}"
    if rules.error:
        return unchecked, (f"{subject}: its schema is not enforced: {first_line(rules.error)}.",)
    return rules.lark, tuple(f"{subject}: {keyword} is not enforced." for keyword in rules.unenforced)


@cached(LRUCache(256), key=lambda make, *arguments: repr(arguments), lock=Lock())  # an agent repeats its schemas
def _rules(make: Callable[..., Rules], *arguments: Any) -> Rules:
    try:
        return run_limited(make, *arguments)
    except LimitError as error:
        return Rules(error=str(error))

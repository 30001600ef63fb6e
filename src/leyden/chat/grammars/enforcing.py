"""From one schema to the rules that enforce as much of it as can be. All of this is work for `run_limited`."""

from dataclasses import dataclass, replace
from typing import Any

from leyden.chat.call_forms import CallForm
from leyden.chat.grammars.compile_check import bundle, unlimited_compile_error
from leyden.chat.grammars.keywords import Unenforced, enforceable
from leyden.chat.grammars.structure import Structure, UnenforceableError

ANY_TEXT = "TEXT: /(?s:.*)/"


@dataclass(frozen=True)
class Rules:
    lark: str = ""
    unenforced: tuple[Unenforced, ...] = ()
    error: str | None = None  # why there are none


def answer_rules(answer: Structure) -> Rules:
    def error_of(source: Any) -> str | None:
        return unlimited_compile_error(bundle(replace(answer, source=source).lark()))

    source = answer.source
    unenforced: list[Unenforced] = []
    if answer.kind == "json":
        source, unenforced = enforceable(source, error_of, error_of)
    return Rules(replace(answer, source=source).lark(), tuple(unenforced), error_of(source))


def tool_rules(name: str, parameters: Any, form: CallForm) -> Rules:
    """The rule `name` matches the parameters of a call."""

    def error_of(schema: Any) -> str | None:
        try:
            rules = "\n".join(form.tool_rules(name, schema))
        except UnenforceableError as error:
            return str(error)
        return unlimited_compile_error(bundle(f'start: {name} "."\n{ANY_TEXT}\n{form.shared_rules}\n{rules}'))

    def error_as_a_parameter(schema: Any) -> str | None:
        return error_of({"properties": {"value": schema}, "required": ["value"]})

    schema, unenforced = enforceable(parameters, error_of, error_as_a_parameter)
    if error := error_of(schema):
        return Rules(error=error)
    return Rules("\n".join(form.tool_rules(name, schema)), tuple(unenforced))

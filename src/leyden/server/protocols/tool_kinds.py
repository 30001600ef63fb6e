"""Tools that are not functions. The model knows only functions."""

from leyden.chat.messages import CUSTOM_INPUT
from leyden.chat.parsing.events import Arguments
from leyden.server.transport import Json

_RAW_INPUT = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


def hosted_warning(kind: str) -> str:
    """For one such as web search, which a request may list although nothing here runs it."""
    return f"Tools of the type {kind[:80]!r} run on their vendor's servers; the model is not offered them."


def function_for_custom(name: str, description: str | None, syntax: str, grammar: str) -> Json:
    """A custom tool takes one raw text."""
    notes = [description, f"Pass the raw text as `{CUSTOM_INPUT}`."]
    if grammar:
        notes.append(f"It must match this {syntax} grammar:\n{grammar}")
    return {"name": name, "description": "\n\n".join(filter(None, notes)), "parameters": _RAW_INPUT}


def custom_grammar_warning(name: str) -> str:
    return f"The tool {name[:80]!r}: its grammar is shown to the model, but not enforced."


class CustomInput:
    """The raw text of one call to a custom tool: its first parameter, whatever the model has named it."""

    def __init__(self) -> None:
        self._key = ""

    def piece(self, arguments: Arguments) -> str:
        self._key = self._key or arguments.key
        return arguments.text if arguments.key == self._key else ""

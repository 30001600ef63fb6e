"""The tools of a request to /v1/responses, as the plain functions that the model is offered."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from leyden.server.fields import Many, Part
from leyden.server.protocols.tool_kinds import custom_grammar_warning, function_for_custom, hosted_warning
from leyden.server.transport import Json


class _InputFormat(Part):
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: Many["Tool"] = []


@dataclass(frozen=True)
class Offered:
    """A function or a custom tool, as the client declared it."""

    tool: Tool
    namespace: str | None
    preface: str | None = None  # the namespace's description, which goes with its first tool

    def function(self, name: str) -> Json:
        tool = self.tool
        description = "\n\n".join(filter(None, [self.preface, tool.description])) or tool.description
        fields: Json = {"name": name, "description": description, "parameters": tool.parameters}
        if tool.type == "custom":
            form = tool.format or _InputFormat()
            fields = function_for_custom(name, description, form.syntax, form.definition)
        fields["strict"] = tool.strict or None
        return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


class Toolbox:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.warnings: list[str] = []
        found: dict[tuple[str | None, str], Offered] = {}  # one that is declared again replaces the first
        for outer in tools:
            namespace = outer.name if outer.type == "namespace" else None
            for number, tool in enumerate([outer] if namespace is None else outer.tools):
                if tool.type not in ("function", "custom"):
                    self.warnings.append(hosted_warning(tool.type))
                    continue
                preface = outer.description if namespace is not None and number == 0 else None
                found[namespace, tool.name] = Offered(tool, namespace, preface)
                if tool.type == "custom" and tool.format and tool.format.definition:
                    self.warnings.append(custom_grammar_warning(tool.name))
        uses = Counter(name for _, name in found)
        # By the name that the model sees: its own, or `namespace.name` where that would be ambiguous.
        self.offered = {
            f"{namespace}.{name}" if namespace and uses[name] > 1 else name: offered
            for (namespace, name), offered in found.items()
        }

    def functions(self) -> list[Json]:
        return [offered.function(name) for name, offered in self.offered.items()]

    def shown_name(self, name: str, namespace: str | None) -> str:
        qualified = f"{namespace}.{name}"
        return qualified if qualified in self.offered else name

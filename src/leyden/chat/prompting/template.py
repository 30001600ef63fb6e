"""A checkpoint's chat template, run in Jinja's sandbox with the settings that transformers uses."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from leyden.checkpoint.chat_templates import DEFAULT, TOOL_USE, TemplateSource, read_chat_templates
from leyden.checkpoint.files import read_text
from leyden.errors import CheckpointError, RequestError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_VARIABLES = frozenset(("index", "index0", "first", "last", "previtem", "nextitem"))


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same verdicts, reached sooner: a long history makes a template look up thousands of attributes."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_VARIABLES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def chosen_templates(model: Path, choice: str | None) -> tuple[TemplateSource | None, TemplateSource | None]:
    """For conversations without tools, and with. `choice` is the name of one of the model's, a file, or a template."""
    named = read_chat_templates(model)
    if choice is None:
        default = named.get(DEFAULT) or named.get(TOOL_USE) or next(iter(named.values()), None)
        return default, named.get(TOOL_USE, default)
    if choice in named:
        source = named[choice]
    elif "{{" in choice or "{%" in choice:
        source = TemplateSource(choice, "--chat-template")
    else:
        source = TemplateSource(read_text(Path(choice).expanduser()), choice)
    return source, source


class ChatTemplate:
    def __init__(self, source: TemplateSource | None, named_tokens: dict[str, str]) -> None:
        self._named_tokens = named_tokens
        self._template: jinja2.Template | None = None
        self.source: str | None = None
        if source is None:
            return
        self.source, file = source
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._template = environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            reason = str(error.message).rstrip(".")
            raise CheckpointError(f"The chat template in {file} is broken at line {error.lineno}: {reason}.") from None
        except (RecursionError, SyntaxError):
            raise CheckpointError(f"The chat template in {file} is nested too deeply.") from None

    def render(self, variables: dict[str, Any]) -> str:
        if self._template is None:
            raise RequestError("This model has no chat template; it can only complete text.", "messages")
        variables = {"tools": None, "documents": None} | self._named_tokens | variables
        try:
            try:
                return self._template.render(variables)
            except TypeError:  # one that was written for tools may take it for granted that there is a list
                if variables["tools"] is not None:
                    raise
                return self._template.render(variables | {"tools": []})
        except Exception as error:  # a template is a stranger's program, and can raise anything
            reason = str(error).rstrip(".") or type(error).__name__
            raise RequestError(f"The model's chat template refused this conversation: {reason}.", "messages") from None

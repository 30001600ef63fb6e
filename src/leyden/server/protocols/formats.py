"""The fields that ask for a structured answer, in each protocol's spelling."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json

from leyden.chat.grammars.structure import FREE_WHITESPACE, Structure
from leyden.errors import RequestError
from leyden.server.fields import Many, Part, Settings, Unsupported

_ANY_OBJECT = {"type": "object"}


class _NamedSchema(Part):
    given: dict[str, Any] = Field({}, alias="schema")
    strict: bool | str = False  # LM Studio's manual writes it as a text


class Format(Part):
    """Chat nests the schema under `json_schema`; Responses and Messages do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    given: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def structure(self, param: str, whitespace: str | None) -> Structure | None:
        if self.type == "text":
            return None
        nested = self.json_schema
        schema = nested.given if nested and (nested.given or self.given is None) else self.given
        if self.type == "json_object":  # llama.cpp takes a schema here too
            schema = schema or _ANY_OBJECT
        if schema is None:
            raise RequestError(f"{param} has the type json_schema, but no schema.", param)
        strict = self.strict or (nested is not None and nested.strict in (True, "true"))
        return Structure("json", schema, param, whitespace, strict)


class StructuredOutputs(Settings):
    unsupported: ClassVar[Unsupported] = {"structural_tag": (), "disable_additional_properties": (False,)}

    given: dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    disable_any_whitespace: bool = True
    whitespace_pattern: str | None = Field(None, max_length=256)

    @field_validator("given", mode="before")
    @classmethod
    def _from_text(cls, schema: object) -> object:
        return from_json(schema) if isinstance(schema, str) else schema


class StructureFields(Part):
    response_format: Format | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})  # vLLM's
    json_schema: dict[str, Any] | None = None  # llama.cpp's
    grammar: str = ""  # likewise

    def structure(self, formats: Mapping[str, Format | None] = {}) -> Structure | None:
        """The one that the request asks for: in these fields, or in its protocol's own `formats`, by their names."""
        asked = self.structured_outputs
        gaps = asked.whitespace_pattern or (None if asked.disable_any_whitespace else FREE_WHITESPACE)
        formats = {**formats, "response_format": self.response_format}
        candidates = [
            *(format.structure(param, gaps) for param, format in formats.items() if format),
            Structure("json", asked.given, "structured_outputs.json", gaps),
            Structure("json", _ANY_OBJECT if asked.json_object else None, "structured_outputs.json_object", gaps),
            Structure("regex", asked.regex, "structured_outputs.regex"),
            Structure("choice", asked.choice, "structured_outputs.choice"),
            Structure("grammar", asked.grammar, "structured_outputs.grammar"),
            Structure("json", self.json_schema, "json_schema", gaps),
            Structure("grammar", self.grammar or None, "grammar"),
        ]
        found = [structure for structure in candidates if structure and structure.source is not None]
        if len(found) > 1 and found[0].source == _ANY_OBJECT and found[1].kind == "json":
            del found[0]  # json_object beside a schema, as llama.cpp's clients send it
        if len(found) > 1:
            raise RequestError(f"{found[0].param} and {found[1].param} cannot both be set.", found[1].param)
        return found[0] if found else None

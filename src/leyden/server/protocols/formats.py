"""The fields that ask for a structured answer, in each protocol's spelling."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json

from leyden.chat.grammars.structure import FREE_WHITESPACE, Structure
from leyden.errors import RequestError
from leyden.server.fields import Many, Part, Unsupported

_ANY_OBJECT = {"type": "object"}


class _NamedSchema(Part):
    given: dict[str, Any] = Field({}, alias="schema")


class Format(Part):
    """Chat nests the schema under `json_schema`; Responses and Messages do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    given: dict[str, Any] | None = Field(None, alias="schema")

    def wanted(self, param: str) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return _ANY_OBJECT if self.type == "json_object" else None
        schema = self.json_schema.given if self.json_schema else self.given
        if schema is None:
            raise RequestError(f"{param} has the type json_schema, but no schema.", param)
        return schema


class StructuredOutputs(Part):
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
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})

    def structure(self, format: Format | None, param: str) -> Structure | None:
        """The one that the request asks for: in `format`, which the field `param` holds, or in vLLM's fields."""
        asked = self.structured_outputs
        gaps = asked.whitespace_pattern or (None if asked.disable_any_whitespace else FREE_WHITESPACE)
        candidates = [
            Structure("json", format and format.wanted(param), param, gaps),
            Structure("json", asked.given, "structured_outputs.json", gaps),
            Structure("json", _ANY_OBJECT if asked.json_object else None, "structured_outputs.json_object", gaps),
            Structure("regex", asked.regex, "structured_outputs.regex"),
            Structure("choice", asked.choice, "structured_outputs.choice"),
            Structure("grammar", asked.grammar, "structured_outputs.grammar"),
        ]
        found = [structure for structure in candidates if structure.source is not None]
        if len(found) > 1:
            raise RequestError(f"{found[0].param} and {found[1].param} cannot both be set.", found[1].param)
        return found[0] if found else None

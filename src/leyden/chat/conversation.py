"""A conversation, read from OpenAI's form into the one that chat templates expect."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator

from leyden.errors import RequestError


def request_error(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    path = ".".join(str(part) for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"{path}: {message}." if path else f"{message}.", path or None)


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: object) -> object:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _flatten(cls, content: object) -> object:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError('only parts of the form {"type": "text", "text": ...} are supported')
        return "\n".join(part["text"] for part in content)


class Conversation(BaseModel):
    messages: list[Message] = Field(min_length=1)

    @classmethod
    def parse(cls, **fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise request_error(error) from None

"""What a reply is made of, in the order in which it is written."""

from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of the open call. Its pieces of `json` add up to a valid object only if the call ends."""

    json: str
    key: str = ""  # the parameter that is being written
    text: str = ""  # more of its value, as the model wrote it


@dataclass(frozen=True)
class CallEnd:
    id: str
    name: str
    arguments: str

    def for_client(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Event: TypeAlias = Reasoning | Text | CallStart | Arguments | CallEnd

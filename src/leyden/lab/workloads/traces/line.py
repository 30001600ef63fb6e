"""One request of a trace, in Mooncake's form as AIPerf reads it. `route` is an addition, for other APIs."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from leyden.client.reply import CHAT, COMPLETIONS, RESPONSES, ROUTES, Json
from leyden.lab.settings import Settings, Tokens

MOST_SPAN_DAYS = 30
_INPUTS = ("input_length", "text_input", "messages", "payload")


class TraceLine(Settings):
    model_config = ConfigDict(extra="ignore")

    input_length: Tokens | None = None
    hash_ids: list[int] | None = None
    text_input: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    payload: dict[str, Any] | None = None
    route: str | None = None
    output_length: int | None = Field(None, ge=0, le=1 << 22)
    timestamp: float | None = None
    delay: float | None = Field(None, ge=0, le=MOST_SPAN_DAYS * 86_400_000)
    session_id: str | None = None
    extra: dict[str, Any] | None = None
    unlimited: bool | None = None  # a batch's request that has no limit of its own, and so gets the workload's

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        given = [name for name in _INPUTS if getattr(self, name) is not None]
        if len(given) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(_INPUTS)}, and has {' and '.join(given) or 'none'}")
        for name, needs in (("hash_ids", "input_length"), ("tools", "messages"), ("route", "payload")):
            if getattr(self, name) and given != [needs]:
                raise ValueError(f"{name} goes only with {needs}")
        if self.path not in ROUTES:
            raise ValueError(f"route must be one of {', '.join(ROUTES)}")
        if not all("role" in message for message in self.messages or ()):
            raise ValueError("every message needs a role")
        if "messages" in (self.extra or ()):
            raise ValueError("extra cannot hold messages")
        return self

    @property
    def path(self) -> str:
        if self.route:
            return self.route
        fields = self.payload or {}
        if "prompt" in fields:
            return COMPLETIONS
        return RESPONSES if "input" in fields else CHAT

    @property
    def continues(self) -> bool:
        """It gives only a new message, which follows its session's history."""
        return self.payload is None and self.messages is None and not self.hash_ids

    def prompt(self) -> Json:
        """Of a line that spells it out."""
        if self.payload is not None:
            return self.payload
        messages = self.messages or [{"role": "user", "content": self.text_input}]
        return {"messages": messages} | ({"tools": self.tools} if self.tools else {})

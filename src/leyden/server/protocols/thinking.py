"""The fields that steer thinking. Every conversation's route takes every protocol's spelling."""

import base64
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, field_validator

from leyden.chat.prompting.rendering import EFFORTS
from leyden.server.fields import Part, Settings

_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # few templates know levels, so they are thinking tokens
_SWITCHES = {"on": True, "off": False}  # LM Studio's
_PACKED = "leyden:"


def packed(thinking: str) -> str:
    """For the opaque field that a client sends back with a block of thinking. It is encoded, and not encrypted."""
    return _PACKED + base64.b64encode(thinking.encode()).decode()


def unpacked(opaque: object) -> str | None:
    """None if it is another server's."""
    if isinstance(opaque, str) and opaque.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(opaque.removeprefix(_PACKED)).decode()
    return None


class _Reasoning(Settings):
    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: int | None = Field(default=None, ge=0)


class _Thinking(Settings):
    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class ThinkingFields(Part):
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    reasoning: _Reasoning = _Reasoning()
    reasoning_effort: str | None = None
    thinking: _Thinking | None = None
    thinking_token_budget: int = Field(-1, ge=-1)

    @field_validator("reasoning", mode="before", json_schema_input_type=_Reasoning | str | bool)
    @classmethod
    def _switch_or_level(cls, given: object) -> object:
        if isinstance(given, str):
            return {"enabled": _SWITCHES[given]} if given in _SWITCHES else {"effort": given}
        return {"enabled": given} if isinstance(given, bool) else given

    @field_validator("thinking", mode="before", json_schema_input_type=_Thinking | bool)
    @classmethod
    def _switch(cls, given: object) -> object:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or self.reasoning.effort

    @property
    def shows_thinking(self) -> bool:
        omitted = self.thinking is not None and self.thinking.display == "omitted"
        return self.include_reasoning and not (self.reasoning.exclude or omitted)

    def template_settings(self) -> dict[str, Any]:
        switches = (
            self.enable_thinking,
            self.thinking.type != "disabled" if self.thinking else None,
            self.reasoning.enabled,
            self.effort != "none" if self.effort in ("none", *EFFORTS) else None,
        )
        enabled = next((switch for switch in switches if switch is not None), None)
        implied = {"reasoning_effort": self.effort, "enable_thinking": enabled}
        return {name: value for name, value in implied.items() if value is not None} | self.chat_template_kwargs

    def thinking_budget(self) -> int | None:
        budgets = (
            self.thinking.budget_tokens if self.thinking else None,
            self.thinking_token_budget if self.thinking_token_budget >= 0 else None,
            self.reasoning.max_tokens,
            _BUDGETS.get(self.effort or ""),
        )
        return next((budget for budget in budgets if budget is not None), None)

    def thinking_warnings(self) -> list[str]:
        if self.effort is None or self.effort in ("none", *EFFORTS):
            return []
        return [f"The effort {self.effort[:40]!r} is not one that Leyden knows, and sets no budget."]

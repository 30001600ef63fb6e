"""The ways in which an item of the guard can end."""

from dataclasses import dataclass, field
from typing import Literal

from leyden.client.reply import Reply


@dataclass(frozen=True)
class Passed:
    cause: str
    facts: dict[str, int | bool | None] = field(default_factory=dict)


class Unsupported(Exception):
    """The server lacks what the item tests, which is no fault."""


class Failed(Exception):
    def __init__(self, cause: str, hint: str | None = None, blames: Literal["model", "server"] = "server") -> None:
        super().__init__(cause)
        self.hint = hint
        self.blames = blames


WEAK_MODEL = "A small model may fail this. With a capable one, suspect the weights, the template or the back end."


def quoted(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= 80 else f"{text[:80]}…")


def require(reply: Reply, feature: str | None = None) -> Reply:
    """A refusal means that the feature is not supported. Any other error is a failure."""
    if reply.refused and feature:
        raise Unsupported(f"The server refuses {feature}: {reply.error}")
    if reply.error:
        raise Failed(f"The request failed: {reply.error}", "See the server's log.")
    return reply


def require_end(reply: Reply) -> Reply:
    """The model has ended its turn, and its thinking is apart from its answer."""
    if "<think>" in reply.text or "</think>" in reply.text:
        raise Failed(f"Thinking is in the answer: {quoted(reply.text)}.", "Turn on the server's reasoning parser.")
    if reply.finish == "length":
        what = "while still thinking" if reply.reasoning and not reply.text else f"with {quoted(reply.text)}"
        hint = f"Try more --max-tokens. {WEAK_MODEL}" if reply.reasoning else WEAK_MODEL
        raise Failed(f"The reply ran into its limit of tokens {what}.", hint, "model")
    return reply

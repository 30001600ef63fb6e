"""A message's content, in any protocol's spelling, as the text that a model can read."""

import base64
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT_URL = re.compile(r"data:(?:text/[^;,]+|application/json)(?:;[^,]*)?;base64,(.*)", re.DOTALL)
_TEXTS = ("text", "input_text", "output_text", "summary_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "reasoning.text")
_MEDIA = {
    "image": "an image",
    "computer_screenshot": "an image",
    "audio": "audio",
    "video": "a video",
    "file": "a file",
    "document": "a file",
}


@dataclass(frozen=True)
class Omission:
    """A part that the model does not get as it was sent."""

    warning: str
    refusal: str | None = None  # why a message that has just been written cannot be answered with it
    only_as: str | None = None  # the refusal holds only if this is the message's whole text
    place: str | None = None  # in the request


FOREIGN_THINKING = Omission("thinking that another server encrypted is left out")


@dataclass
class Content:
    text: str = ""
    thinking: str = ""
    omissions: list[Omission] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Iterable["Content"], separator: str = "\n") -> Self:
        parts = list(parts)
        return cls(
            separator.join(part.text for part in parts if part.text),
            "".join(part.thinking for part in parts),
            [omission for part in parts for omission in part.omissions],
        )

    def at(self, place: str) -> Self:
        return replace(self, omissions=[replace(omission, place=place) for omission in self.omissions])


def whole_characters(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair, which JavaScript leaves where it cuts a text inside an emoji."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_content(given: object) -> Content:
    """A text, a part, or a list of either. Any other value, such as a tool's result in JSON, is shown as JSON."""
    if isinstance(given, Content):
        return given
    if given is None:
        return Content()
    if isinstance(given, str):
        whole = whole_characters(given)
        return Content(whole, omissions=[] if whole == given else [Omission("half of a character is read as U+FFFD")])
    if isinstance(given, list) and all(isinstance(part, str) or _is_part(part) for part in given):
        return Content.joined(map(read_content, given))
    if isinstance(given, dict) and _is_part(given):
        return _read_part(given)
    if isinstance(given, list) and any(map(_is_part, given)):
        raise ValueError("each part must be a text, or an object with a type")
    return Content(_as_json(given))


def left_out(kind: str) -> Content:
    """A note in place of something of this type."""
    quoted = repr(kind[:40])
    medium = _MEDIA.get(kind.removeprefix("input_").removeprefix("output_").removesuffix("_url"))
    if medium is None:
        note = f"[Left out: a part of the type {quoted}.]"
        refusal = f"only parts with text are supported, and one has the type {quoted}"
        return Content(note, "", [Omission(f"a note replaces the {quoted}", refusal, only_as=note)])
    refusal = f"only text is supported, and this holds {medium} (of the type {quoted})"
    omission = Omission(f"a note replaces {medium}, since the model reads only text", refusal)
    return Content(f"[Left out: {medium}. Only text can be read.]", "", [omission])


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _as_json(value: object) -> str:
    return whole_characters(json.dumps(value, ensure_ascii=False, default=str))


def _read_part(part: dict[str, Any]) -> Content:
    kind = part["type"]
    if kind in _TEXTS:
        text = part.get("text", part.get("refusal"))
        if not isinstance(text, str):
            raise ValueError(f"a part of the type {kind!r} has no text")
        return read_content(text)
    if kind in _THOUGHTS:
        thought = read_content(part.get("thinking") or part.get("text") or part.get("reasoning"))
        return Content(thinking=thought.text + thought.thinking)
    if kind in ("redacted_thinking", "reasoning.encrypted"):  # a note would read as the assistant's own words
        return Content(omissions=[FOREIGN_THINKING])
    if kind in ("document", "file", "input_file"):
        body = _document_body(part)
        return left_out(kind) if body is None else _under_heading(part, body)
    if kind in ("search_result", "web_search_result"):
        return _under_heading(part, read_content(part.get("content")))
    if (shown := _as_words(part)) is None:
        return left_out(kind)
    return replace(shown, omissions=[Omission(f"the {kind[:40]!r} is shown as text"), *shown.omissions])


def _under_heading(part: dict[str, Any], body: Content) -> Content:
    fields = (part.get(name) for name in ("title", "filename", "source", "url", "context"))
    heading = [read_content(value) for value in fields if isinstance(value, str)]
    return Content.joined([*heading, body])


def _document_body(part: dict[str, Any]) -> Content | None:
    """None unless it is text, and the request holds it."""
    match part:
        case {"source": {"type": "text", "data": str(text)}}:
            return read_content(text)
        case {"source": {"type": "content", "content": content}}:
            return read_content(content)
        case {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return _text_in(f"data:{media_type};base64,{data}")
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}}:
            return _text_in(url)
    return None


def _text_in(url: str) -> Content | None:
    if found := _TEXT_URL.fullmatch(url):
        with suppress(ValueError):
            return Content(base64.b64decode(found[1]).decode("utf-8-sig"))
    return None


def _as_words(part: dict[str, Any]) -> Content | None:
    """What can be told of a part that no chat template knows, such as the work of a tool that its vendor ran."""
    match part:
        case {"type": "tool_reference", "tool_name": str(name)} | {"type": "tool_reference", "name": str(name)}:
            return read_content(f"[The tool {name} can be called.]")
        case {"type": "tool_addition", "tool": {"name": str(name)} | {"tool_name": str(name)}}:
            return read_content(f"[The tool {name} can be called from here on.]")
        case {"type": "tool_removal", "tool": {"name": str(name)} | {"tool_name": str(name)}}:
            return read_content(f"[The tool {name} can no longer be called.]")
        case {"name": str(name), "input": arguments}:
            return read_content(f"[The tool {name} was called with {_as_json(arguments)}]")
        case {"resource": {"text": str(text)}}:
            return read_content(text)
    for name in ("content", "text", "tool_references", "stdout", "json"):
        if part.get(name):
            with suppress(ValueError):
                return read_content(part[name])
    return None

"""Turns an entry of any known form into Mooncake's lines."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from leyden.client.reply import MESSAGES, ROUTES, Json
from leyden.errors import LeydenError
from leyden.lab.settings import parse
from leyden.lab.workloads.traces.line import TraceLine

LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_FOR_THE_BODY = {
    *LIMITS, "temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "logit_bias", "response_format", "tool_choice", "parallel_tool_calls", "reasoning_effort",
    "chat_template_kwargs", "ignore_eos", "min_tokens",
}  # fmt: skip
_ROLES = {
    **dict.fromkeys(("human", "user", "observation", "tool"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "system": "system",
}
_CHARACTERS_A_TOKEN = 4


@dataclass
class Translator:
    """For the entries of one file, in their order."""

    unused: set[str] = field(default_factory=set)  # fields that have no effect
    notes: set[str] = field(default_factory=set)
    _sessions: dict[str, str] = field(default_factory=dict)  # of Bailian's requests, by their ids
    _conversations: int = 0

    def lines(self, entry: Any, where: str) -> Iterator[TraceLine]:
        if isinstance(entry, str):
            entry = {"prompt": entry}
        if not isinstance(entry, dict):
            raise LeydenError(f"{where} is not an object.")
        rest = {name: value for name, value in entry.items() if value is not None}
        if "conversations" in rest or "conversation" in rest:
            requests = self._sharegpt(rest, where)
        elif "body" in rest or "params" in rest:
            requests = [self._of_a_batch(rest, where)]
        else:
            requests = [self._plain(rest)]
        for request in requests:
            yield parse(TraceLine, self._with_settings(rest | request), where)

    def _with_settings(self, given: Json) -> Json:
        """A request's own fields beside a prompt go into its body. `output_length` overrules a limit."""
        overruled = LIMITS if "output_length" in given else ()
        settings = {name: value for name, value in given.items() if name in _FOR_THE_BODY and name not in overruled}
        self.unused |= given.keys() - settings.keys() - TraceLine.model_fields.keys()
        extra = given.get("extra", {})
        return given | {"extra": settings | extra} if settings and isinstance(extra, dict) else given

    def _plain(self, rest: Json) -> Json:
        request: Json = {}
        spelled = next((name for name in ("prompt", "text") if name in rest), None)
        if spelled and not rest.keys() & {"text_input", "messages", "payload", "input_length"}:
            prompt = rest.pop(spelled)
            request = {"messages" if isinstance(prompt, list) else "text_input": prompt}
        if "text_input" in rest | request and isinstance(rest.get("system"), str) and "session_id" not in rest:
            text = request.pop("text_input", None) or rest.pop("text_input", "")
            request["messages"] = [{"role": "system", "content": rest.pop("system")}, {"role": "user", "content": text}]
        if "chat_id" in rest and "hash_ids" in rest:  # Alibaba Bailian's, which count in seconds
            own = str(rest.pop("chat_id"))
            self._sessions[own] = request["session_id"] = self._sessions.get(str(rest.pop("parent_chat_id", None)), own)
            if type(rest.get("timestamp")) in (int, float):
                request["timestamp"] = 1000 * rest["timestamp"]
        return request

    def _of_a_batch(self, rest: Json, where: str) -> Json:
        """OpenAI's has a `body`, and Anthropic's `params`."""
        is_openais = "body" in rest
        body = rest.pop("body" if is_openais else "params")
        url = str(rest.pop("url", "")).rstrip("/")
        for label in ("custom_id", "method"):
            rest.pop(label, None)
        if not isinstance(body, dict):
            raise LeydenError(f"{where}: its body is not an object.")
        routes = [route for route in ROUTES if url.endswith(route.removeprefix("/v1"))]
        if url and not routes:
            raise LeydenError(f"{where} is for {url[:80]}; only {', '.join(ROUTES)} can be replayed.")
        self.unused |= body.keys() & {"model"}
        route = max(routes, key=len) if routes else None if is_openais else MESSAGES
        return {"payload": body, "route": route, "unlimited": not body.keys() & set(LIMITS) or None}

    def _sharegpt(self, rest: Json, where: str) -> list[Json]:
        """A request for each of the user's turns, with the recorded history, and the recorded answer's length."""
        turns = rest.pop("conversations" if "conversations" in rest else "conversation")
        if not isinstance(turns, list):
            raise LeydenError(f"{where}: its conversation is not a list of turns.")
        system = rest.pop("system", None)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [_message(turn, where) for turn in turns]
        opening = next((n for n, message in enumerate(messages) if message["role"] == "user"), len(messages))
        messages = [message for n, message in enumerate(messages) if n >= opening or message["role"] == "system"]
        self._conversations += 1
        requests: list[Json] = []
        for n, message in enumerate(messages):
            following = messages[n + 1] if n + 1 < len(messages) else None
            if message["role"] == "user" and not (following and following["role"] == "user"):
                requests.append({"messages": messages[: n + 1], "session_id": f"conversation {self._conversations}"})
                if following and following["role"] == "assistant" and not rest.keys() & {"output_length", *LIMITS}:
                    requests[-1]["output_length"] = max(1, len(following["content"]) // _CHARACTERS_A_TOKEN)
                    self.notes.add(
                        f"A reply gets a token for every {_CHARACTERS_A_TOKEN} characters of the recorded one."
                    )
        if not requests:
            self.notes.add("Conversations in which the user says nothing are left out.")
        return requests


def _message(turn: Any, where: str) -> dict[str, str]:
    speaker = turn.get("from", turn.get("role")) if isinstance(turn, dict) else None
    if str(speaker).lower() not in _ROLES:
        raise LeydenError(f"{where}: a turn is from {speaker!r:.40}, and not from human, gpt or system.")
    text = turn.get("value", turn.get("content"))
    if not isinstance(text, str):
        raise LeydenError(f"{where}: a turn has no text as its value.")
    return {"role": _ROLES[str(speaker).lower()], "content": text}

"""A streamed reply, gathered from the events of any of the four routes that generate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
# Any other end is a failure: vLLM's `abort`, `error` and `repetition`, SGLang's `abort`, a `content_filter` or a
# `refusal`, and none at all, which is how Ollama ends when its runner has gone.
GOOD_ENDS = (
    "stop", "length", "tool_calls", "function_call",
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded",  # Anthropic's
    "eos", "eos_token",  # of TGI, and of servers like it
)  # fmt: skip


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Reply:
    """Times are the event loop's. A count that the server did not give is None."""

    sent: float = 0
    ended: float = 0
    chunks: list[float] = field(default_factory=list)  # when each chunk of reasoning, answer or call arrived
    first_output: float | None = None  # the first that was not reasoning
    status: int | None = None
    error: str | None = None
    timed_out: bool = False
    declined: bool = False  # an error was the stream's first word
    text: str = ""
    reasoning: str = ""
    calls: dict[int, ToolCall] = field(default_factory=dict)
    finish: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    first_chunk_tokens: int | None = None
    prompt_ids: list[int] | None = None
    output_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tokens: list[Json] = field(default_factory=list)  # of a chat, as its logprobs describe them
    timings: dict[str, float] = field(default_factory=dict)  # the server's own

    @property
    def refused(self) -> bool:
        """The server understood the request and declined it. llama.cpp says so with 501."""
        return self.status in (400, 404, 405, 413, 422, 501)

    @property
    def first_token_seconds(self) -> float:
        """Until its end, if it had no token."""
        return (self.chunks[0] if self.chunks else self.ended) - self.sent

    def note_the_end(self) -> None:
        """Once the stream is over."""
        if not self.error and self.finish not in GOOD_ENDS:
            self.error = bad_end(self.finish)

    def take(self, route: str, event: Json, now: float) -> None:
        """Adds one event of the stream."""
        if event.get("error") or event.get("object") == "error" or event.get("type") == "error":
            self.error = error_message(event)
            self.declined = not self.chunks
            code = dig(event, "error", "code")
            if self.declined and isinstance(code, int):
                self.status = code  # some servers open the stream before they look at the request
            return
        reasoning_before = len(self.reasoning)
        has_output = _READERS[route](self, event)
        if not has_output and len(self.reasoning) == reasoning_before:
            return
        if not self.chunks:
            self.first_chunk_tokens = self.output_tokens if event.get("usage") else (len(self.output_ids) or None)
        self.chunks.append(now)
        if has_output and self.first_output is None:
            self.first_output = now


def bad_end(finish: object) -> str:
    return f"the server ended the reply with {finish!r}" if finish else "the stream ended before the reply did"


def dig(value: Any, *path: str | int) -> Any:
    """None where the path leads nowhere."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def count(*candidates: Any) -> int | None:
    """The first that is a plausible count."""
    return next((value for value in candidates if type(value) is int and 0 <= value < 1 << 53), None)


def error_message(body: Any) -> str:
    found = dig(body, "error", "message") or dig(body, "error") or dig(body, "message") or dig(body, "detail") or body
    return " ".join(str(found).split())


def _openai_choice(reply: Reply, choice: Json) -> bool:
    output = False
    delta = choice.get("delta") or choice.get("message") or {}
    reply.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
    if text := delta.get("content") or choice.get("text"):
        reply.text += text
        output = True
    for place, part in enumerate(delta.get("tool_calls") or ()):
        call = reply.calls.setdefault(part.get("index", place), ToolCall())
        function = part.get("function") or {}
        call.id = part.get("id") or call.id
        call.name += function.get("name") or ""
        call.arguments += function.get("arguments") or ""
        if function.get("name") or function.get("arguments"):
            output = True
    if reply.finish is None or reply.finish in GOOD_ENDS:  # one choice's good end does not make up for another's
        reply.finish = choice.get("finish_reason") or reply.finish
    reply.output_ids += choice.get("token_ids") or ()
    reply.prompt_ids = choice.get("prompt_token_ids") or reply.prompt_ids
    if logprobs := choice.get("logprobs"):
        tokens = logprobs.get("content") or ()  # of a chat; a completion has a plain list
        reply.logprobs += logprobs.get("token_logprobs") or [token["logprob"] for token in tokens]
        reply.tokens += tokens
    return output


def _openai(reply: Reply, event: Json) -> bool:
    outputs = [_openai_choice(reply, choice) for choice in event.get("choices") or ()]
    reply.prompt_ids = event.get("prompt_token_ids") or reply.prompt_ids
    if timings := event.get("timings") or event.get("metrics"):
        reply.timings = {name: value for name, value in timings.items() if count(value) or type(value) is float}
        reply.cached_tokens = count(timings.get("cache_n"), reply.cached_tokens)
    if usage := event.get("usage"):
        reply.prompt_tokens = count(usage.get("prompt_tokens"))
        reply.output_tokens = count(usage.get("completion_tokens"))
        reply.total_tokens = count(usage.get("total_tokens"))
        reply.cached_tokens = count(dig(usage, "prompt_tokens_details", "cached_tokens"), reply.cached_tokens)
        detailed = dig(usage, "completion_tokens_details", "reasoning_tokens")
        reply.reasoning_tokens = count(detailed, usage.get("reasoning_tokens"))
    return any(outputs)


def _responses(reply: Reply, event: Json) -> bool:
    kind = event.get("type") or ""
    if kind.endswith(".delta") and "reasoning" in kind:
        reply.reasoning += event["delta"]
    elif kind.endswith(".delta"):
        if kind == "response.output_text.delta":
            reply.text += event["delta"]
        return bool(event["delta"])
    elif kind == "response.output_item.added":
        return bool(dig(event, "item", "name"))
    elif kind == "response.failed":
        reply.error = error_message(event["response"])
    elif kind in ("response.completed", "response.incomplete") or event.get("object") == "response":
        response = event.get("response", event)
        status = response.get("status") or kind.removeprefix("response.")
        why = dig(response, "incomplete_details", "reason") or "max_output_tokens"
        ends = {"completed": "stop", "incomplete": "length" if why == "max_output_tokens" else why}
        reply.finish = ends.get(status, status)
        usage = response.get("usage")
        reply.prompt_tokens = count(dig(usage, "input_tokens"))
        reply.output_tokens = count(dig(usage, "output_tokens"))
        reply.cached_tokens = count(dig(usage, "input_tokens_details", "cached_tokens"))
        reply.reasoning_tokens = count(dig(usage, "output_tokens_details", "reasoning_tokens"))
    return False


def _messages(reply: Reply, event: Json) -> bool:
    delta = event.get("delta") or {}
    if usage := event.get("usage") or dig(event, "message", "usage"):
        reply.output_tokens = count(usage.get("output_tokens"), reply.output_tokens)
        reply.cached_tokens = count(usage.get("cache_read_input_tokens"), reply.cached_tokens)
        if (fresh := count(usage.get("input_tokens"))) is not None:  # it leaves out what the cache gave or took
            written = count(usage.get("cache_creation_input_tokens")) or 0
            reply.prompt_tokens = fresh + written + (reply.cached_tokens or 0)
    reply.finish = delta.get("stop_reason") or event.get("stop_reason") or reply.finish
    reply.reasoning += delta.get("thinking") or ""
    reply.text += delta.get("text") or ""
    return bool(delta.get("text") or delta.get("partial_json") or dig(event, "content_block", "name"))


# Each adds an event to the reply, and says whether it held part of the answer or of a call.
_READERS: dict[str, Callable[[Reply, Json], bool]] = {
    CHAT: _openai,
    COMPLETIONS: _openai,
    RESPONSES: _responses,
    MESSAGES: _messages,
}
ROUTES = tuple(_READERS)

"""A loopback proxy that writes what an agent asks as a trace. Headers pass through it, and are never written."""

import asyncio
import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TextIO

import aiohttp
from aiohttp import web
from yarl import URL

from leyden.client.events import MOST_EVENT_MIB, EventSplitter
from leyden.client.http import MALFORMED, describe
from leyden.client.reply import CHAT, ROUTES, Json, Reply
from leyden.client.target import is_loopback

MOST_BODY_MIB = 64
_OPEN_SESSIONS = 256
_CHARACTERS_A_TOKEN = 5  # where an agent asks for no usage
_HOP_BY_HOP = {"host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
_REWRITTEN = _HOP_BY_HOP | {"content-length", "content-encoding", "accept-encoding", "proxy-authorization"}
_KEY_HEADERS = ("Authorization", "x-api-key", "api-key")
_NOT_REPLAYED = ("model", "stream", "stream_options", "api_key", "user", "metadata", "client_metadata")
_SHORTEST_KEY = 12  # shorter ones are placeholders such as "none", and would match ordinary words


@dataclass
class _Session:
    id: str
    opening: list[Any]  # its history, which the next request's begins with
    ended: float


def _history(body: Json) -> list[Any]:
    """Each message's role and text, without the marks that clients move from turn to turn."""
    messages = body.get("messages") or body.get("input")

    def gist(value: Any) -> Any:
        if isinstance(value, dict):
            return gist(value.get("content") or value.get("text") or value.get("output"))
        return "".join(map(gist, value)) if isinstance(value, list) else str(value or "")

    return [hash(gist(message)) for message in messages] if isinstance(messages, list) else []


class Recorder:
    def __init__(self, upstream: str, trace: TextIO, report: Callable[[int], object]) -> None:
        self._upstream = upstream
        self._trace = trace
        self._report = report
        self._sessions: list[_Session] = []
        self._first_arrival: float | None = None
        self.lines = 0

    async def __call__(self, request: web.Request) -> web.StreamResponse:
        if not is_loopback(f"http://{request.host}"):  # the server's own check sees only the proxy's Host
            return _error(403, "The Host header must name a loopback address.")
        data = await request.read()
        arrived = asyncio.get_running_loop().time()
        self._first_arrival = self._first_arrival or arrived
        headers = _passed_on(request.headers)
        url = URL(str(URL(self._upstream)).rstrip("/") + request.rel_url.raw_path_qs, encoded=True)
        route = _generating_route(request)
        answer = None
        received = bytearray()
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=30)) as session,
                session.request(
                    request.method, url, headers=headers, data=data or None, allow_redirects=False
                ) as reply,
            ):
                answer = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
                try:
                    await answer.prepare(request)
                    async for part in reply.content.iter_any():
                        if route and len(received) < MOST_EVENT_MIB << 20:
                            received += part
                        await answer.write(part)
                finally:  # an agent may hang up as soon as it has what it needs
                    if route and reply.status == 200:
                        self._record(route, data, _read(route, bytes(received)), arrived, request)
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            if answer is None:
                return _error(502, f"{self._upstream} does not answer: {describe(error)}.")
            if request.transport:
                request.transport.abort()  # so that a broken stream does not look whole
        return answer

    def _record(self, route: str, data: bytes, reply: Reply, arrived: float, request: web.Request) -> None:
        try:
            body = {name: value for name, value in json.loads(data).items() if name not in _NOT_REPLAYED}
            history = _history(body)
        except MALFORMED:
            return
        line = self._join_session(history, arrived)
        if tokens := _output_length(reply):
            line["output_length"] = tokens
        if route == CHAT and body.get("messages"):
            line["messages"] = body.pop("messages")
            if tools := body.pop("tools", None):
                line["tools"] = tools
            line["extra"] = body
        else:
            line |= {"route": route, "payload": body}
        print(_without_keys(json.dumps(line), request.headers), file=self._trace, flush=True)
        self.lines += 1
        self._report(self.lines)

    def _join_session(self, history: list[Any], arrived: float) -> Json:
        """A request continues the longest finished one whose history it begins with. Gives its line's first fields."""
        continued = [
            session
            for session in self._sessions
            if session.ended <= arrived and history[: len(session.opening)] == session.opening
        ]
        line: Json
        if continued:
            session = max(continued, key=lambda session: len(session.opening))
            self._sessions.remove(session)
            line = {"session_id": session.id, "delay": round(1000 * (arrived - session.ended))}
        else:
            since_first = arrived - (self._first_arrival or 0)
            line = {"session_id": secrets.token_hex(6), "timestamp": round(1000 * since_first)}
        if history:
            now = asyncio.get_running_loop().time()
            self._sessions = [*self._sessions[-_OPEN_SESSIONS:], _Session(line["session_id"], history, now)]
        return line


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _REWRITTEN]


def _generating_route(request: web.Request) -> str | None:
    """An agent's base address may or may not end in /v1."""
    if request.method != "POST":
        return None
    return next((route for route in ROUTES if f"/v1{request.path}".endswith(route)), None)


def _output_length(reply: Reply) -> int:
    calls = "".join(call.name + call.arguments for call in reply.calls.values())
    characters = len(reply.reasoning + reply.text + calls)
    return reply.output_tokens or max(len(reply.chunks), characters // _CHARACTERS_A_TOKEN)


def _without_keys(text: str, headers: Mapping[str, str]) -> str:
    """An agent may well have read its own settings, and so hold its key in a message."""
    for name in _KEY_HEADERS:
        words = headers.get(name, "").split()
        if words and len(words[-1]) >= _SHORTEST_KEY:
            as_in_json = json.dumps(words[-1])[1:-1]
            text = text.replace(as_in_json, "[key]")
    return text


def _read(route: str, received: bytes) -> Reply:
    reply = Reply()
    streamed = not received.lstrip().startswith(b"{")
    with suppress(*MALFORMED):
        events = EventSplitter().feed(received) if streamed else [received]
        for event in events:
            reply.take(route, json.loads(event), 0)
    return reply


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": "proxy_error"}}, status=status)


def application(recorder: Recorder) -> web.Application:
    app = web.Application(client_max_size=MOST_BODY_MIB << 20)
    app.router.add_route("*", "/{path:.*}", recorder.__call__)
    return app

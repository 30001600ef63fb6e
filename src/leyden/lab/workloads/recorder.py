"""A loopback proxy that writes what an agent asks as a trace. Headers pass through it, and are never written."""

import asyncio
import json
import secrets
from collections.abc import Callable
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
        self._upstream, self._trace, self._report = upstream, trace, report
        self._sessions: list[_Session] = []
        self._first: float | None = None
        self.lines = 0

    async def __call__(self, request: web.Request) -> web.StreamResponse:
        if not is_loopback(f"http://{request.host}"):  # the server's own check sees only the proxy's Host
            return _error(403, "The Host header must name a loopback address.")
        data, arrived = await request.read(), asyncio.get_running_loop().time()
        self._first = self._first or arrived
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _REWRITTEN]
        url = URL(str(URL(self._upstream)).rstrip("/") + request.rel_url.raw_path_qs, encoded=True)
        route = next((r for r in ROUTES if request.method == "POST" and f"/v1{request.path}".endswith(r)), None)
        answer, received = None, bytearray()
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=30)) as session,
                session.request(
                    request.method, url, headers=headers, data=data or None, allow_redirects=False
                ) as reply,
            ):
                kept = [(name, value) for name, value in reply.headers.items() if name.lower() not in _REWRITTEN]
                answer = web.StreamResponse(status=reply.status, headers=kept)
                try:
                    await answer.prepare(request)
                    async for part in reply.content.iter_any():
                        received += part if route and len(received) < MOST_EVENT_MIB << 20 else b""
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
            history, now = _history(body), asyncio.get_running_loop().time()
        except MALFORMED:
            return
        earlier = [s for s in self._sessions if s.ended <= arrived and history[: len(s.opening)] == s.opening]
        if session := max(earlier, key=lambda s: len(s.opening), default=None):
            line: Json = {"session_id": session.id, "delay": round(1000 * (arrived - session.ended))}
            self._sessions.remove(session)
        else:
            line = {"session_id": secrets.token_hex(6), "timestamp": round(1000 * (arrived - (self._first or 0)))}
        if history:
            self._sessions = [*self._sessions[-_OPEN_SESSIONS:], _Session(line["session_id"], history, now)]
        written = "".join([reply.reasoning, reply.text, *(call.name + call.arguments for call in reply.calls.values())])
        if tokens := reply.output_tokens or max(len(reply.chunks), len(written) // _CHARACTERS_A_TOKEN):
            line["output_length"] = tokens
        if route == CHAT and body.get("messages"):
            line |= {name: value for name in ("messages", "tools") if (value := body.pop(name, None))} | {"extra": body}
        else:
            line |= {"route": route, "payload": body}
        text = json.dumps(line)
        for words in (request.headers.get(name, "").split() for name in _KEY_HEADERS):
            if words and len(words[-1]) >= _SHORTEST_KEY:  # an agent may well have read its own settings
                text = text.replace(json.dumps(words[-1])[1:-1], "[key]")
        print(text, file=self._trace, flush=True)
        self.lines += 1
        self._report(self.lines)


def _read(route: str, received: bytes) -> Reply:
    reply, splitter = Reply(), EventSplitter()
    with suppress(*MALFORMED):
        for event in [received] if received.lstrip().startswith(b"{") else splitter.feed(received):
            reply.take(route, json.loads(event), 0)
    return reply


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": "proxy_error"}}, status=status)


def application(recorder: Recorder) -> web.Application:
    app = web.Application(client_max_size=MOST_BODY_MIB << 20)
    app.router.add_route("*", "/{path:.*}", recorder.__call__)
    return app

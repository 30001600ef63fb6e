"""Requests to one server. A failed generation is a reply with an error, since the lab records failures too."""

import asyncio
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Self

import aiohttp

from leyden.client.events import MOST_EVENT_MIB, EventSplitter
from leyden.client.reply import CHAT, COMPLETIONS, MESSAGES, Json, Reply, error_message
from leyden.client.target import Target
from leyden.errors import LeydenError

_CONNECT_SECONDS = 30
_QUESTION_SECONDS = 60
_AT_ONCE_SECONDS = 0.1
_MOST_ERROR_CHARACTERS = 400
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
Watch = Callable[[Reply, Json], object]  # is shown the reply so far, and the event that was last added to it


class UnreachableError(LeydenError):
    """Nothing answers at an address."""


class Client:
    def __init__(self, target: Target) -> None:
        self.target = target
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if target.key:
            headers["Authorization"] = f"Bearer {target.key}"
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # a pool's limit would be a hidden queue
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=target.silence),
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[tracing],
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, route: str, body: Json | None = None) -> tuple[int, str]:
        """A quick GET, or a POST if there is a body."""
        try:
            async with asyncio.timeout(_QUESTION_SECONDS), await self._open(route, body) as response:
                return response.status, await _text(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnreachableError(f"{self.target.url} does not answer: {describe(error)}.") from None

    async def ask(self, route: str, body: Json | None = None) -> Any:
        """The JSON at a route that the server may not have, or None."""
        try:
            status, text = await self.fetch(route, body)
            return json.loads(text) if status == 200 else None
        except (UnreachableError, ValueError, RecursionError):
            return None

    def full_body(self, body: Json) -> Json:
        return body | {"model": self.target.model} | self.target.extra

    async def generate(
        self, body: Json, route: str = CHAT, headers: Mapping[str, str] | None = None, watch: Watch | None = None
    ) -> Reply:
        body = self.full_body(body) | {"stream": True}
        if route in (CHAT, COMPLETIONS):
            options = body.get("stream_options")
            body["stream_options"] = (options if isinstance(options, dict) else {}) | {"include_usage": True}
        elif route == MESSAGES:
            headers = {"anthropic-version": "2023-06-01", **(headers or {})}
        clock = asyncio.get_running_loop().time
        reply = Reply(sent=clock())
        try:
            async with await self._open(route, body, headers) as response:
                reply.status = response.status
                await self._read(response, route, reply, watch)
        except (aiohttp.ClientError, TimeoutError) as error:
            reply.timed_out = isinstance(error, aiohttp.SocketTimeoutError)
            reply.error = f"no byte came for {self.target.silence:g} s" if reply.timed_out else describe(error)
        except MALFORMED as error:
            reply.error = f"the stream is malformed: {error}"
        if reply.error:
            if self.target.key:
                reply.error = reply.error.replace(self.target.key, "[key]")
            reply.error = reply.error[:_MOST_ERROR_CHARACTERS]
        reply.ended = clock()
        return reply

    async def _open(
        self, route: str, body: Json | None, headers: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        data = None if body is None else json.dumps(body, default=str).encode()
        clock = asyncio.get_running_loop().time
        while True:
            attempt = {"reused": False}
            began = clock()
            try:
                return await self._session.request(
                    "GET" if body is None else "POST", self.target.url + route,
                    data=data, headers=headers, allow_redirects=False, trace_request_ctx=attempt,
                )  # fmt: skip
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
                # A server may close an idle connection just as it is taken up. Any later, it has dropped a request.
                if not attempt["reused"] or clock() > began + _AT_ONCE_SECONDS:
                    raise

    async def _read(self, response: aiohttp.ClientResponse, route: str, reply: Reply, watch: Watch | None) -> None:
        if response.status != 200 or response.content_type == "application/json":
            text = await _text(response)
            try:
                message = error_message(json.loads(text))
            except ValueError:
                message = error_message(text)
            fault = "the reply was not streamed" if response.status == 200 else response.status
            reply.error = f"{fault}: {message}"
            return
        clock = asyncio.get_running_loop().time
        splitter = EventSplitter()
        async for received in response.content.iter_any():
            now = clock()
            for event in splitter.feed(received):
                parsed = json.loads(event.decode(errors="replace"))
                reply.take(route, parsed, now)
                if watch:
                    watch(reply, parsed)
            if splitter.done:  # some servers keep the body open; the others end it now, and keep the connection
                with suppress(TimeoutError, aiohttp.ClientError):
                    await asyncio.wait_for(response.content.read(), _AT_ONCE_SECONDS)
                break
        for event in splitter.close():
            reply.take(route, json.loads(event), clock())
        reply.note_the_end()


async def status_of(url: str) -> int | None:
    """Of its /health, which needs no key. Some servers answer 503 while they load, and some have no such route."""
    async with Client(Target(url)) as client:
        with suppress(UnreachableError):
            status, _ = await client.fetch("/health")
            return 404 if status == 501 else status
    return None


async def is_up(url: str) -> bool:
    status = await status_of(url)
    return status is not None and status < 500


async def _note_reuse(_: object, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx["reused"] = True


async def _text(response: aiohttp.ClientResponse) -> str:
    data = bytearray()
    async for received in response.content.iter_any():
        data += received
        if len(data) > MOST_EVENT_MIB << 20:
            break
    return data.decode(errors="replace")


def describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed ({error.os_error if hasattr(error, 'os_error') else error})"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host's name is unknown"
    if isinstance(error, aiohttp.ClientOSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "the server closed the connection"
    return "it took too long" if isinstance(error, TimeoutError) else " ".join(str(error).split())

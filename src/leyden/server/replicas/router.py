"""One address for several servers of a model: `python -m leyden.server.replicas.router HOST PORT KEY_FILE WORKER...`.

It stands behind the same door as a server, and its workers are fixed when it starts. Each gets the client's own key.
"""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send
from yarl import URL

from leyden.engine.process.logs import log_to_stderr
from leyden.errors import LeydenError, UnavailableError
from leyden.keys import read_keys
from leyden.server.door.access import Access
from leyden.server.door.intake import Intake
from leyden.server.door.listening import HttpServer, listen, url_of
from leyden.server.errors import Fault, answer_errors
from leyden.server.page import add_page
from leyden.server.replicas.affinity import Affinity
from leyden.server.transport import while_connected

_PROBE_SECONDS = 2
_CONNECT_SECONDS = 5
_REPLIES_A_WORKER = 512
_STREAM = "text/event-stream"
_SENT_ON = ("authorization", "x-api-key", "content-type", "accept", "anthropic-version", "anthropic-beta")
_SENT_BACK = ("content-type", "retry-after", "cache-control", "x-accel-buffering", "www-authenticate")
log = logging.getLogger("leyden.server.replicas.router")


class Router:
    def __init__(self, workers: list[str], session: aiohttp.ClientSession) -> None:
        self._session = session
        self._affinity = Affinity(workers)
        self._healthy = dict.fromkeys(workers, True)
        self._intake = Intake()
        self._open: set[aiohttp.ClientResponse] = set()
        self._waiting: set[asyncio.Timeout] = set()  # for a worker's headers
        self._cut_off: str | None = None

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        answer_errors(app)
        add_page(app)

        @app.get("/health")
        async def health() -> Response:
            if not any(self._healthy.values()):
                raise UnavailableError("No replica answers.")
            return Response()

        @app.get("/metrics")
        @app.get("/status")
        async def of_one_replica(request: Request) -> Response:
            advice = "`leyden ps --json` lists their addresses"
            raise HTTPException(404, f"Each replica has its own {request.scope['path']}; {advice}.")

        @app.api_route("/{path:path}", methods=["GET", "POST"])
        async def forward(request: Request) -> Response:
            def route(body: bytes) -> Response:
                return _Forwarded(self, request, body, self._affinity.ranked(request.headers, body))

            return await self._intake.take(request, route)

        return app

    async def watch(self, worker: str) -> None:
        timeout = aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        while True:
            healthy = False
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._session.get(f"{worker}/health", timeout=timeout, allow_redirects=False) as response:
                    healthy = response.status == 200
            self._note(worker, healthy)
            await asyncio.sleep(_PROBE_SECONDS)

    def cut_off(self, reason: str) -> None:
        self._cut_off = reason
        self._intake.cut_off(reason)
        for deadline in self._waiting:
            deadline.reschedule(0)
        for response in self._open:
            response.close()

    async def relay(self, request: Request, body: bytes, ranked: list[str], send: Send) -> None:
        worker, response = await self._first_answer(request, body, ranked)
        self._open.add(response)
        try:
            headers = {name: response.headers[name] for name in _SENT_BACK if name in response.headers}
            chunks = self._chunks(worker, response, request.scope["path"])
            await StreamingResponse(chunks, response.status, headers).stream_response(send)
        finally:
            self._open.discard(response)
            response.close()  # which cancels the worker's request, unless it is over

    async def _first_answer(
        self, request: Request, body: bytes, ranked: list[str]
    ) -> tuple[str, aiohttp.ClientResponse]:
        """Nothing has reached the client until a worker answers, so the next can be asked if one does not."""
        headers = {name: request.headers[name] for name in _SENT_ON if name in request.headers}
        target = URL.build(path=request.scope["path"], query_string=request.url.query).raw_path_qs
        for worker in sorted(ranked, key=lambda worker: not self._healthy[worker]):
            if self._cut_off:
                break
            deadline = asyncio.timeout(None)
            try:
                async with deadline:
                    self._waiting.add(deadline)
                    response = await self._session.request(
                        request.method, worker + target, headers=headers, data=body or None, allow_redirects=False
                    )
                    if response.content_type != _STREAM:
                        await response.read()  # so that a client never gets half of it as a success
                if response.status != 503:
                    return worker, response
                response.close()
            except (aiohttp.ClientError, TimeoutError):
                self._note(worker, healthy=False)
            finally:
                self._waiting.discard(deadline)
        raise UnavailableError(self._cut_off or "No replica answers.")

    async def _chunks(self, worker: str, response: aiohttp.ClientResponse, path: str) -> AsyncIterator[bytes]:
        is_stream = response.content_type == _STREAM
        try:
            first = await (response.content.readany() if is_stream else response.read())
            if path == "/v1/responses":
                self._affinity.note_response(worker, first)
            yield first
            async for chunk in response.content.iter_any():
                yield chunk
        except aiohttp.ClientError:
            yield _error_event(Fault(503, self._cut_off or "The replica stopped in the middle of its reply."), path)

    def _note(self, worker: str, healthy: bool) -> None:
        if healthy != self._healthy[worker] and not self._cut_off:
            log.warning("The replica %s %s", URL(worker).origin(), "answers again" if healthy else "does not answer")
        self._healthy[worker] = healthy


def _error_event(fault: Fault, path: str) -> bytes:
    """It starts with an empty line, in case the last event was not ended."""
    if path.startswith("/v1/messages"):
        return b"\n\nevent: error\ndata: " + to_json(fault.for_anthropic()) + b"\n\n"
    if path == "/v1/responses":
        event = {"type": "error", "code": "server_error", "message": fault.message, "param": None}
        return b"\n\nevent: error\ndata: " + to_json(event | fault.for_openai()) + b"\n\n"
    return b"\n\ndata: " + to_json(fault.for_openai()) + b"\n\n"


class _Forwarded(Response):
    def __init__(self, router: Router, request: Request, body: bytes, ranked: list[str]) -> None:
        super().__init__()
        self._relay = partial(router.relay, request, body, ranked)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(self._relay(send), receive)


async def _serve(host: str, port: int, key_file: Path, workers: list[str]) -> None:
    access = Access.of(host, read_keys(key_file), origins=())
    session = aiohttp.ClientSession(
        # A connection that is kept could be closed by its worker just as it is used again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    async with session:
        with listen(host, port, access) as listener:
            router = Router(workers, session)
            server = HttpServer(access.around(router.app()), _REPLIES_A_WORKER * len(workers), router.cut_off)
            watches = [asyncio.create_task(router.watch(worker)) for worker in workers]
            log.info("Routing to %d replicas at %s", len(workers), url_of(listener))
            await server.serve([listener])
        for watch in watches:
            watch.cancel()


if __name__ == "__main__":
    log_to_stderr()
    host, port, key_file, *workers = sys.argv[1:]
    try:
        asyncio.run(_serve(host, int(port), Path(key_file), [worker.rstrip("/") for worker in workers]))
    except LeydenError as error:
        sys.exit(f"leyden: {error}")

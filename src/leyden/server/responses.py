"""Sending an answer that takes a while: whole or as server-sent events, and only while the client stays."""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, TypeAlias

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from leyden.errors import LeydenError, RequestError

Json: TypeAlias = dict[str, Any]


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: LeydenError) -> JSONResponse:
    if isinstance(error, RequestError):
        status = 404 if error.code == "model_not_found" else 400
        return JSONResponse(error_body(status, str(error), error.param, error.code), status)
    return JSONResponse(error_body(500, str(error)), 500)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(disconnection())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Eventual(Response):
    """One JSON object, once it is ready."""

    def __init__(self, answer: Coroutine[Any, Any, Json]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            try:
                response = JSONResponse(await self._answer)
            except LeydenError as error:
                response = error_response(error)
            await response(scope, receive, send)

        await _while_connected(respond(), receive)


class Events(StreamingResponse):
    def __init__(self, events: AsyncGenerator[Json, None]) -> None:
        self._lines = self._format(events)
        super().__init__(self._lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    @staticmethod
    async def _format(events: AsyncGenerator[Json, None]) -> AsyncGenerator[str, None]:
        # Escaped to ASCII: some clients split lines at U+2028 and its kin.
        try:
            async with aclosing(events):
                async for event in events:
                    yield f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
        except LeydenError as error:
            yield f"data: {json.dumps(error_body(500, str(error)))}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._lines):
            await _while_connected(self.stream_response(send), receive)

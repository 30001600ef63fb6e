"""The router before workers that fail. tests/runtimes/test_hosting.py has it before real ones."""

import asyncio

import aiohttp
import httpx
from aiohttp import web
from aiohttp.test_utils import TestServer

from leyden.server.replicas.router import Router


def worker(answer):
    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    return TestServer(app)


def test_an_answer_that_breaks_off_is_taken_from_another_replica():
    broken_off = []

    async def half(request):
        broken_off.append(request)
        response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": "100"})
        await response.prepare(request)
        await response.write(b'{"whole": ')
        request.transport.close()
        return response

    async def whole(request):
        return web.json_response({"whole": True})

    async def ask():
        async with worker(half) as first, worker(whole) as second, aiohttp.ClientSession() as session:
            router = Router([f"http://127.0.0.1:{one.port}" for one in (first, second)], session)
            async with httpx.AsyncClient(transport=httpx.ASGITransport(router.app()), base_url="http://a") as http:
                return [(await http.post("/v1/completions", json={"prompt": str(n)})).json() for n in range(30)]

    assert asyncio.run(ask()) == [{"whole": True}] * 30
    assert broken_off

"""The server in this process, where the threads that do its work can be seen."""

import asyncio
import threading
from contextlib import asynccontextmanager, closing

import httpx
import pytest

from leyden.chat.prompting.prompts import Prompter
from leyden.engine.process.client import EngineProcess
from leyden.engine.types import EngineOptions
from leyden.server.app import create_app
from leyden.server.door.access import Access
from leyden.server.door.intake import Intake
from leyden.server.roster import OneModel
from leyden.server.served_model import ServedModel


@asynccontextmanager
async def client_of(folder):
    with closing(EngineProcess()) as engine:
        engine.load_model(folder, EngineOptions(threads=1))
        served = ServedModel("m", lambda: Prompter(folder), engine, 8)
        app = create_app(OneModel(served, engine), Access.of("localhost", {}, ()), Intake())
        await engine.ready()
        running = asyncio.create_task(engine.run())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            yield client
        running.cancel()


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompts_scores_are_spelled_out_off_the_event_loop(hybrid, monkeypatch, stream):
    threads, token_text = [], ServedModel.token_text

    def watched(served, token):
        threads.append(threading.current_thread())
        return token_text(served, token)

    async def score():
        body = {"prompt": [7] * 50, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": stream}
        async with client_of(hybrid) as client:
            return await client.post("/v1/completions", json=body)

    monkeypatch.setattr(ServedModel, "token_text", watched)
    assert asyncio.run(score()).status_code == 200
    assert len(threads) > 49 * 20
    assert threading.current_thread() not in threads

"""Vercel's AI SDK, with its default OpenAI provider."""

from tests.server.clients.node import run_beside_a_server
from tests.server.scripts import ANSWER, GREETING


def test_it_thinks_calls_a_tool_answers_and_goes_on(parrot, tmp_path):
    results = run_beside_a_server("tool_loop.js", parrot, tmp_path)
    assert [(one["asked"], one["answer"], one["greeting"]) for one in results] == [(["Porto"], ANSWER, GREETING)] * 4
    # Whether it names the thinking or sends it encoded, the model gets the same history back.
    assert len({tuple(one["promptTokens"]) for one in results}) == 1
    assert "is not stored here" not in (tmp_path / "log").read_text()

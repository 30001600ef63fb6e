import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from leyden.client.events import EventSplitter
from leyden.client.http import Client, UnreachableError
from leyden.client.reply import ROUTES
from leyden.client.runtime import count_prompt, count_text, identify
from leyden.client.target import Target, base_url
from leyden.errors import LeydenError
from leyden.runtimes.process import free_port
from tests.lab.mock import Mock
from tests.lab.virtual import in_virtual_time, serving

HELLO = {"messages": [{"role": "user", "content": "Hello there"}]}


def against(application, work, **target):
    async def main():
        async with serving(application) as url, Client(Target(url, **target)) as client:
            return await work(client)

    return in_virtual_time(main())


def answering(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    return app


def streamed(text, route=ROUTES[0]):
    async def handler(_):
        return web.Response(body=text.encode(), content_type="text/event-stream")

    return against(answering(handler), lambda client: client.generate(HELLO, route))


@given(st.lists(st.text("ab é{}:", min_size=1).map(str.strip).filter(bool)), st.sampled_from(["\n", "\r\n"]), st.data())
def test_events_survive_any_cuts(payloads, newline, data):
    stream = "".join(f": ping{newline * 2}event: e{newline}data: {text}{newline * 2}" for text in payloads).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    splitter = EventSplitter()
    events = [e for a, b in zip([0, *cuts], [*cuts, len(stream)], strict=True) for e in splitter.feed(stream[a:b])]
    assert [event.decode() for event in events + splitter.close()] == payloads


@pytest.mark.parametrize(
    ("dialect", "expected", "counts"),
    [
        ("vllm", {"version": "0.1", "context": 777}, (2, 5)),
        ("sglang", {"version": "0.5", "context": 777, "quantization": "fp8"}, (2, 5)),
        ("llama.cpp", {"version": "b1", "context": 777, "quantization": "Q4_0"}, (2, 5)),
        (
            "ollama",
            {"version": "0.17", "context": 777, "quantization": "Q4_K_M", "weights_digest": "a2af"},
            (None, None),
        ),
        ("lmstudio", {"context": 777, "quantization": "Q8_0"}, (None, None)),
        ("unknown", {}, (None, None)),
    ],
)
def test_each_dialect_is_known_by_its_documented_replies(dialect, expected, counts):
    async def work(client):
        await identify(client)
        reply = await client.generate(HELLO | {"max_tokens": 5})
        runtime = await identify(client)
        return reply, runtime, (await count_text(client, "two words"), await count_prompt(client, runtime, HELLO))

    reply, runtime, counted = against(Mock(dialect, context=777, thinking=2).application(), work)
    assert (
        runtime.model_dump(exclude_none=True, exclude={"template_sha256", "weights_hint"})
        == {"name": dialect, "model": "m"} | expected
    )
    assert (reply.reasoning, reply.text, reply.finish, len(reply.chunks)) == (" hm hm", " w0 w1 w2", "length", 5)
    assert counted == counts


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        ('data: {"choices": [{"delta": {"content": "a"}}]}\n\n', "the stream ended before the reply did"),
        ('data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: [DONE]', "the stream ended before the reply did"),
        ('data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}', None),
        ('data: {"choices": [{"delta": {}, "finish_reason": "abort"}]}', "the server ended the reply with 'abort'"),
        ('data: {"choices": [{"delta": {}, "finish_reason": "new"}]}', "the server ended the reply with 'new'"),
        ('error: {"message": "no memory"}\n\ndata: {"choices": [{"finish_reason": "stop"}]}', "no memory"),
        ('data: {"error": {"message": "engine died"}}\n\n', "engine died"),
        ("data: {oops\n\n", "the stream is malformed"),
        ('data: {"choices": 3}\n\n', "the stream is malformed"),
        ("<html>Welcome</html>", "the stream ended before the reply did"),
    ],
)
def test_a_broken_stream_is_an_error(stream, error):
    assert (streamed(stream).error or "")[: len(error or "") or None] == (error or "")


values = st.recursive(
    st.none() | st.integers(-2, 2) | st.sampled_from(["a", "response.completed", "x.delta"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["choices", "delta", "content", "usage", "type", "tool_calls", "function", "response", "timings"]
            ),
            inner,
        )
    ),
    max_leaves=8,
)


@given(values, st.sampled_from(ROUTES))
def test_no_event_makes_the_client_raise(event, route):
    reply = streamed(f"data: {json.dumps(event)}\n\n", route)
    assert reply.error or reply.finish


def test_a_body_that_stays_open_after_its_end_marker_does_not_hold_the_client():
    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n')
        await response.write(b"data: [DONE]\n\n")
        await asyncio.sleep(1e6)

    reply = against(answering(handler), lambda client: client.generate(HELLO))
    assert (reply.error, reply.text, reply.ended - reply.sent < 1) == (None, "a", True)


def test_a_request_that_the_server_drops_is_not_sent_again():
    async def handler(request):
        if request.method == "POST":
            await asyncio.sleep(1)
            request.transport.close()
        return web.json_response({})

    async def work(client):
        await client.ask("/health")  # so that the connection is one that is reused
        return await client.generate(HELLO)

    reply = against(answering(handler), work)
    assert (reply.error, round(reply.ended - reply.sent)) == ("the server closed the connection", 1)


def test_a_key_is_sent_and_never_repeated():
    mock = Mock(key="sesame-1234", faults=["500"])
    assert against(mock.application(), lambda c: c.generate(HELLO), key="sesame-1234").error == "500: broken for [key]"
    with pytest.raises(LeydenError, match="needs a key"):
        against(mock.application(), identify)


def test_a_redirect_is_not_followed():
    async def handler(request):
        assert request.path != "/elsewhere"
        raise web.HTTPTemporaryRedirect("/elsewhere")

    assert against(answering(handler), lambda client: client.generate(HELLO)).status == 307


def test_several_models_need_a_choice():
    async def handler(_):
        return web.json_response({"data": [{"id": "a"}, {"id": "b"}]})

    with pytest.raises(LeydenError, match="name one: a, b"):
        against(answering(handler), identify)
    assert against(answering(handler), identify, model="b").model == "b"


def test_a_closed_port_is_named():
    async def main():
        async with Client(Target(f"http://127.0.0.1:{free_port()}")) as client:
            await identify(client)

    with pytest.raises(UnreachableError, match="does not answer: connection refused"):
        in_virtual_time(main())


@pytest.mark.parametrize("given", ["h:1", "http://h:1/", " http://h:1/v1/ ", "http://h:1/v1/chat/completions"])
def test_addresses_as_people_paste_them(given):
    assert base_url(given) == "http://h:1"


@pytest.mark.parametrize(
    "given", ["", "ftp://h", "http://h:x", "http://h:99999", "http://[::1", "http://u:pw@h", "h/?key=pw"]
)
def test_bad_addresses(given):
    with pytest.raises(LeydenError) as caught:
        base_url(given)
    assert "pw" not in str(caught.value)

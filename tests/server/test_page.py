"""The page, in headless Chromium, against real servers."""

import json
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import program
from tests.running import events, server, wait_for
from tests.server.scripts import GREETING, HELLO, RIDDLE, SOLUTION

expect.set_options(timeout=60_000)
HOSTILE = """\
# A <i>title</i>
<script>alert(1)</script>

<img src="http://127.0.0.1:9/a.png" onerror="alert(2)"> <iframe srcdoc="x"></iframe><style>*{display:none}</style>

![leak](http://127.0.0.1:9/b.png?secret) [run](javascript:alert(3)) <javascript:alert(4)> [home](https://example.org/?a=1&b=2)

1. **bold** and `<b>`, 1 < 2 & "so"

| a | b |
|---|--:|
| <u onclick=x>c</u> | 2 |

```html
<svg onload=alert(5)>&amp;
```"""


@pytest.fixture(scope="module")
def chromium():
    path = program("chromium", "chromium-browser", "google-chrome")

    @contextmanager
    def opened(api, **options):
        """The page may ask no other host for anything, and raise nothing."""
        troubles = []
        with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
            page = browser.new_page(**options)
            page.on("request", lambda request: request.url.startswith(api.url + "/") or troubles.append(request.url))
            page.on("pageerror", lambda error: troubles.append(str(error)))
            page.on("console", lambda line: "Failed to load resource" in line.text or troubles.append(line.text))
            page.on("dialog", lambda box: box.accept() if box.type == "confirm" else troubles.append(box.dismiss()))
            page.goto(api.url)
            yield page
        assert troubles == []

    return opened


def say(page, text):
    expect(page.get_by_label("Model", exact=True)).to_have_value("m")
    page.get_by_label("Message", exact=True).focus()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def last_reply(page):
    reply = page.get_by_role("article", name="Reply").last
    expect(reply.get_by_role("button", name="Regenerate")).to_be_visible()
    return reply


def with_fields(page, **fields):
    """They are added to the page's requests, which are collected."""
    sent = []

    def add(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.route("**/v1/chat/completions", add)
    return sent


def test_a_conversation_is_written_edited_kept_and_deleted(api, chromium):
    with chromium(api) as page:
        sent = with_fields(page)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Temperature").fill("0")
        page.keyboard.press("Enter")
        say(page, RIDDLE["content"])
        reply = last_reply(page)
        expect(reply.locator(".text")).to_have_text(SOLUTION)
        expect(reply.locator(".thinking div")).to_be_hidden()
        reply.get_by_text("Thinking", exact=True).press("Enter")
        expect(reply.locator(".thinking div")).to_be_visible()
        assert " tokens/s" in reply.locator(".account").inner_text()

        page.get_by_role("button", name="Edit").click()
        page.get_by_label("Edit message").fill(HELLO["content"])
        page.keyboard.press("Enter")
        expect(last_reply(page).locator(".text")).to_have_text(GREETING)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Longest reply").fill("2")
        page.get_by_role("button", name="Save").click()
        page.get_by_role("button", name="Regenerate").click()
        expect(page.locator(".account")).to_contain_text("Cut off at the limit")
        assert sent[-1]["messages"] == [{"role": "system", "content": "Be brief."}, HELLO]
        assert (sent[-1]["temperature"], sent[-1]["max_tokens"], len(sent)) == (0, 2, 3)

        page.reload()
        expect(page.get_by_role("article")).to_have_count(2)
        page.get_by_role("button", name="New conversation").click()
        expect(page.get_by_role("article")).to_have_count(0)
        page.get_by_role("button", name="Hello!", exact=True).click()
        expect(page.get_by_role("article")).to_have_count(2)
        page.get_by_role("button", name="Delete Hello!").click()
        page.reload()
        expect(page.locator("#conversations li, article")).to_have_count(0)


def test_a_reply_full_of_html_stays_text_also_on_a_phone_in_the_dark(api, chromium):
    with chromium(api, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        with_fields(page, structured_outputs={"choice": [HOSTILE]}, reasoning_effort="none")
        say(page, "<img src=x onerror=alert(0)>")
        text = last_reply(page).locator(".text")
        for literal in ("<script>alert(1)</script>", "<i>title</i>", "[run](javascript:alert(3))", '1 < 2 & "so"'):
            expect(text).to_contain_text(literal)
        expect(text.locator("pre")).to_have_text("<svg onload=alert(5)>&amp;")
        expect(text.locator("li strong")).to_have_text("bold")
        expect(text.locator("td")).to_have_text(["<u onclick=x>c</u>", "2"])
        links = [link.get_attribute("href") for link in text.locator("a").all()]
        assert links == ["http://127.0.0.1:9/b.png?secret", "https://example.org/?a=1&b=2"]
        expect(page.locator("body :is(img, script, iframe, style, svg, u, i, b)")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 28)"


def test_a_key_a_stop_the_status_and_a_server_that_dies(smollm, chromium, tmp_path):
    (tmp_path / "keys").write_text("ana: first-key\nben: second-key\n")
    with server(smollm, tmp_path / "log", "--api-key-file", tmp_path / "keys") as api, chromium(api) as page:
        for key in ("wrong", "first-key"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            if key == "wrong":
                expect(page.get_by_text("The server refused that key.")).to_be_visible()
        with_fields(page, ignore_eos=True, temperature=0)
        say(page, "What is the capital of France?")
        expect(page.get_by_role("article", name="Reply")).to_contain_text("Paris")
        page.get_by_role("link", name="Status").click()
        expect(page.locator("#running tbody tr")).to_have_count(1)
        expect(page.locator("#models")).to_contain_text("loaded")
        page.keyboard.press("Escape")
        expect(page.locator("#recent tbody tr")).to_contain_text("cancelled")

        page.get_by_role("link", name="Chat").click()
        expect(last_reply(page)).to_contain_text("Stopped")
        say(page, "And of Italy?")
        second = page.get_by_role("article", name="Reply").nth(1)
        expect(second.locator(".text")).not_to_be_empty()
        api.process.kill()
        expect(second.get_by_role("alert")).to_contain_text("lost before the reply was complete")
        expect(second.locator(".text")).not_to_be_empty()
        page.get_by_role("button", name="Regenerate").click()
        expect(last_reply(page).get_by_role("alert")).to_have_text("The server does not answer.")


def test_the_status_shows_progress_and_misses_only_within_the_viewers_scope(smollm, tmp_path):
    (tmp_path / "keys").write_text("ana: first-key\nben: second-key\n")
    with server(smollm, tmp_path / "log", "--api-key-file", tmp_path / "keys") as api:

        def status(key="first-key", **query):
            return api.http.get("/status", headers={"x-api-key": key}, params=query).json()

        assert "default-src 'none'" in api.http.get("/").headers["content-security-policy"]
        assert api.http.get("/status").status_code == 401
        api.http.headers["x-api-key"] = "first-key"
        body = {"prompt": list(range(100, 1600)), "max_tokens": 1, "stream": True, "return_progress": True}
        with api.http.stream("POST", "/v1/completions", json=body) as response:
            wait_for(lambda: any(0 < reply["prompt_tokens_read"] < 1500 for reply in status()["running"]))
            assert status("second-key")["running"] == []
            sent = [event["prompt_progress"] for event in events(response.iter_lines()) if "prompt_progress" in event]
        assert [one["processed"] for one in sent] == sorted(one["processed"] for one in sent)
        assert 0 < sent[-1]["processed"] <= sent[-1]["total"] == 1500

        api.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "cache_salt": "private"})
        (recent,) = status()["recent"]
        assert (recent["outcome"], recent["cache_miss"]["reason"]) == ("length", "first_seen")
        assert [reply["prompt_tokens"] for reply in status(cache_salt="private")["recent"]] == [1]
        assert status("second-key")["recent"] == status("second-key", cache_salt="private")["recent"] == []

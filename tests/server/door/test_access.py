import json
import re
import subprocess
import tomllib

import pytest
import yaml

from leyden.errors import LeydenError
from leyden.keys import read_keys, read_or_create_key
from tests.running import invoke, leyden, server

PAGE = "https://page.example"
PATTERNS = ["--allow-origin", "vscode-webview://*", "--allow-origin", "https://*.team.example"]


@pytest.fixture(scope="module")
def guarded(hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    file = folder / "it's new" / "key"
    with server(hybrid, folder / "log", "--api-key-file", file, "--allow-origin", PAGE, *PATTERNS) as api:
        api.file, api.key = file, file.read_text().strip()
        yield api
    assert api.key not in api.log.read_text()


def test_a_new_key_is_private_and_guards_every_route_but_health(guarded):
    assert re.fullmatch("[0-9a-f]{64}", guarded.key)
    assert guarded.file.stat().st_mode & 0o777 == 0o600
    right = [{"Authorization": f"Bearer {guarded.key}"}, {"x-api-key": guarded.key, "Authorization": "Bearer other"}]
    paths = guarded.http.get("/openapi.json", headers=right[0]).json()["paths"]
    assert len(paths) > 10
    for path, (method,) in (paths | {"/openapi.json": ["get"], "/unknown": ["get"]}).items():
        for headers in ({}, {"x-api-key": guarded.key[:-1]}, {"Authorization": guarded.key}, {"x-api-key": b"\xe9"}):
            assert guarded.http.request(method, path, headers=headers).status_code == (
                200 if path == "/health" else 401
            )
        assert all(guarded.http.request(method, path, headers=headers).status_code != 401 for headers in right)
    assert guarded.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://team.example.other.example"}, 403),
        ({"Origin": "https://otherteam.example"}, 403),
        ({"Host": "other.example", "x-api-key": "wrong"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example", "x-api-key": "wrong"}, 403),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Origin": "vscode-webview://1a2b"}, 200),
        ({"Origin": "https://a.team.example"}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Origin": PAGE}, 200),
    ],
)
def test_only_a_named_web_page_can_drive_the_server(guarded, headers, status):
    response = guarded.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-api-key": guarded.key} | headers)
    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == (headers.get("Origin") if status == 200 else None)


def test_without_keys_no_key_opens_another_host(api):
    assert api.http.get("/v1/models", headers={"Host": "other.example", "x-api-key": "any"}).status_code == 403


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_named_keys_are_read_as_editors_save_them(tmp_path, encoding):
    file = tmp_path / "keys"
    file.write_bytes("# The team\r\nfirst==\r\n\r\nAna Lúcia: a:1 \r\nci-2 = b=\r\n".encode(encoding))
    assert read_keys(file) == {"": "first==", "Ana Lúcia": "a:1", "ci-2": "b="}


@pytest.mark.parametrize("text", ["# none", "a:x1\nb:x2", "a x1", "a: x1\na: x2", "a: x1\nb: x1", "a: x1\nb:"])
def test_an_ambiguous_key_file_is_refused_without_being_quoted(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(LeydenError, match="NAME: KEY") as caught:
        read_keys(tmp_path / "keys")
    assert "x1" not in str(caught.value).replace(str(tmp_path), "")


def test_each_named_key_is_a_scope_and_refusals_are_logged_without_keys_or_text(hybrid, tmp_path):
    (tmp_path / "keys").write_text("ana: secret-1\nbo: secret-2\n")
    with server(hybrid, tmp_path / "log", "--api-key-file", tmp_path / "keys") as api:

        def post(key, **body):
            body = {"input": "word " * 50, "max_output_tokens": 1} | body
            return api.http.post("/v1/responses", json=body, headers={"x-api-key": key})

        first, other, again = (post(key).json() for key in ("secret-1", "secret-2", "secret-1"))
        assert [answer["timings"]["cached_tokens"] > 0 for answer in (first, other, again)] == [False, False, True]
        assert [post(key, previous_response_id=first["id"]).status_code for key in ("secret-1", "secret-2")] == [
            200,
            400,
        ]
        assert post("secret-3").status_code == 401
        assert post("secret-2", model="private words").status_code == 404
        assert post("secret-2", logit_bias={"private words": 1}).status_code == 400
        assert api.http.get("/secret-1/private", headers={"x-api-key": "secret-1"}).status_code == 404
    log = api.log.read_text()
    assert re.search("/v1/responses with 401.*key is missing or wrong", log)
    assert "/v1/responses with 400 (logit_bias) from 127.0.0.1 with the key bo\n" in log
    assert not re.search("secret|private|word", log)
    refused = leyden("connect", "openai", "--url", api.url, "--api-key-file", tmp_path / "keys")
    assert (refused.returncode, refused.stdout) == (1, "")  # its lines would hand the client every key


def test_a_preflight_needs_no_key(guarded):
    asks = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert (
        guarded.http.options("/v1/responses", headers=asks).headers["access-control-allow-headers"] == "authorization"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_as_editors_save_it_and_a_bad_one_is_left_alone(tmp_path, encoding):
    file = tmp_path / "key"
    file.write_bytes("\r\nsecret\r\n\r\n".encode(encoding))
    assert read_or_create_key(file) == "secret"
    for text in ("", "two\nkeys"):
        file.write_text(text, encoding)
        with pytest.raises(LeydenError, match="must hold one key"):
            read_or_create_key(file)
        assert file.read_text(encoding) == text


def test_connect_prints_a_configuration_that_finds_the_key_without_showing_it(guarded):
    def printed(client):
        result = invoke("connect", client, "--url", guarded.url + "/v1/", "--api-key-file", guarded.file)
        assert guarded.key not in result.stdout + result.stderr
        return result.stdout

    codex = tomllib.loads(printed("codex"))
    catalog = codex["model_providers"][codex["model_provider"]]["model_catalog_url"]
    entry = guarded.http.get(catalog, headers={"x-api-key": guarded.key}).json()["models"][0]
    assert (entry["slug"], entry["context_window"]) == (codex["model"], 8192)
    provider = json.loads(printed("opencode"))["provider"]["leyden"]
    assert provider["options"] == {"baseURL": guarded.url + "/v1", "apiKey": f"{{file:{guarded.file}}}"}
    script = printed("anthropic") + 'echo "$ANTHROPIC_BASE_URL $ANTHROPIC_API_KEY"'
    assert subprocess.check_output(["sh", "-c", script], text=True).split() == [guarded.url, guarded.key]
    script = printed("aider") + 'echo "$AIDER_OPENAI_API_BASE $AIDER_OPENAI_API_KEY $AIDER_MODEL"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{guarded.url}/v1 {guarded.key} openai/m\n"
    (model,) = yaml.safe_load(printed("continue"))["models"]
    assert (model["apiBase"], model["defaultCompletionOptions"]["contextLength"]) == (guarded.url + "/v1", 8192)
    (model,) = json.loads(printed("zed"))["language_models"]["openai_compatible"]["Leyden"]["available_models"]
    assert (model["name"], model["max_tokens"]) == ("m", 8192)
    assert f"Base URL: {guarded.url}/v1\n" in printed("cline")
    assert "--api-key-file" in leyden("connect", "codex", "--url", guarded.url).stderr

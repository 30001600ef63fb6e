import json
import re
import subprocess
import tomllib

import pytest

from leyden.errors import LeydenError
from leyden.keys import read_or_create_key
from tests.running import leyden, server

PAGE = "https://page.example"


@pytest.fixture(scope="module")
def guarded(hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    file = folder / "it's new" / "key"
    with server(hybrid, folder / "log", "--api-key-file", file, "--allow-origin", PAGE) as api:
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
        ({"Host": "other.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost:1"}, 200),
        ({"Origin": PAGE}, 200),
    ],
)
def test_only_a_named_web_page_can_drive_the_server(guarded, headers, status):
    response = guarded.http.post("/v1/completions", json={"prompt": "a"}, headers=headers | {"x-api-key": guarded.key})
    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == (PAGE if PAGE in headers.values() else None)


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
        result = leyden("connect", client, "--url", guarded.url + "/v1/", "--api-key-file", guarded.file, check=True)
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
    assert "--api-key-file" in leyden("connect", "codex", "--url", guarded.url).stderr

"""leyden connect"""

import enum
import json
import shlex
import sys
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from leyden.errors import LeydenError
from leyden.keys import read_key


class Client(enum.StrEnum):
    CODEX = "codex"
    CLAUDE_CODE = "claude-code"
    OPENCODE = "opencode"
    OPEN_WEBUI = "open-webui"
    OPENAI = "openai"
    ANTHROPIC = "anthropic"


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    context: int | None
    key_file: Path | None
    routed: bool = False  # a router sends each x-session-id to one replica

    def exports(self, key_name: str, **values: object) -> str:
        """The key is read when the lines are run, and so is never printed."""
        key = f'"$(cat {shlex.quote(str(self.key_file))})"' if self.key_file else "none"
        lines = [f"export {name}={shlex.quote(str(value))}" for name, value in values.items() if value is not None]
        return "\n".join([*lines, f"export {key_name}={key}"])


_SESSIONS = ' Pass extra_headers={"x-session-id": ID}, with an ID for each conversation, to keep it on its replica.'


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _codex(server: Endpoint) -> tuple[str, str]:
    lines = [
        f"model = {_toml(server.model)}",
        'model_provider = "leyden"',
        'web_search = "disabled"',
        "show_raw_agent_reasoning = true",
        "\n[model_providers.leyden]",
        'name = "Leyden"',
        f"base_url = {_toml(server.url + '/v1')}",
        'wire_api = "responses"',
        f"model_catalog_url = {_toml(server.url + '/v1/models')}",
    ]
    note = "Put this in ~/.codex/config.toml."
    if server.routed:
        lines.append('env_http_headers = { "x-session-id" = "PWD" }')  # each project keeps to one replica
    if server.key_file:
        lines.append('env_key = "LEYDEN_API_KEY"')
        note += f" Before starting Codex: {server.exports('LEYDEN_API_KEY')}"
    return note, "\n".join(lines)


def _opencode(server: Endpoint) -> tuple[str, str]:
    options = {"baseURL": server.url + "/v1"} | ({"apiKey": f"{{file:{server.key_file}}}"} if server.key_file else {})
    model: dict[str, object] = {"name": server.model, "reasoning": True, "tool_call": True}
    if server.context:
        model["limit"] = {"context": server.context, "output": min(32_000, server.context // 4)}
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "Leyden", "options": options}
    config = {"model": f"leyden/{server.model}", "provider": {"leyden": provider | {"models": {server.model: model}}}}
    return "Put this in opencode.json, in the project or in ~/.config/opencode.", json.dumps(config, indent=2)


def _claude_code(server: Endpoint) -> tuple[str, str]:
    return "Run these lines in the shell that starts Claude Code.", server.exports(
        "ANTHROPIC_AUTH_TOKEN",
        ANTHROPIC_BASE_URL=server.url,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("OPUS", "SONNET", "HAIKU")},
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=server.context,
        CLAUDE_CODE_ATTRIBUTION_HEADER=0,
    )


def _open_webui(server: Endpoint) -> tuple[str, str]:
    note = "Run these lines before Open WebUI's first start. Set the connection's provider to llama.cpp for reasoning."
    chats = {"ENABLE_FORWARD_USER_INFO_HEADERS": "true", "FORWARD_SESSION_INFO_HEADER_CHAT_ID": "x-session-id"}
    return note, server.exports(
        "OPENAI_API_KEY", OPENAI_API_BASE_URL=server.url + "/v1", **(chats if server.routed else {})
    )


def _openai(server: Endpoint) -> tuple[str, str]:
    note = f"Run these lines before a program that uses the openai SDK, and ask for the model {server.model!r}."
    return note + _SESSIONS * server.routed, server.exports("OPENAI_API_KEY", OPENAI_BASE_URL=server.url + "/v1")


def _anthropic(server: Endpoint) -> tuple[str, str]:
    note = f"Run these lines before a program that uses the anthropic SDK, and ask for the model {server.model!r}."
    return note + _SESSIONS * server.routed, server.exports("ANTHROPIC_API_KEY", ANTHROPIC_BASE_URL=server.url)


_WRITERS = dict(zip(Client, (_codex, _claude_code, _opencode, _open_webui, _openai, _anthropic), strict=True))


def _served_model(url: str, key: str | None) -> tuple[str, int | None]:
    """Its name and its context. No redirect is followed, so the key goes nowhere else."""
    try:
        parts = urlsplit(url)
        kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
        connection = kind(parts.hostname or "\0", parts.port, timeout=10)
    except (KeyError, ValueError, HTTPException):
        raise LeydenError(f"--url {url} is not of the form http://host:port.") from None
    try:
        with closing(connection):
            connection.request(
                "GET", parts.path + "/v1/models", headers={"Authorization": f"Bearer {key}"} if key else {}
            )
            response = connection.getresponse()
            if response.status == 401:
                raise LeydenError(f"{url} wants {'another' if key else 'a'} key; name its file with --api-key-file.")
            card = json.loads(response.read(1 << 20))["data"][0]
            return str(card["id"]), int(size) if (
                size := card.get("max_model_len") or card.get("meta", {}).get("n_ctx")
            ) else None
    except OSError:
        print(f"No server answers at {url}, so the model's name and context are not filled in.", file=sys.stderr)
        return "leyden", None
    except (HTTPException, ValueError, LookupError, TypeError, AttributeError):
        raise LeydenError(f"{url} does not answer as a model server does.") from None


def connect(
    client: Annotated[Client, typer.Argument(case_sensitive=False)],
    url: Annotated[str, typer.Option(help="The server, which is asked for its model.")] = "http://127.0.0.1:8000",
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The server's key file.")] = None,
    name: Annotated[str | None, typer.Option(help="A service of `leyden up`, in place of those two.")] = None,
) -> None:
    """Print a client's configuration. Where it belongs goes to stderr."""
    url, routed = url.rstrip("/").removesuffix("/v1"), False
    if name:
        from leyden.runtimes.services import find

        service = find(name)
        url, api_key_file, routed = service.url or url, service.key_file, service.routed
    model, context = _served_model(url, read_key(api_key_file) if api_key_file else None)
    note, config = _WRITERS[client](
        Endpoint(url, model, context, api_key_file and api_key_file.expanduser().resolve(), routed)
    )
    print(note, file=sys.stderr)
    print(config)

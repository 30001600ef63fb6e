"""The settings with which other programs, such as Codex, call a server."""

import enum
import json
import shlex
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from leyden.errors import LeydenError


class ClientName(enum.StrEnum):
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
    options = {"baseURL": server.url + "/v1"}
    if server.key_file:
        options["apiKey"] = f"{{file:{server.key_file}}}"
    model: dict[str, object] = {"name": server.model, "reasoning": True, "tool_call": True}
    if server.context:
        model["limit"] = {"context": server.context, "output": min(32_000, server.context // 4)}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Leyden",
        "options": options,
        "models": {server.model: model},
    }
    config = {"model": f"leyden/{server.model}", "provider": {"leyden": provider}}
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
    variables = {"OPENAI_API_BASE_URL": server.url + "/v1"}
    if server.routed:  # each chat keeps to one replica
        variables |= {"ENABLE_FORWARD_USER_INFO_HEADERS": "true", "FORWARD_SESSION_INFO_HEADER_CHAT_ID": "x-session-id"}
    return note, server.exports("OPENAI_API_KEY", **variables)


def _openai(server: Endpoint) -> tuple[str, str]:
    note = f"Run these lines before a program that uses the openai SDK, and ask for the model {server.model!r}."
    if server.routed:
        note += _SESSIONS
    return note, server.exports("OPENAI_API_KEY", OPENAI_BASE_URL=server.url + "/v1")


def _anthropic(server: Endpoint) -> tuple[str, str]:
    note = f"Run these lines before a program that uses the anthropic SDK, and ask for the model {server.model!r}."
    if server.routed:
        note += _SESSIONS
    return note, server.exports("ANTHROPIC_API_KEY", ANTHROPIC_BASE_URL=server.url)


_WRITERS = {
    ClientName.CODEX: _codex,
    ClientName.CLAUDE_CODE: _claude_code,
    ClientName.OPENCODE: _opencode,
    ClientName.OPEN_WEBUI: _open_webui,
    ClientName.OPENAI: _openai,
    ClientName.ANTHROPIC: _anthropic,
}


def configuration(client: ClientName, server: Endpoint) -> tuple[str, str]:
    """A note on where the configuration belongs, and its text."""
    return _WRITERS[client](server)


def served_model(url: str, key: str | None) -> tuple[str, int | None] | None:
    """Its name and its context, or None if no server answers. No redirect is followed, so the key goes nowhere else."""
    try:
        parts = urlsplit(url)
        kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
        connection = kind(parts.hostname or "\0", parts.port, timeout=10)
    except (KeyError, ValueError, HTTPException):
        raise LeydenError(f"--url {url} is not of the form http://host:port.") from None
    try:
        with closing(connection):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            connection.request("GET", parts.path + "/v1/models", headers=headers)
            response = connection.getresponse()
            if response.status == 401:
                raise LeydenError(f"{url} wants {'another' if key else 'a'} key; name its file with --api-key-file.")
            card = json.loads(response.read(1 << 20))["data"][0]
            name = str(card["id"])
            context = card.get("max_model_len") or card.get("meta", {}).get("n_ctx")  # vLLM's field, or llama.cpp's
            return name, (int(context) if context else None)
    except OSError:
        return None
    except (HTTPException, ValueError, LookupError, TypeError, AttributeError):
        raise LeydenError(f"{url} does not answer as a model server does.") from None

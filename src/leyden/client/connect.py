"""The settings with which other programs, such as Codex, call a server."""

import enum
import json
import shlex
from dataclasses import dataclass
from pathlib import Path


class ClientName(enum.StrEnum):
    CODEX = "codex"
    CLAUDE_CODE = "claude-code"
    OPENCODE = "opencode"
    OPEN_WEBUI = "open-webui"
    CONTINUE = "continue"
    CLINE = "cline"
    AIDER = "aider"
    ZED = "zed"
    OPENAI = "openai"
    ANTHROPIC = "anthropic"


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    contexts: dict[str, int | None]  # of all its models, where known
    key_file: Path | None
    routed: bool = False  # a router sends each x-session-id to one replica

    @property
    def context(self) -> int | None:
        return self.contexts[self.model]

    @property
    def models(self) -> dict[str, int | None]:
        """The chosen one first."""
        return {self.model: self.context} | self.contexts

    @property
    def key_in_a_shell(self) -> str:
        """The key is read when the line is run, and so is never printed."""
        return f'"$(cat {shlex.quote(str(self.key_file))})"' if self.key_file else "none"

    def exports(self, key_name: str, **values: object) -> str:
        lines = [f"export {name}={shlex.quote(str(value))}" for name, value in values.items() if value is not None]
        return "\n".join([*lines, f"export {key_name}={self.key_in_a_shell}"])


_ASSUMED_CONTEXT = 8192  # for a client that must be given one
_SESSIONS = ' Pass extra_headers={"x-session-id": ID}, with an ID for each conversation, to keep it on its replica.'


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _longest_reply(context: int) -> int:
    """Clients keep this much of the context free."""
    return min(32_000, context // 4)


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
    models: dict[str, dict[str, object]] = {}
    for name, context in server.models.items():
        models[name] = {"name": name, "reasoning": True, "tool_call": True}
        if context:
            models[name]["limit"] = {"context": context, "output": _longest_reply(context)}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Leyden",
        "options": options,
        "models": models,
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


def _continue(server: Endpoint) -> tuple[str, str]:
    import yaml

    models = []
    for name, context in server.models.items():
        model: dict[str, object] = {"name": name, "provider": "openai", "model": name, "apiBase": server.url + "/v1"}
        model["apiKey"] = "${{ secrets.LEYDEN_API_KEY }}" if server.key_file else "none"
        model["roles"] = ["chat", "edit", "apply"]
        model["capabilities"] = ["tool_use"]
        if context:
            model["defaultCompletionOptions"] = {"contextLength": context, "maxTokens": _longest_reply(context)}
        models.append(model)
    note = "Put this in ~/.continue/config.yaml, or add its models to those that are there."
    if server.key_file:
        note += f" Then: (umask 077; echo LEYDEN_API_KEY={server.key_in_a_shell} >> ~/.continue/.env)"
    config = {"name": "Leyden", "version": "1.0.0", "schema": "v1", "models": models}
    return note, yaml.safe_dump(config, sort_keys=False).rstrip()


def _cline(server: Endpoint) -> tuple[str, str]:
    fields = {
        "API Provider": "OpenAI Compatible",
        "Base URL": server.url + "/v1",
        "API Key": f"what {server.key_file} holds" if server.key_file else "none",
        "Model ID": server.model,
        "Supports Images": "off",
        "Context Window Size": server.context,
        "Max Output Tokens": server.context and _longest_reply(server.context),
    }
    note = "Enter these in Cline's settings. The last three are under Model Configuration."
    return note, "\n".join(f"{name}: {value}" for name, value in fields.items() if value)


def _aider(server: Endpoint) -> tuple[str, str]:
    """Its own variables leave other programs' OPENAI_API_KEY alone."""
    note = "Run these lines in the shell that starts Aider."
    limits = {
        f"openai/{name}": {
            "max_input_tokens": context,
            "max_output_tokens": _longest_reply(context),
            "litellm_provider": "openai",
            "mode": "chat",
        }
        for name, context in server.models.items()
        if context
    }
    if limits:
        note += f" It knows the context if ~/.aider.model.metadata.json holds: {json.dumps(limits)}"
    variables = {"AIDER_OPENAI_API_BASE": server.url + "/v1", "AIDER_MODEL": f"openai/{server.model}"}
    return note, server.exports("AIDER_OPENAI_API_KEY", **variables)


def _zed(server: Endpoint) -> tuple[str, str]:
    capabilities = {"tools": True, "images": False, "parallel_tool_calls": True, "prompt_cache_key": server.routed}
    models = [
        {"name": name, "max_tokens": context or _ASSUMED_CONTEXT, "capabilities": capabilities}
        for name, context in server.models.items()
    ]
    provider = {"api_url": server.url + "/v1", "available_models": models}
    note = f"Merge this into Zed's settings.json. Before starting Zed: {server.exports('LEYDEN_API_KEY')}"
    return note, json.dumps({"language_models": {"openai_compatible": {"Leyden": provider}}}, indent=2)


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
    ClientName.CONTINUE: _continue,
    ClientName.CLINE: _cline,
    ClientName.AIDER: _aider,
    ClientName.ZED: _zed,
    ClientName.OPENAI: _openai,
    ClientName.ANTHROPIC: _anthropic,
}


def configuration(client: ClientName, server: Endpoint) -> tuple[str, str]:
    """A note on where the configuration belongs, and its text."""
    return _WRITERS[client](server)
